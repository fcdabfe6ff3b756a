"""Writes a model: as a directory that `lm.load` opens, or in a format that other tools read."""

import hashlib
import os
from typing import Any

import numpy as np

from lm import storage
from lm.classical import NGram, write_arpa
from lm.config.names import name_of
from lm.config.specs import CALL, plain, spec, spec_of
from lm.data.formats.vector_files import write_vectors
from lm.errors import require
from lm.experiment.configs import base_config
from lm.inference import WordVectors
from lm.kinds import contents_of
from lm.saved.directory import RunDirectory, write_code
from lm.saved.loading import is_stored, load, open_stored
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import embedding_table, load_word_vectors


def save(model: Any, directory: storage.PathLike) -> None:
    """Writes a model that is in memory, with the weights that it has now, for `lm.load` to open.

    `directory` is new or empty, or it is the work directory of `lm.training.train`.
    """
    import safetensors.numpy

    from lm.layers.weights import unpacked
    from lm.training.trees import named

    parts, run = contents_of(model), RunDirectory(directory)
    config, more = _config(parts), dict[str, str]()
    if parts.params is not None:
        arrays = named(unpacked(parts.params))
        content = safetensors.numpy.save(
            {k: np.array(x, np.float32, order="C") for k, x in arrays.items()}
        )
        more["weights"] = hashlib.sha256(content).hexdigest()
        if run.has_begun and not run.is_foreign and run.read().get("weights") == more["weights"]:
            return  # As when a script that has finished is run again.
    if not run.is_trainers or parts.params is None:
        storage.new_folder(directory, "directory")
    if parts.params is None:
        parts.fitted.save(run.fitted)
    else:
        storage.write_bytes(run.weights, content)
    write_code(config, run.code)
    run.write(config, parts.facts, {}, parts.tokenizer, [], **more)


def export(model: Any, output: storage.PathLike, trust_code: bool = False, format: str = "") -> str:
    """Writes a model, or what `lm.load` made of one, whole or not at all. Returns the format.

    An n-gram model becomes an `arpa` file, which `.gz` compresses. A network becomes a folder of
    `safetensors` that `transformers` loads. Word vectors become `word2vec` text. With a `format`
    of "word2vec" or "glove", so does the embedding table of any network.
    """
    if isinstance(model, str | os.PathLike):
        if format:
            model = load_word_vectors(model, trust_code)
        elif is_stored(model) and (stored := open_stored(model, trust_code)).is_network:
            return _export_network(stored, output)  # With no need to put it on a device.
        else:
            model = load(model, trust_code)
    if format or isinstance(model, WordVectors):
        vectors = model if isinstance(model, WordVectors) else embedding_table(_stored(model))
        write_vectors(vectors.words, vectors.vectors, output, format or "word2vec")
        return format or "word2vec"
    if isinstance(ngram := contents_of(model).fitted, NGram):
        reading = {key: getattr(model, key) for key in ("split", "text_field", "markers")}
        write_arpa(ngram, model.tokenizer, output, **reading)
        return "arpa"
    return _export_network(_stored(model), output)


def _config(parts: Contents) -> dict[str, Any]:
    config = plain(base_config())
    model = plain(spec(parts.fitted_by)) if parts.fitted_by else spec_of(parts.network)
    problem = {CALL: name_of(type(parts.problem)), **vars(parts.problem)}
    config |= {"problem": problem, "model": model, "head": spec_of(parts.head), "task": None}
    config["data"] |= parts.data
    config["train"]["steps"] = 0
    return dict(config)


def _stored(model: Any) -> Stored:
    parts = contents_of(model)
    require(
        parts.params is not None,
        f"{model.name} is not an n-gram model or a neural network, and other tools read nothing "
        "else. To move or share it, copy its directory, which is self-contained.",
    )
    return Stored(
        model.name, _config(parts), parts.tokenizer, dict(parts.facts), lambda: parts.params
    )


def _export_network(stored: Stored, output: storage.PathLike) -> str:
    from lm.saved.imported import export_network  # Imports jax.

    export_network(stored, output)
    return "safetensors"
