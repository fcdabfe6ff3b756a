"""Ranks runs by their own metric, and finds the settings that tell them apart: `lm.runs`."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from lm import locks, storage
from lm.config.specs import flatten
from lm.experiment.reports.studies import Run, Study, find_studies
from lm.kinds import kind_of, show_for
from lm.saved import provenance
from lm.saved.record import Score

CONTENT = "data (hash)"  # Stands as a key where the same paths held other data.
_OBJECTIVE = ("task.call", "task.label_smoothing", "distil.teacher", "data.mask_rate")

_log = logging.getLogger(__name__)


class ListedRun(NamedTuple):
    name: str
    workdir: str
    group: str  # Its sweep or its task. Only the runs of one group are ranked together.
    state: str  # "going", "stopped", "finished", "diverged", "failed", "waiting" or "damaged".
    step: int
    steps: int
    metric: str
    value: float | None  # At its best in validation.
    settings: dict[str, Any]  # Those that differ within its group.
    version: str  # Of lm, with its commit, at the run's last start.


class Ranking(NamedTuple):
    metric: str
    better: str  # "lower" or "higher".
    values: list[tuple[Run, float | None]]  # The best first.
    obstacle: str  # What the runs differ in that keeps their values from comparing, if anything.

    @property
    def title(self) -> str:
        return title_of(self.metric)


def runs(directories: storage.PathLike | Sequence[storage.PathLike]) -> list[ListedRun]:
    """The runs under these folders, group by group and the best first. It loads no model."""
    named = [directories] if isinstance(directories, str | os.PathLike) else directories
    listed = []
    for study in find_studies(named):
        ranking, group = rank(study), study.name if study.table else study.task
        if ranking.obstacle:
            _log.warning("%s: %s", group, caution(ranking))
        keys, _ = keys_that_differ(study)
        seeds = {run.record.config.get("seed") for run in study.runs if run.record.config}
        shown = [*keys, *["seed"] * (len(seeds) > 1)]
        for run, value in ranking.values:
            own = run.settings | {"seed": run.record.config.get("seed"), CONTENT: run.content}
            settings = {key: own[key] for key in shown if key in own and run.record.config}
            starts = provenance.starts(storage.as_path(run.path))
            version = provenance.release(starts[-1] if starts else {})
            steps = 0 if run.record.fitted else run.record.steps
            about = run.name, str(run.path), group, _state(run), run.record.step, steps
            listed.append(ListedRun(*about, ranking.metric, value, settings, version))
    return listed


def rank(study: Study) -> Ranking:
    """By the first metric that all the finished runs have."""
    if table := study.table:
        metric, better = table.metric, "higher" if table.higher_is_better else "lower"
        values = [run.figures.get(metric) for run in study.runs]
    else:
        metric, better = _shared_metric(study.runs)
        scores = (run.record.scores.get(metric) for run in study.runs)
        values = [score.value if score else None for score in scores]
    sign = -1 if better == "higher" else 1
    ranked = sorted(
        zip(study.runs, values, strict=True),
        key=lambda pair: (pair[0].status == "diverged", pair[1] is None, sign * (pair[1] or 0)),
    )
    return Ranking(metric, better, ranked, "" if table else incomparable(study.runs, metric))


def incomparable(runs: Sequence[Run], metric: str = "valid_loss") -> str:
    """What makes that metric mean different things in `runs`, if anything."""
    records = [run.record for run in runs if run.record.config]
    by_token = [r for r in records if show_for(kind_of(r.config["problem"]["call"])).LOSS_PER_TOKEN]
    measured: dict[str, set[object]] = {"validation data": {r.data.get("valid") for r in records}}
    if metric in ("valid_loss", "loss"):
        measured["tokenizer"] = {record.tokenizer for record in by_token}
        objectives = (flatten(record.config) for record in records)
        measured["objective"] = {tuple(own.get(k) or 0 for k in _OBJECTIVE) for own in objectives}
    elif metric == "reward":
        measured["reward"] = {record.config["task"].get("reward") for record in records}
    else:  # A word that it does not know, or case that it drops, is a guess that it is spared.
        lossy = (r.config.get("tokenizer", {}) for r in by_token if metric == "bits_per_byte")
        if any(own.get("lowercase") or own.get("kind") in ("words", "terms") for own in lossy):
            measured["tokenizer"] = {record.tokenizer for record in by_token}
    return " and ".join(name for name, kinds in measured.items() if len(kinds) > 1)


def caution(ranking: Ranking) -> str:
    return (
        f"These runs differ in their {ranking.obstacle}, so their {ranking.title} does not "
        "compare. Use lm compare on one file."
    )


def keys_that_differ(study: Study) -> tuple[list[str], list[str]]:
    """Enough to tell any two groups apart, and then the other keys that only some have."""
    groups = [group for group in study.groups if group.settings]
    settings = [group.settings for group in groups]
    keys = sorted({key for own in settings for key in own})
    varied = [key for key in keys if len({repr(own[key]) for own in settings if key in own}) > 1]
    partial = [key for key in keys if key not in varied and not all(key in s for s in settings)]
    shown = {*varied, *(key for key in partial if key.endswith(".call"))}
    alike: dict[str, list[int]] = {}
    for place, own in enumerate(settings):
        alike.setdefault(repr([own.get(key) for key in sorted(shown)]), []).append(place)
    for places in alike.values():
        for first, second in itertools.pairwise(places):
            lacking = (settings[first].keys() ^ settings[second].keys()) - shown
            other_data = groups[first].content != groups[second].content
            shown |= lacking or ({CONTENT} if other_data else set())
    return sorted(shown), [key for key in partial if key not in shown]


def title_of(metric: str) -> str:
    known = {"valid_loss": "loss", "f1": "F1", "chrf": "chrF"}
    is_acronym = metric in ("bleu", "las", "uas", "rmse", "ece")
    return metric.upper() if is_acronym else known.get(metric, metric.replace("_", " "))


def _shared_metric(runs: Sequence[Run]) -> tuple[str, str]:
    scored = [run for run in runs if run.record.scores and run.status != "diverged"]
    finished = [run for run in scored if run.status == "finished"]
    judged = [run.record.scores for run in (finished if len(finished) > 1 else scored)]
    usual = {"valid_loss": Score(0, "lower")}
    for name, score in (judged[0] if judged else usual).items():
        if all(name in scores for scores in judged):
            return name, score.better
    return "valid_loss", "lower"


def _state(run: Run) -> str:
    if run.status != "unfinished":
        return run.status
    return "going" if locks.is_held(storage.as_path(run.path) / locks.RUN_FILE) else "stopped"
