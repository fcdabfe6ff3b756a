"""A sweep's table as text, JSON, CSV and LaTeX. A variant's name, whatever it is, stays text."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lm.experiment.sweeps.law import Estimate, Scaling
from lm.experiment.sweeps.table import BUDGETS, Table
from lm.readable import short
from lm.ui.tables import csv_table, latex_table


def to_json(table: Table) -> dict[str, Any]:
    """Each run's `workdir` is given within the sweep's, so a copy of a sweep has the same table."""
    record = dataclasses.asdict(table)
    root = record.pop("workdir")
    for variant in record["variants"]:
        for run in (*variant["runs"], *variant["trials"].values()):
            run["workdir"] = run["workdir"].removeprefix(f"{root}/")
    return record | {"best_run": table.best_run.removeprefix(f"{root}/")}


def to_csv(table: Table) -> str:
    """One row for each variant, with numbers in full and each end of an interval by itself."""
    others = sorted({name for v in table.variants for name in v.figures} - {table.metric})
    header = ["variant", "chosen", "verdict", "finished", "diverged", "failed", "metric", "mean"]
    header += ["low", "high", "difference", "difference_low", "difference_high", *others, *BUDGETS]
    rows: list[list[Any]] = []
    for v in table.variants:
        counts = [sum(run.status == status for run in v.runs) for status in header[3:6]]
        row: list[Any] = [v.name, v.settings.get(v.tuned), v.verdict, *counts, table.metric, v.mean]
        row += [*(v.interval or [None] * 2), v.difference, *(v.difference_interval or [None] * 2)]
        rows.append([*row, *map(v.figures.get, others), *(getattr(v, name) for name in BUDGETS)])
    return csv_table(header, rows)


def to_latex(table: Table) -> str:
    return latex_table(*table.cells(), ("variant", "runs", "verdict"), table.warnings)


def to_text(table: Table) -> list[str | tuple[list[str], list[list[str]]]]:
    """For a terminal: sentences, and tables as a header and rows. Verdicts come best first."""
    header, rows = table.cells()
    better = "higher" if table.higher_is_better else "lower"
    title = f"{table.metric} {table.measured_on}, where {better} is better:"
    if table.scaling:
        return [title, (header, rows), *_law(table.scaling, table.metric)]
    best = [f"Best{' in validation' * bool(table.data)}: {table.best}, in {table.best_run}"]
    return [title, (header, [rows[place] for place in table.ranked]), *best * bool(table.best)]


def _law(scaling: Scaling, metric: str) -> list[Any]:
    def shown(estimate: Estimate, form: Callable[[float], str] = "{:.4f}".format) -> str:
        return "{} ({} to {})".format(*map(form, estimate))

    held_out = f"For the held-out run it predicts {shown(scaling.predicted)}"
    if scaling.measured is not None:
        held_out += f", which is {scaling.error:+.2%} off the measured {scaling.measured:.4f}"
    advice = [
        [
            f"{a.flops:.3g}",
            shown(a.parameters, short),
            shown(a.tokens, short),
            shown(a.loss),
            a.width,
        ]
        for a in scaling.advice
    ]
    return [
        "",
        f"{metric} = E + ((A / parameters^alpha)^(1/gamma) + (B / tokens^beta)^(1/gamma))^gamma",
        "with these constants and 95% intervals:",
        ([], [[name, shown(each, short)] for name, each in scaling.law.items()]),
        f"{held_out}.",
        "",
        f"The best size grows as FLOPs to the power {shown(scaling.growth, '{:.2f}'.format)}:",
        (["FLOPs", "parameters", "tokens", metric, "model.width"], advice),
    ]
