"""Fits a mixture of language models, and writes it as a model of its own."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from lm import storage
from lm.config.specs import plain
from lm.data import Corpus
from lm.data.formats.files import Source
from lm.errors import require
from lm.experiment.configs import base_config
from lm.experiment.export import save
from lm.inference import TextModel, fit_mixture_weights, mixture_of
from lm.inference.mixture import mix_logprobs
from lm.inference.scoring import in_groups
from lm.inference.text_model import common_corpus
from lm.saved.directory import RunDirectory, write_code
from lm.saved.loading import (
    COMPONENTS,
    FORMAT,
    MIXTURE_FILE,
    is_mixture,
    load,
    open_stored,
    require_kind,
)
from lm.saved.placement import MeshLike
from lm.saved.weights import DESCRIPTION, WEIGHTS, is_quantized, write_fitted, write_network

_log = logging.getLogger(__name__)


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
        not isinstance(models, str | os.PathLike) and len(models) >= 2,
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
