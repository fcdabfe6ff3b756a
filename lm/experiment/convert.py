"""Writes a model anew: for `lm.load`, for other tools, in fewer bits, or mixed with others."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from lm import storage
from lm.classical import NGram, write_arpa
from lm.config.names import name_of
from lm.config.specs import CALL, plain, spec, spec_of
from lm.data import Corpus
from lm.data.formats.files import Source
from lm.data.formats.vector_files import write_vectors
from lm.errors import require
from lm.experiment.configs import base_config
from lm.experiment.use import evaluate
from lm.inference import TextModel, fit_mixture_weights, mixture_of
from lm.inference.mixture import mix_logprobs
from lm.inference.scoring import in_groups
from lm.inference.text_model import common_corpus
from lm.kinds import contents_of, show_for
from lm.problem.show import require_settings
from lm.saved.directory import RunDirectory, write_code
from lm.saved.loading import (
    COMPONENTS,
    FORMAT,
    MIXTURE_FILE,
    is_mixture,
    is_stored,
    load,
    open_stored,
    require_kind,
)
from lm.saved.placement import MeshLike, Placement
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import embedding_table, load_word_vectors
from lm.saved.weights import (
    DESCRIPTION,
    WEIGHTS,
    digest_of,
    is_quantized,
    write_fitted,
    write_network,
    write_quantized,
)

PEFT, GGUF = "peft", "gguf"

_log = logging.getLogger(__name__)


def save(model: Any, directory: storage.PathLike) -> None:
    """Writes a model that is in memory, with the weights that it has now, for `lm.load` to open.

    `directory` is new or empty, or it is the work directory of `lm.training.train`.
    """
    parts, run = contents_of(model), RunDirectory(directory)
    if parts.params is None:
        with storage.output_folder(directory, "config.json", "directory") as staged:
            write_fitted(parts.fitted, _as_stored(model, parts), RunDirectory(staged))
        return
    is_saved = run.is_run and "weights" in run.read()
    if run.is_trainers or (is_saved and run.has_weights):  # Its checkpoints keep what is replaced.
        write_network(_as_stored(model, parts), run)
    elif not (is_saved and run.read()["weights"] == digest_of(parts.params)):  # Else a rerun.
        with storage.output_folder(directory, "config.json", "directory") as staged:
            write_network(_as_stored(model, parts), RunDirectory(staged))


def export(model: Any, output: storage.PathLike, trust_code: bool = False, format: str = "") -> str:
    """Writes a model, or what `lm.load` made of one, whole or not at all. Returns the format.

    An n-gram model becomes an `arpa` file, which `.gz` compresses. A network becomes a folder of
    `safetensors` that `transformers` loads. Word vectors become `word2vec` text. With a `format`
    of "word2vec" or "glove", so does the embedding table of any network. With "peft", the directory
    of a LoRA run becomes an adapter. An `output` that ends in `.gguf` is a file for llama.cpp.
    """
    if os.fspath(output).lower().endswith(f".{GGUF}"):
        from lm.saved.imported import export_gguf  # Imports jax.

        require(not format, f"{output} names a GGUF file, not {format}. Leave out --format.")
        export_gguf(_stored_network(model, trust_code), output)
        return GGUF
    if format == PEFT:
        from lm.saved.imported import export_adapter  # Imports jax.

        require(_is_path(model), "A loaded model's adapters are merged in. Give the run's path.")
        export_adapter(open_stored(model, trust_code), output)
        return PEFT
    if _is_path(model):
        if format:
            model = load_word_vectors(model, trust_code)
        elif is_stored(model) and (stored := open_stored(model, trust_code)).is_network:
            return _export_network(stored, output)  # With no need to put it on a device.
        else:
            model = load(model, trust_code)
    if (is_table := hasattr(model, "vectors")) or format:
        vectors = model if is_table else embedding_table(_network_of(model))
        write_vectors(vectors.words, vectors.vectors, output, format or "word2vec")
        return format or "word2vec"
    if isinstance(ngram := contents_of(model).fitted, NGram):
        reading = {key: getattr(model, key) for key in ("split", "text_field", "markers")}
        write_arpa(ngram, model.tokenizer, output, **reading)
        return "arpa"
    return _export_network(_network_of(model), output)


def _stored_network(model: Any, trust_code: bool) -> Stored:
    if not _is_path(model):
        return _network_of(model)
    if is_stored(model) and (stored := open_stored(model, trust_code)).is_network:
        return stored
    return _network_of(load(model, trust_code))


def _network_of(model: Any) -> Stored:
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


@dataclasses.dataclass(frozen=True)
class Quantization:
    output: str
    bits: int
    parameters: int
    float32_bytes: int
    bytes: int  # Of the weights, in memory.
    disk_bytes: int  # Of the whole folder.
    ratio: float  # `bytes` to `float32_bytes`.
    measured_on: str | None
    before: dict[str, float]
    after: dict[str, float]


def quantize(
    model: Any,
    output: storage.PathLike,
    bits: int = 8,
    data: Corpus | Source | None = None,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
    **reading: Any,
) -> Quantization:
    """Writes a folder that `lm.load` opens, and evaluates both models on `data`.

    `model` is a path, or a model that is in memory.
    With no `data`, a language model is measured on text drawn from the original, where the
    logarithm of the ratio of the perplexities estimates the divergence between the two.
    `reading` is passed to `lm.evaluate`, as in `stride=1024`.
    """
    import jax

    from lm.layers.weights import Weight, unpacked
    from lm.models.quantization import quantized

    folder = storage.new_folder(output)
    require(data or not reading, f"There is no data to read with {', '.join(reading)}. Add --data.")
    if _is_path(model):
        require(is_stored(model), f"{model} is not a neural network, and this needs one.")
        require(not is_quantized(model), f"{model} is quantized already. Give its original.")
        stored = open_stored(model, trust_code)
    else:
        stored, trust_code = _network_of(model), True  # Its code is running already.
        leaves = jax.tree.leaves(stored.params, lambda x: isinstance(x, Weight))
        is_rounded = any(isinstance(x, Weight) for x in leaves)
        require(not is_rounded, f"{model.name} is quantized already. Give its original.")
    stored = dataclasses.replace(stored, placement=Placement.of(dtype, mesh))
    params = quantized(unpacked(stored.params), bits, stored.facts.get("roles"))

    # Through a copy, so that its weights leave the devices with it.
    original = dataclasses.replace(stored, read_params=lambda: stored.params).load()
    require_settings(original.evaluate, original, reading)
    if data is None and hasattr(show := show_for(original.kind), "own_data"):
        data = show.own_data(original)
    before = _figures(original, data, reading)  # First, so that bad data leaves nothing behind.
    del original
    with storage.output_folder(output, last=DESCRIPTION) as staged:
        write_quantized(stored, params, bits, staged)
    after = _figures(load(folder, trust_code, dtype=dtype, mesh=mesh), data, reading)

    size, parameters = sum(x.nbytes for x in jax.tree.leaves(params)), stored.parameters
    on_disk = sum(file.stat().length for file in storage.files_under(folder))
    sizes = 4 * parameters, size, on_disk, size / (4 * parameters)
    measured_on = str(data) if data else None
    return Quantization(str(output), bits, parameters, *sizes, measured_on, before, after)


def _figures(model: Any, data: Corpus | Source | None, reading: dict[str, Any]) -> dict[str, float]:
    if data is None:
        return {}
    scores = evaluate(model, data, **reading)
    return {name: getattr(scores, name) for name in model.metrics if hasattr(scores, name)}


@dataclasses.dataclass(frozen=True)
class Component:
    model: str
    weight: float
    perplexity: float


@dataclasses.dataclass(frozen=True)
class Mixed:
    """The perplexities are those of the text that the weights were fitted on."""

    components: tuple[Component, ...]
    perplexity: float
    tokens: int


def mix(
    models: Sequence[Any],
    data: Corpus | Source,
    output: storage.PathLike,
    split: str | None = None,
    text_field: str | None = None,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
) -> Mixed:
    """Fits the weights of `models` on held-out `data`, and writes a model that `lm.load` reads.

    Each is a path, or a model that is in memory. `output` must be new or empty.
    """
    require(
        not _is_path(models) and len(models) >= 2,
        "A mixture needs at least two models: lm mix M1 M2 --data=FILE --output=DIR.",
    )
    directory = storage.new_folder(output).resolve()
    for path in filter(_is_path, models):
        require(
            not directory.is_relative_to(storage.as_path(path).resolve()),
            f"{output} is inside the model {path}. Choose an --output outside it.",
        )
    loaded = [load(m, trust_code, (), dtype, mesh) if _is_path(m) else m for m in models]
    for model in loaded:
        require_kind(model, ["language_model"])
    corpus = common_corpus(loaded, data, split, text_field)
    mixed = _fit(loaded, corpus)
    places = [f"{n}-{storage.as_path(model.name).name}" for n, model in enumerate(loaded, 1)]
    del loaded, model  # Makes room for the copies.
    description = {
        "format": FORMAT,
        "components": [
            {"name": place, "weight": component.weight}
            for place, component in zip(places, mixed.components, strict=True)
        ],
        "split": corpus.split,
        "text_field": corpus.text_field,
        "fitted_on": {"data": str(corpus), "digest": corpus.summary.digest, "tokens": mixed.tokens},
    }
    with storage.output_folder(output, last=MIXTURE_FILE) as staged:
        for source, place in zip(models, places, strict=True):
            _store(source, staged / COMPONENTS / place, trust_code)
        storage.write_json(staged / MIXTURE_FILE, description)
    return mixed


def _fit(models: Sequence[TextModel], corpus: Corpus) -> Mixed:
    even = mixture_of(models, np.full(len(models), 1 / len(models)))
    for model in models:
        if model.split != corpus.split:
            _log.warning(
                "%s expects --split=%s, but the mixture reads text with --split=%s.",
                *(model.name, model.split, corpus.split),
            )
    groups = in_groups(models[0].documents(corpus))
    logprobs = np.hstack([np.hstack(even.score_components(group)) for group in groups])
    weights = fit_mixture_weights(logprobs)
    with np.errstate(over="ignore"):
        alone = np.exp(-logprobs.mean(1)).tolist()
        together = float(np.exp(-mix_logprobs(logprobs, weights).mean()))
    components = map(Component, [model.name for model in models], weights.tolist(), alone)
    return Mixed(tuple(components), together, logprobs.shape[1])


def _store(model: Any, target: epath.Path, trust_code: bool) -> None:
    """Writes it anew from what loading reads, so that nothing else in its folder travels."""
    if not _is_path(model):
        save(model, target)
    elif is_mixture(model):
        source = storage.as_path(model)
        _copy(source / MIXTURE_FILE, target / MIXTURE_FILE)
        for part in storage.read_versioned(source / MIXTURE_FILE, FORMAT)["components"]:
            place = f"{COMPONENTS}/{part['name']}"
            _store(source / place, target / place, trust_code)
    elif storage.is_file(model):
        _copy(storage.as_path(model), target)
    elif (stored := open_stored(model, trust_code)).fitted:
        write_fitted(stored.load().model, stored, RunDirectory(target))
    elif is_quantized(model):
        assert stored.tokenizer is not None, "a network has a tokenizer"
        stored.tokenizer.save(target / "tokenizer")
        write_code(stored.parts, target / "code")
        for name in (WEIGHTS, DESCRIPTION):
            _copy(storage.as_path(model) / name, target / name)
    else:
        config = plain(base_config()) | stored.config  # An imported model has only a few keys.
        write_network(dataclasses.replace(stored, config=config), RunDirectory(target))


def _copy(source: epath.Path, target: epath.Path) -> None:
    with source.open("rb") as reader, storage.atomic_writer(target) as writer:
        shutil.copyfileobj(reader, writer)


def _is_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)
