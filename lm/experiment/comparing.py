"""Comparing models of any kind, and writing the result as a table."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from lm.data import encoded_as
from lm.errors import require, require_choice
from lm.experiment.sweeps import is_sweep, read_sweep
from lm.kinds import KINDS, show_for
from lm.metrics.intervals import Comparison
from lm.problem.predictions import Written, holds_predictions
from lm.saved.loading import load
from lm.saved.placement import MeshLike
from lm.ui.tables import csv_table, latex_table, markdown_table

TABLE_FORMATS = ("markdown", "csv", "latex")
_PROMPTING = {"labels", "template", "hypothesis"}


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
    metric: str | None = None,
    names: Sequence[str] = (),
    **settings: Any,
) -> Comparison:
    """Scores `models` of one kind on one reading of `data`, with paired bootstrap intervals.

    The intervals say how much the figures owe to the choice of data, not to a training seed.
    `metric` is the one that ranks, and `names` are for the table. A side may be a sweep, for its
    best run, or a file of predictions. Other settings are those of the kind's `evaluate`, such as
    a translator's `beams`, or the `labels` and `template` with which to prompt a model.
    """
    with encoded_as(encoding):
        sides = load_rivals(models, trust_code, dtype, mesh)
        require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
        require(
            not names or len(set(names)) == len(names) == len(sides),
            f"Give {len(sides)} different names, one for each model, or none.",
        )
        usual = {"split": split, "text_field": text_field, "stride": stride, "metric": metric}
        usual["label_field"] = label_field
        settings |= {name: value for name, value in usual.items() if value not in (None, 0)}
        found: Comparison = show_for(kind_to_compare(sides, settings)).compare(
            sides, data, seed, **settings
        )
    if not names:
        return found
    require(len({side.name for side in sides}) == len(sides), "Give each model only once.")
    shown = {side.name: name for side, name in zip(sides, names, strict=True)}
    ranked = tuple(dataclasses.replace(each, model=shown[each.model]) for each in found.models)
    return dataclasses.replace(found, models=ranked)


def load_rivals(models: Sequence[Any], trust_code: bool, dtype: str, mesh: MeshLike) -> list[Any]:
    """Two or more sides, of which any may be loaded already."""
    require(
        not isinstance(models, str | os.PathLike) and len(models) >= 2,
        "A comparison needs at least two models: lm compare M1 M2 --data=FILE.",
    )

    def opened(model: Any) -> Any:
        if holds_predictions(model):
            return Written(str(model))
        if is_sweep(model):
            best = read_sweep(model).best_run
            require(best, f"No run of the sweep {model} has finished. Let it go on.")
            model = best
        return load(model, trust_code, (), dtype, mesh)

    return [model if hasattr(model, "kind") else opened(model) for model in models]


def kind_to_compare(sides: Sequence[Any], settings: Mapping[str, Any]) -> str:
    """That of all the sides, or else the one whose `show.hosts` takes them."""
    kinds = sorted({side.kind for side in sides})
    if len(kinds) == 1 and kinds != [Written.kind] and not _PROMPTING & settings.keys():
        return str(kinds[0])
    hosts = ((kind, getattr(show_for(kind), "hosts", None)) for kind in KINDS)
    kind = next((kind for kind, takes in hosts if takes and takes(sides, settings)), "")
    hint = "To prompt a model for a classifier's labels, give --labels."
    if Written.kind in kinds:
        hint = "Predictions are labels, numbers or translations. Check the file, and --metric."
    listed = " with a ".join(kinds).replace("_", " ")
    require(kind, f"Compare models of one kind, not a {listed}. {hint}")
    return kind


def comparison_table(comparison: Comparison, format: str = "markdown") -> str:
    """As "markdown", "latex" or "csv". The last has numbers in full, and each bound by itself."""
    require_choice("format", format, TABLE_FORMATS)
    if format == "latex":  # A page has no room for the other metrics.
        comparison = dataclasses.replace(comparison, beside=())
    if format != "csv":
        write = latex_table if format == "latex" else markdown_table
        return write(*comparison.cells(), ("model", "verdict"), comparison.captions)
    header = ["group", "rank", "model", "parameters", "metric", "value", "low", "high"]
    header += ["difference", "difference_low", "difference_high", "p_value", "verdict"]
    rows = (
        [
            *(each.group, each.rank, each.model, each.parameters, comparison.measure),
            *(each.value, *(each.interval or [None] * 2)),
            *(each.difference, *(each.difference_interval or [None] * 2)),
            *(each.p_value, each.verdict),
            *(getattr(each.evaluation, name) for name in comparison.beside),
        ]
        for each in comparison.models
    )
    return csv_table([*header, *comparison.beside], rows)
