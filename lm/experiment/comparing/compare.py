"""Ranks models of one kind on the same data."""

import os
from collections.abc import Sequence
from typing import Any

from lm.errors import require
from lm.experiment.comparing.classifiers import compare_classifiers
from lm.experiment.comparing.language_models import compare_language_models
from lm.experiment.comparing.standings import Comparison
from lm.experiment.loading import load, require_kind
from lm.experiment.placement import MeshLike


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
    **translating: Any,
) -> Comparison:
    """Scores all `models` on one reading of `data`, with paired bootstrap intervals.

    The intervals say how much the figures owe to the choice of text, not to a training seed.
    Translators also take the settings of `compare_translators`, such as `targets` and `beams`.
    """
    require(
        not isinstance(models, str | os.PathLike) and len(models) >= 2,
        "A comparison needs at least two models: lm compare M1 M2 --data=FILE.",
    )
    require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
    loaded = [
        m if hasattr(m, "kind") else load(m, trust_code, dtype=dtype, mesh=mesh) for m in models
    ]
    kinds = sorted({model.kind.replace("_", " ") for model in loaded})
    require(len(kinds) == 1, f"Compare models of one kind, not a {' with a '.join(kinds)}.")
    require_kind(loaded[0], ["language_model", "classifier", "translator"])
    if kinds == ["translator"]:
        from lm.experiment.comparing.translators import compare_translators  # Imports jax.

        return compare_translators(loaded, data, text_field, label_field, seed, **translating)
    require(not translating, f"Only translators take {', '.join(translating)}. Leave that out.")
    if kinds == ["classifier"]:
        return compare_classifiers(loaded, data, text_field, label_field, seed)
    return compare_language_models(loaded, data, split, text_field, stride, seed)
