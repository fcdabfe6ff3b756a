"""The curves of a study: a mean over seeds, in the band that they span."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from lm.experiment.reports.studies import COLOURS, Group, Run
from lm.ui.charts import Line, Mark, Scale, chart, y_scale
from lm.ui.panels import Plot

AXES = {"step": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}

_POINTS_A_CHART, _FEWEST_POINTS, _MOST_POINTS = 2000, 40, 300
_MOST_MARKS, _MOST_PLOTS = 100, 40
_NOT_DRAWN = (*AXES, "tokens_per_second", "share_of_peak")
_LOAD = "expert_load/"
_LOADS = {
    "busiest_expert": "Load of the busiest expert",
    "idlest_expert": "Load of the idlest expert",
}
_TRAINING = {
    "loss": "Training loss",
    "reward": "Training reward",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}


def training_curves(groups: Sequence[Group]) -> list[Plot]:
    """Each has a chart for each of `AXES`."""
    groups = [dataclasses.replace(g, runs=list(map(_with_loads_summed_up, g.runs))) for g in groups]
    groups = [group for group in groups if group.trained]
    names = dict.fromkeys(name for g in groups for run in g.trained for name in run.record.names)
    families = collections.defaultdict(list)
    for name in filter(lambda name: _is_drawn(name, names), names):
        # One run's sources, or its layers, share a plot. Several runs need the colours themselves.
        families[name.partition("/")[0] if len(groups) == 1 else name].append(name)
    plots = (_plot(groups, family, families[family]) for family in sorted(families, key=_order))
    return list(itertools.islice(filter(None, plots), _MOST_PLOTS))


def _plot(groups: Sequence[Group], family: str, names: Sequence[str]) -> Plot | None:
    names = sorted(names, key=lambda name: "/" in name)
    legend = [(n.partition("/")[2] or "all", i if i < COLOURS else -1) for i, n in enumerate(names)]
    bundles = [
        (name, group, key, bundle)
        for name, key in zip(names, legend, strict=True)
        for group in groups
        for bundle in _bundles(group.trained, name)
    ]
    fewest = 1 if family in _TRAINING else 2  # A lone validation figure is in the tables.
    if all(len(bundle[0].record.rows_with(name)) < fewest for name, _, _, bundle in bundles):
        return None
    points = int(np.clip(_POINTS_A_CHART / len(bundles), _FEWEST_POINTS, _MOST_POINTS))
    runs, is_norm = [run for group in groups for run in group.trained], family == "grad_norm"
    quantity, _, part = (family if len(names) > 1 else names[0]).partition("/")
    charts = {}
    for axis, label in AXES.items():
        lines = []
        for name, group, (key, colour), bundle in bundles:
            line = _line(group, bundle, axis, name, points)
            lines.append(line._replace(name=key, colour=colour) if len(names) > 1 else line)
        marks = [mark for run in runs for mark in _marks(run, axis)] if is_norm else []
        marks = sorted(marks, key=lambda mark: mark.style == "skipped")[:_MOST_MARKS]
        scales = _x_scale(lines, marks), y_scale(lines, log=is_norm)
        charts[axis] = chart(lines, *scales, (label, _unit(quantity)), marks)
    title = _TRAINING.get(quantity) or _LOADS.get(quantity)
    title = title or quantity.replace("valid_", "validation_", 1).replace("_", " ").capitalize()
    return Plot(title + f": {part}" * bool(part), "", charts, legend if len(names) > 1 else ())


def _is_drawn(name: str, names: Collection[str]) -> bool:
    """Of a metric that is logged in both training and validation, the second is enough."""
    return name in _TRAINING or not (name in _NOT_DRAWN or f"valid_{name}" in names)


def _order(family: str) -> tuple[int, int]:
    """Validation and benchmarks, then training, then whatever else a task or a hook has logged."""
    if family in _TRAINING:
        return 1, list(_TRAINING).index(family)
    return (0, 0) if family.startswith(("valid_", "benchmark_")) else (2, 0)


def _unit(quantity: str) -> str:
    if quantity in _LOADS:
        return "times an even share"
    return quantity.removeprefix("valid_").removeprefix("benchmark_").replace("_", " ")


def _with_loads_summed_up(run: Run) -> Run:
    """With the two extremes over all layers, in place of each expert's share of the tokens."""
    layers = collections.defaultdict(list)
    for name in filter(lambda name: name.startswith(_LOAD), run.record.names):
        layers[name.rpartition("/")[0]].append(run.record.column(name))
    if not layers:
        return run
    loads = np.concatenate([len(own) * np.stack(own) for own in layers.values()])
    rows = [
        {name: x for name, x in row.items() if not name.startswith(_LOAD)}
        | dict(zip(_LOADS, extremes, strict=True))
        for row, *extremes in zip(
            run.record.rows, loads.max(0).tolist(), loads.min(0).tolist(), strict=True
        )
    ]
    return dataclasses.replace(run, record=dataclasses.replace(run.record, rows=rows))


def measured_curves(groups: Sequence[Group]) -> list[Plot]:
    """Those that a sweep measured after training, such as a loss at each length."""
    lines = collections.defaultdict(list)
    for group in groups:
        seeds = collections.defaultdict(list)
        for run in group.runs:
            for name, points in run.curves.items():
                x, y = np.array(points, float).reshape(-1, 2).T
                seeds[name, tuple(x)].append(y)
        for (name, places), ys in seeds.items():
            band = (np.min(ys, 0), np.max(ys, 0)) if len(ys) > 1 else None
            lines[name].append(
                Line(group.name, group.colour, np.array(places), np.mean(ys, 0), band)
            )
    plots = []
    for name, own in lines.items():
        quantity, _, along = name.partition(" by ")
        drawn = chart(own, _across(own), y_scale(own), (along, quantity))
        plots.append(Plot(quantity[:1].upper() + quantity[1:], "", {"": drawn}))
    return plots


def _bundles(runs: Sequence[Run], name: str) -> list[list[Run]]:
    """The runs that logged `name` at the same steps. A mean over others would jump as one ends."""
    bundles = collections.defaultdict(list)
    for run in runs:
        if np.isfinite(run.record.column(name)).any():
            steps = run.record.column("step")[run.record.rows_with(name)]
            bundles[steps.tobytes(), run.status == "diverged" and run.name].append(run)
    return list(bundles.values())


def _line(group: Group, runs: Sequence[Run], axis: str, name: str, points: int) -> Line:
    x, y = (
        _folded(np.stack([r.record.column(key)[r.record.rows_with(name)] for r in runs]), points)
        for key in (axis, name)
    )
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A mean of no number.
        # A mean of neighbouring rows would hide a spike of the gradient.
        extremes = y if name == "grad_norm" else np.nanmean(y, 2, keepdims=True)
        band = np.nanmin(extremes, (0, 2)), np.nanmax(extremes, (0, 2))
        x, y = np.nanmean(x, (0, 2)), np.nanmean(y, (0, 2))
    is_whole = len(runs) == len(group.runs)
    label = group.name if is_whole else ", ".join(run.name for run in runs)
    style = {"finished": "", "diverged": "diverged"}.get(runs[0].status, "unfinished")
    return Line(label, group.colour, x, y, band if (band[0] < band[1]).any() else None, style)


def _folded(values: np.ndarray, points: int) -> np.ndarray:
    """`[seeds, rows]` -> `[seeds, at most points, rows to a point]`, filled up with NaN."""
    each = -(-values.shape[1] // points)
    filled = np.pad(values, [(0, 0), (0, -values.shape[1] % each)], constant_values=np.nan)
    return filled.reshape(len(values), -1, each)


def _marks(run: Run, axis: str) -> Iterator[Mark]:
    steps, places = (np.r_[0, run.record.column(name)] for name in ("step", axis))
    for kind in ("rollback", "diverged", "skipped"):
        for event in run.record.events_of(kind)[:_MOST_MARKS]:
            step = event.get("onset", event["step"])
            # A spike that was undone may lie beyond the last row.
            beyond = max(step / max(steps[-1], 1), 1)
            place = beyond * float(np.interp(step, steps, places))
            if np.isfinite(place):
                yield Mark(place, kind, f"{run.name}: {kind} at step {step:,}")


def _x_scale(lines: Sequence[Line], marks: Sequence[Mark]) -> Scale:
    """From 0, unless some runs spent so much more than others that these would not be seen."""
    ends = np.array([line.x[-1] for line in lines if not line.style] or [np.nan])
    if ends.max() > 20 * ends.min():
        return Scale.around(np.concatenate([line.x for line in lines]), log=True)
    places = np.concatenate([[0], *(line.x for line in lines), [mark.x for mark in marks]])
    return Scale(0, 1.02 * np.nanmax(places) or 1)


def _across(lines: Sequence[Line]) -> Scale:
    places = np.concatenate([line.x for line in lines])
    return Scale.around(places, log=places.max() > 4 * np.median(places))
