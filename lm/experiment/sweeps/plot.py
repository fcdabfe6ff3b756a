"""A sweep's figure: the means with their intervals, and a panel for each further measurement."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lm import storage
from lm.experiment.sweeps.plan import describe
from lm.experiment.sweeps.table import Table
from lm.readable import one_line
from lm.ui.figures import new_figure

PANEL_WIDTH, PANEL_HEIGHT = 4.2, 3.4
LONGEST_NAME = 40
WIDE_RANGE = 30  # Values that span more than this factor get a logarithmic axis.


def plot_sweep(table: Table, path: storage.PathLike) -> None:
    panels = _panels(table)
    columns = min(len(panels), 3)
    rows, height = (
        math.ceil(len(panels) / columns),
        max(PANEL_HEIGHT, 0.25 * len(table.variants) * (_means in panels)),
    )
    with new_figure(path, height * rows, PANEL_WIDTH * columns + 1) as figure:
        for index, draw in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.spines[["top", "right"]].set_visible(False)
            draw(table, axes)


def _panels(table: Table) -> list[Callable[[Table, Any], None]]:
    if table.scaling:
        return [_budgets, _frontier]
    figures = dict.fromkeys(n for v in table.variants for n in v.figures if n != table.metric)
    curves = dict.fromkeys(n for v in table.variants for run in v.runs for n in run.curves)
    return [
        _means,
        *([_trials] if any(variant.trials for variant in table.variants) else []),
        *([_learning_curve] if "data.limit" in table.variants[0].settings else []),
        *(functools.partial(_trade_off, name=name) for name in figures),
        *(functools.partial(_curves, name=name) for name in curves),
    ]


def _means(table: Table, axes: Any) -> None:
    """Its labelled rows are the legend of the other panels too."""
    for row, variant in enumerate(table.variants):
        values = [run.figures.get(table.metric, math.nan) for run in variant.runs]
        axes.plot(values, [row] * len(values), "|", color="0.3", markersize=12)
        if variant.mean is not None:
            axes.plot(variant.interval or [math.nan] * 2, [row, row], color=f"C{row}")
            axes.plot(variant.mean, row, "o", color=f"C{row}")
    labels = [f"{_text(variant.name)}\n{variant.verdict}" for variant in table.variants]
    labels = [label.replace("\n", ": ") for label in labels] if len(labels) > 8 else labels
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    better = "higher" if table.higher_is_better else "lower"
    axes.set(xlabel=f"{_text(table.metric)} ({better} is better)", ylim=(len(labels) - 0.5, -0.5))
    axes.set_title("Each seed, the mean and its 95% interval", fontsize=10)


def _trials(table: Table, axes: Any) -> None:
    values = [value for variant in table.variants for value in variant.trials]
    try:
        places: dict[str, Any] = {value: float(value) for value in values}
        axes.set_xscale(_scale(list(places.values())))
    except ValueError:
        places = {value: _text(value) for value in values}
    for row, variant in enumerate(table.variants):
        points = sorted(
            (places[value], trial.figures.get(table.metric, math.nan))
            for value, trial in variant.trials.items()
        )
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=f"C{row}")
    keys = dict.fromkeys(variant.tuned for variant in table.variants if variant.tuned)
    axes.set(xlabel=_text(", ".join(keys)), ylabel=_text(table.metric))
    axes.set_title("The candidates, at a seed of their own", fontsize=10)


def _learning_curve(table: Table, axes: Any) -> None:
    """A line for the variants that differ only in `data.limit`."""
    lines = collections.defaultdict(list)
    for v in table.variants:
        sizes = [run.figures["examples"] for run in v.runs if "examples" in run.figures]
        others = {key: x for key, x in v.settings.items() if key not in ("data.limit", v.tuned)}
        if sizes:
            lines[describe(others)].append((np.mean(sizes), v.mean, *(v.interval or [v.mean] * 2)))
    for name, points in lines.items():
        x, mean, low, high = np.array(sorted(points)).T
        [line] = axes.plot(x, mean, "o-", label=_text(name))
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if len(lines) > 1:
        axes.legend(fontsize=8)
    axes.set(xlabel="training examples", ylabel=_text(table.metric), xscale="log")
    axes.set_title("The learning curve, with 95% intervals", fontsize=10)


def _budgets(table: Table, axes: Any) -> None:
    """The loss by size at each budget, on the law's curve for it."""
    assert table.scaling
    budgets = collections.defaultdict(list)
    for v in table.variants:
        if v.parameters and v.tokens:
            budgets[v.name.partition(",")[0]].append((v.parameters, v.tokens, v.mean))
    for index, (name, points) in enumerate(budgets.items()):
        size, tokens, loss = np.array(points).T
        sizes, colour = np.geomspace(size.min() / 1.5, size.max() * 1.5), f"C{index}"
        law = table.scaling.fitted.loss(sizes, np.mean(size * tokens) / sizes)
        held_out = table.variants[-1].name.startswith(name)
        axes.plot(sizes, law, color=colour, linewidth=1)
        axes.plot(
            size, loss, "*" if held_out else "o", color=colour, label=name + ", held out" * held_out
        )
    axes.legend(fontsize=8)
    axes.set(xlabel="parameters", ylabel=_text(table.metric), xscale="log")
    axes.set_title("The runs, and the law at each budget", fontsize=10)


def _frontier(table: Table, axes: Any) -> None:
    assert table.scaling
    law, advice, predicted = table.scaling.fitted, table.scaling.advice, table.scaling.predicted
    spent = [6 * (v.parameters or math.nan) * (v.tokens or math.nan) for v in table.variants]
    losses = [v.mean or math.nan for v in table.variants]
    ends = [*spent, *(each.flops for each in advice)]
    flops = np.geomspace(np.nanmin(ends), np.nanmax(ends))
    sizes = np.array(list(map(law.best_size, flops)))
    axes.plot(
        flops, law.loss(sizes, flops / 6 / sizes), color="C0", label="the law, at the best size"
    )
    axes.plot(spent[:-1], losses[:-1], ".", color="0.5", label="fitted runs")
    for each in advice:
        axes.plot([each.flops] * 2, each.loss[1:], color="C0", alpha=0.4, linewidth=4)
    axes.plot(
        spent[-1], predicted.value, "_", color="C3", markersize=12, label="held out: predicted"
    )
    axes.plot(spent[-1], losses[-1], "*", color="C3", label="held out: measured")
    axes.legend(fontsize=8)
    axes.set(xlabel="FLOPs", ylabel=_text(table.metric), xscale="log")
    axes.set_title("The least loss for a budget, with 95% intervals", fontsize=10)


def _trade_off(table: Table, axes: Any, name: str) -> None:
    for row, variant in enumerate(table.variants):
        x, y = (
            [r.figures.get(key, math.nan) for r in variant.runs] for key in (table.metric, name)
        )
        axes.plot(x, y, "o", color=f"C{row}", alpha=0.8)
    axes.set(xlabel=_text(table.metric), ylabel=_text(name))


def _curves(table: Table, axes: Any, name: str) -> None:
    """The mean over seeds, in a band from the least to the greatest."""
    drawn = []
    for row, variant in enumerate(table.variants):
        curves = [{p[0]: p[1] for p in r.curves[name]} for r in variant.runs if name in r.curves]
        x = sorted({place for curve in curves for place in curve})
        if x:
            y = np.array([[curve.get(place, math.nan) for place in x] for curve in curves])
            axes.plot(x, y.mean(0), color=f"C{row}")
            axes.fill_between(x, y.min(0), y.max(0), color=f"C{row}", alpha=0.2, linewidth=0)
            drawn += y[np.isfinite(y)].tolist()
    quantity, _, along = name.partition(" by ")
    axes.set(xlabel=_text(along), ylabel=_text(quantity), yscale=_scale(drawn))


def _scale(values: list[float]) -> str:
    return "log" if values and 0 < WIDE_RANGE * min(values) < max(values) else "linear"


def _text(name: str) -> str:
    """Between two dollar signs, matplotlib would read mathematics."""
    name = name if len(name) <= LONGEST_NAME else "…" + name[-LONGEST_NAME:]
    return one_line(name).replace("$", r"\$")
