"""Fits a mixture of language models, and writes it as a model of its own."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence

import numpy as np
from etils import epath

from lm import storage
from lm.data import Corpus
from lm.data.cache import RunTokens
from lm.data.formats.files import Source
from lm.errors import require
from lm.inference import TextModel, fit_mixture_weights, mixture_of
from lm.inference.mixture import mix_logprobs
from lm.inference.scoring import in_groups
from lm.inference.text_model import common_corpus
from lm.saved.directory import RunDirectory
from lm.saved.loading import load
from lm.saved.mixture import COMPONENTS, FORMAT, MIXTURE_FILE
from lm.saved.placement import MeshLike
from lm.storage import HUB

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
    models: Sequence[storage.PathLike],
    data: Corpus | Source,
    output: storage.PathLike,
    split: str | None = None,
    text_field: str | None = None,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
) -> Mixed:
    """Fits the weights of `models` on held-out `data`, and writes a model that `lm.load` reads.

    `output` must be new or empty.
    """
    require(
        not isinstance(models, str | os.PathLike) and len(models) >= 2,
        "A mixture needs at least two models: lm mix M1 M2 --data=FILE --output=DIR.",
    )
    sources, directory = [storage.as_path(model) for model in models], storage.as_path(output)
    _require_vacant(directory, sources)
    for model in map(str, models):
        require(
            not model.startswith(HUB), f"A mixture holds copies. Use lm export on {model} first."
        )
    loaded = [load(model, trust_code, ["language_model"], dtype, mesh) for model in models]
    corpus = common_corpus(loaded, data, split, text_field)
    mixed = _fit(loaded, corpus)
    del loaded  # Makes room for checking the copies.
    places = [f"{number}-{source.name}" for number, source in enumerate(sources, 1)]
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
        (staged / COMPONENTS).mkdir()
        for source, place in zip(sources, places, strict=True):
            _copy(source, staged / COMPONENTS / place)
            load(staged / COMPONENTS / place, trust_code, dtype=dtype, mesh=mesh)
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


def _require_vacant(directory: epath.Path, sources: Sequence[epath.Path]) -> None:
    storage.new_folder(directory)
    for source in sources:
        require(
            not directory.resolve().is_relative_to(source.resolve()),
            f"{directory} is inside the model {source}. Choose an --output outside it.",
        )


def _copy(source: epath.Path, target: epath.Path) -> None:
    """Follows links, so that the copy depends on nothing outside it."""
    if source.is_dir():
        target.mkdir()
        for child in storage.children(source):
            if child.name != RunTokens.FOLDER or not RunDirectory(source).has_begun:
                _copy(child, target / child.name)
    else:
        with source.open("rb") as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
