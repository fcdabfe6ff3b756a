"""Writes a model: as a directory that `lm.load` opens, or in a format that other tools read."""

import os
from typing import Any

from lm import storage
from lm.classical import NGram, write_arpa
from lm.config.names import name_of
from lm.config.specs import CALL, plain, spec, spec_of
from lm.data.formats.vector_files import write_vectors
from lm.errors import require
from lm.experiment.configs import base_config
from lm.inference import WordVectors
from lm.kinds import contents_of
from lm.saved.directory import RunDirectory
from lm.saved.loading import is_stored, load, open_stored
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import embedding_table, load_word_vectors
from lm.saved.weights import digest_of, write_fitted, write_network


def save(model: Any, directory: storage.PathLike) -> None:
    """Writes a model that is in memory, with the weights that it has now, for `lm.load` to open.

    `directory` is new or empty, or it is the work directory of `lm.training.train`.
    """
    parts, run = contents_of(model), RunDirectory(directory)
    if parts.params is None:
        with storage.output_folder(directory, "config.json", "directory") as staged:
            write_fitted(parts.fitted, _as_stored(model, parts), RunDirectory(staged))
        return
    is_saved = run.has_begun and not run.is_foreign and "weights" in run.read()
    if run.is_trainers or (is_saved and run.has_weights):  # Its checkpoints keep what is replaced.
        write_network(_as_stored(model, parts), run)
    elif not (is_saved and run.read()["weights"] == digest_of(parts.params)):  # Else a rerun.
        with storage.output_folder(directory, "config.json", "directory") as staged:
            write_network(_as_stored(model, parts), RunDirectory(staged))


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
        vectors = model if isinstance(model, WordVectors) else embedding_table(network_of(model))
        write_vectors(vectors.words, vectors.vectors, output, format or "word2vec")
        return format or "word2vec"
    if isinstance(ngram := contents_of(model).fitted, NGram):
        reading = {key: getattr(model, key) for key in ("split", "text_field", "markers")}
        write_arpa(ngram, model.tokenizer, output, **reading)
        return "arpa"
    return _export_network(network_of(model), output)


def network_of(model: Any) -> Stored:
    """A network that is in memory, with the weights that it has now."""
    parts = contents_of(model)
    require(
        parts.params is not None,
        f"{model.name} is not a neural network, and this needs one. To move or share it, copy its "
        "directory, which is self-contained.",
    )
    return _as_stored(model, parts)


def _as_stored(model: Any, parts: Contents) -> Stored:
    config = plain(base_config())
    built = plain(spec(parts.fitted_by)) if parts.fitted_by else spec_of(parts.network)
    problem = {CALL: name_of(type(parts.problem)), **vars(parts.problem)}
    config |= {"problem": problem, "model": built, "head": spec_of(parts.head), "task": None}
    config["data"] |= parts.data
    config["train"]["steps"] = 0
    return Stored(model.name, config, parts.tokenizer, dict(parts.facts), lambda: parts.params)


def _export_network(stored: Stored, output: storage.PathLike) -> str:
    from lm.saved.imported import export_network  # Imports jax.

    export_network(stored, output)
    return "safetensors"
