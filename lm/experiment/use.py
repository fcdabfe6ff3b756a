"""Measuring, applying and comparing models of any kind. A model's own methods list the settings."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from lm.data import encoded_as
from lm.errors import require
from lm.experiment.sweeps import is_sweep
from lm.experiment.sweeps.scoring import score_sweep
from lm.kinds import show_for
from lm.metrics.intervals import Comparison
from lm.saved.loading import load
from lm.saved.placement import MeshLike


def evaluate(model: Any, data: Any, *arguments: Any, encoding: str = "", **settings: Any) -> Any:
    """The metrics of the model's task. `encoding` is that of a file that is not Unicode.

    Given a sweep's directory, it gives the sweep's table with each run scored on `data`.
    """
    with encoded_as(encoding):
        if isinstance(model, str | os.PathLike) and is_sweep(model):
            loader = functools.partial(load, trust_code=settings.pop("trust_code", False))
            return score_sweep(
                model, str(data), loader, lambda m: m.evaluate(data, *arguments, **settings)
            )
        return model.evaluate(data, *arguments, **settings)


def predict(model: Any, inputs: Any, **settings: Any) -> Any:
    """A label, tag sequence or translation for each input, in order."""
    require(hasattr(model, "predict"), f"{model.name} makes no predictions. Try generate or score.")
    return model.predict(inputs, **settings)


def compare(
    models: Sequence[Any],
    data: Any,
    split: str | None = None,
    text_field: str | None = None,
    stride: int = 0,
    seed: int = 0,
    trust_code: bool = False,
    label_field: str | None = None,
    dtype: str = "auto",
    mesh: MeshLike = None,
    encoding: str = "",
    **settings: Any,
) -> Comparison:
    """Scores `models` of one kind on one reading of `data`, with paired bootstrap intervals.

    The intervals say how much the figures owe to the choice of data, not to a training seed.
    Other settings are those of the kind's `evaluate`, such as a translator's `beams`.
    """
    loaded = load_rivals(models, trust_code, dtype, mesh)
    require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
    usual = {"split": split, "text_field": text_field, "stride": stride, "label_field": label_field}
    settings |= {name: value for name, value in usual.items() if value not in (None, 0)}
    compare_kind = show_for(loaded[0].kind).compare
    with encoded_as(encoding):
        comparison: Comparison = compare_kind(loaded, data, seed, **settings)
    return comparison


def load_rivals(models: Sequence[Any], trust_code: bool, dtype: str, mesh: MeshLike) -> list[Any]:
    """Two or more models of one kind, of which any may be loaded already."""
    require(
        not isinstance(models, str | os.PathLike) and len(models) >= 2,
        "A comparison needs at least two models: lm compare M1 M2 --data=FILE.",
    )
    loaded = [m if hasattr(m, "kind") else load(m, trust_code, (), dtype, mesh) for m in models]
    kinds = sorted({model.kind.replace("_", " ") for model in loaded})
    require(len(kinds) == 1, f"Compare models of one kind, not a {' with a '.join(kinds)}.")
    return loaded
