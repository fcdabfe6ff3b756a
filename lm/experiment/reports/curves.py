"""The curves of a study: a mean over seeds, in the band that they span."""

import collections
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from lm.experiment.reports.studies import Group, Run
from lm.ui.charts import Line, Mark, Scale, chart, y_scale
from lm.ui.panels import Plot

AXES = {"step": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}

_POINTS_A_CHART, _FEWEST_POINTS, _MOST_POINTS = 2000, 40, 300
_MOST_MARKS = 100
_TRAINING = {
    "loss": "Training loss",
    "reward": "Training reward",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}


def training_curves(groups: Sequence[Group]) -> list[Plot]:
    """Each has a chart for each of `AXES`."""
    runs = [run for group in groups for run in group.trained]
    names = dict.fromkeys(name for run in runs for name in run.record.names)
    titles = {
        n: n.replace("valid_", "Validation ", 1) for n in names if n.startswith("valid_")
    } | _TRAINING
    plots = []
    for name, title in titles.items():
        bundles = [(g, bundle) for g in groups for bundle in _bundles(g.trained, name)]
        points = int(np.clip(_POINTS_A_CHART / max(len(bundles), 1), _FEWEST_POINTS, _MOST_POINTS))
        fewest = 1 if name in _TRAINING else 2  # A lone validation figure is in the tables.
        if all(len(bundle[0].record.rows_with(name)) < fewest for _, bundle in bundles):
            continue
        charts = {}
        for axis, label in AXES.items():
            lines = [_line(group, bundle, axis, name, points) for group, bundle in bundles]
            marks = [m for run in runs for m in _marks(run, axis)] if name == "grad_norm" else []
            marks = sorted(marks, key=lambda mark: mark.style == "skipped")[:_MOST_MARKS]
            scales = _x_scale(lines, marks), y_scale(lines, log=name == "grad_norm")
            charts[axis] = chart(lines, *scales, (label, ""), marks)
        plots.append(Plot(title, "", charts))
    return plots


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
        drawn = chart(own, _across(own), y_scale(own), (along, ""))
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
