"""Puts the page together, and writes it."""

import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

import lm
from lm import storage
from lm.errors import require
from lm.experiment.reports import overview
from lm.experiment.reports.curves import AXES, measured_curves, training_curves
from lm.experiment.reports.inspection import inspect_run, quoted_files
from lm.experiment.reports.studies import COLOURS, Run, Study, best_first, find_studies
from lm.experiment.reports.tables import TABLE_WIDTHS, layout, pieces
from lm.readable import excerpt, harmless
from lm.ui.panels import Figures, Note, Panel, counted

MODELS = 6

_OURS = b'.{0,1024}<meta name="generator" content="lm report'


class Look(NamedTuple):
    run: Run
    panels: list[Panel]


def report(
    directories: storage.PathLike | Sequence[storage.PathLike],
    output: storage.PathLike,
    models: int = MODELS,
    trust_code: bool = False,
) -> None:
    """Writes one self-contained HTML page about runs and sweeps, which may still be going.

    Args:
      directories: Runs, sweeps, or folders of them.
      output: A new file, or an earlier report to replace.
      models: The most models to load, for samples, errors and maps. With 0 it needs no jax.
      trust_code: Whether a run's own code may be run for those.
    """
    require(models >= 0, f"--models must be 0 or more, not {models}.")
    storage.new_file(output, ours=_OURS)
    if isinstance(directories, str | os.PathLike):
        directories = [directories]
    studies = find_studies(directories)
    sections, quoted, left = [], [], models
    for study in studies:
        wanted = list(_worth_a_look(study)) if models else []
        looks = [Look(run, inspect_run(run, trust_code)) for run in wanted[:left]]
        left -= len(looks)
        quoted += [file for look in looks for file in quoted_files(look.run)]
        sections.append(_section(study, looks) | {"unseen": wanted[len(looks) :]})
    with storage.output_file(output, ours=_OURS) as file:
        if quoted:
            storage.keep_private(file.name, quoted)
        file.write(_render(sections).encode())


def _worth_a_look(study: Study) -> Iterator[Run]:
    """One seed of each group. Of a sweep, only the best variant and the baseline."""
    places = [*best_first(study.table)[:1], 0] if study.table else range(len(study.groups))
    for place in dict.fromkeys(places):
        begun = [run for run in study.groups[place].runs if run.record.config]
        yield from sorted(begun, key=lambda run: run.status != "finished")[:1]


def _section(study: Study, looks: Sequence[Look]) -> dict[str, Any]:
    figures = (p.values for look in looks for p in look.panels if isinstance(p, Figures))
    differing, *other_keys = overview.settings_listings(study)
    return {
        "study": study,
        "headline": overview.headline(study, next(figures, {})),
        "tally": overview.tally(study),
        "bars": study.table and overview.differences_from_baseline(study.table),
        "results": overview.sweep_listings(study.table) if study.table else [],
        "cautions": overview.cautions(study),
        "troubles": list(overview.troubles(study)),
        "runs": overview.runs_listing(study),
        "events": overview.events_listing(study),
        "measured": measured_curves(study.groups),
        "curves": training_curves(study.groups),
        "looks": looks,
        "differing": differing,
        "other_keys": other_keys,
    }


def _render(sections: Sequence[dict[str, Any]]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        # A macro's markup is a subclass of str, and has been through this already.
        finalize=lambda value: harmless(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"excerpt": excerpt, "counted": counted, "pieces": pieces}
    environment.filters["kind"] = lambda panel: type(panel).__name__
    environment.globals |= {"layout": layout, "table_widths": TABLE_WIDTHS}
    environment.tests["summary"] = lambda panel: isinstance(panel, Figures | Note)
    time = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    return environment.get_template("page.html").render(
        sections=sections, axes=AXES, colours=COLOURS, version=lm.__version__, time=time
    )
