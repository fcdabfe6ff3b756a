"""Scores a sweep's runs on a test file."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from lm import storage
from lm.errors import require
from lm.experiment.sweeps.directory import Outcome, SweepDirectory
from lm.experiment.sweeps.table import BUDGETS, COUNTED, Table, summarise, tabulate
from lm.metrics.scores import figures_of

_log = logging.getLogger(__name__)


def score_sweep(
    workdir: storage.PathLike,
    name: str,
    load: Callable[[str], Any],
    evaluate: Callable[[Any], Any],
) -> Table:
    """The sweep's table, with each finished run's figures from `evaluate`, of the data `name`.

    Nothing is written, and which variant is `best` stays as validation chose it.
    """
    directory = SweepDirectory(workdir)
    design = directory.read()
    table, better = tabulate(design, directory), dict[str, str]()
    require(
        table.best or any(v.figures for v in table.variants), f"No run of {workdir} has finished."
    )

    @functools.cache
    def figures(run: str) -> dict[str, float]:
        require(
            storage.as_path(run).exists(),
            f"{run} is missing. A sweep that trains nothing has no models to score.",
        )
        _log.info("Scoring %s.", run)
        model = load(run)
        found = figures_of(evaluate(model))
        known = {**design.better, **model.metrics}
        better.update({key: way for key, way in known.items() if found.get(key) is not None})
        return {key: float(found[key]) for key in (*better, "examples") if key in found}

    def scored(run: Outcome) -> Outcome:
        if run.status != "finished":
            return run
        found = dict(figures(run.workdir))
        grain = 1 / found.pop("examples", math.inf)
        if lost := [f"Its {key} is {x}." for key, x in found.items() if not math.isfinite(x)]:
            return Outcome(run.seed, run.workdir, "failed", lost[0])
        kept = {key: run.figures[key] for key in (*BUDGETS, "examples") if key in run.figures}
        grains = {key: grain for key in found if key in COUNTED}
        return dataclasses.replace(run, figures=kept | found, curves={}, grains=grains)

    variants = [
        dataclasses.replace(variant, runs=list(map(scored, variant.runs)))
        for variant in table.variants
    ]
    require(better, f"On {name}, these models have none of the metrics by which they are ranked.")
    metric = design.metric if design.metric in better else next(iter(better))
    tested = summarise(variants, design._replace(metric=metric, better=better), table.workdir)
    return dataclasses.replace(tested, data=name, best=table.best)
