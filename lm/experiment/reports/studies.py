"""Sorts the runs that were named into studies: a sweep, or the single runs of one task."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from lm import storage
from lm.config.specs import flatten
from lm.errors import UserError, require
from lm.experiment.sweeps import Table, is_sweep, read_sweep
from lm.experiment.sweeps.table import VariantResult
from lm.saved.directory import RunDirectory
from lm.saved.loading import is_mixture
from lm.saved.record import Record, read_record

COLOURS = 10  # Further groups are grey, which is colour -1.

_DEPTH = 3  # Of the folders that are searched for runs.
_NOTHING = Record({}, {}, None, [], [], fitted=False)


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    path: storage.PathLike
    record: Record  # Empty if the run has not begun.
    status: str  # As a record's, or "damaged", or in a sweep "failed" or "waiting".
    error: str = ""  # Why its record cannot be read.
    curves: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Measured by a sweep,
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)  # as these are.

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        ignored = ("seed", "if_pretrained")
        return {key: x for key, x in flatten(self.record.config).items() if key not in ignored}

    @property
    def content(self) -> str:
        """A short form of its data's hashes."""
        return "-".join(digest[:6] for _, digest in sorted(self.record.data.items()))


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    name: str
    colour: int
    runs: Sequence[Run]

    @property
    def trained(self) -> list[Run]:
        return [run for run in self.runs if run.record.rows and not run.record.fitted]

    @property
    def settings(self) -> dict[str, Any]:
        return next((run.settings for run in self.runs if run.record.config), {})

    @property
    def content(self) -> str:
        return next((run.content for run in self.runs if run.record.config), "")


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    groups: Sequence[Group]
    table: Table | None = None  # A sweep's. Its variants are in the order of `groups`.
    task: str = ""  # That of single runs, in words.

    @functools.cached_property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def find_studies(directories: Sequence[storage.PathLike]) -> list[Study]:
    """Sweeps first. A folder that is neither a run nor a sweep stands for those in it."""
    require(directories, "Name at least one run or sweep, as in: lm report runs/demo")
    paths = list(dict.fromkeys(path for given in directories for path in _expanded(given)))
    shared = os.path.commonpath([f"/{path.parent}" for path in paths])
    studies, tasks = [], collections.defaultdict(list)
    for path in paths:
        name = os.path.relpath(f"/{path}", shared)
        if is_sweep(path):
            studies.append(_of_sweep(name, read_sweep(path)))
            continue
        try:
            record = read_record(path)
        except UserError as damage:
            if len(paths) == 1:
                raise
            tasks["Damaged"].append(Run(name, path, _NOTHING, "damaged", str(damage)))
        else:
            problem = record.config["problem"]["call"] if record.config else "OwnTask"
            tasks[problem].append(Run(name, path, record, record.status))
    return studies + [_of_runs(problem, runs) for problem, runs in tasks.items()]


def best_first(table: Table) -> list[int]:
    """The places of the variants that have a mean."""
    return [place for place in table.ranked if table.variants[place].mean is not None]


def _expanded(given: storage.PathLike) -> list[epath.Path]:
    path = storage.as_path(given)
    require(path.exists(), f"{given} does not exist. Give the directory of a run or a sweep.")
    found = list(_histories(path, _DEPTH))
    require(
        found,
        f"{given} is not a run or a sweep, and holds none. Give the --workdir of lm train or lm "
        "sweep, or a folder of them.",
    )
    return found


def _histories(path: epath.Path, depth: int) -> Iterator[epath.Path]:
    run = RunDirectory(path)
    with contextlib.suppress(PermissionError):  # Another user's.
        if not path.is_dir() or is_mixture(path):
            return
        if is_sweep(path) or run.is_trainers or run.is_run:
            yield path
        elif depth:
            for child in sorted(c for c in storage.children(path) if not c.name.startswith(".")):
                yield from _histories(child, depth - 1)


def _of_sweep(name: str, table: Table) -> Study:
    ranked = dict.fromkeys([0, *best_first(table), *range(len(table.variants))])
    colours = {place: colour for colour, place in enumerate(sorted(list(ranked)[:COLOURS]))}
    groups = [
        Group(variant.name, colours.get(place, -1), list(_runs_of(variant)))
        for place, variant in enumerate(table.variants)
    ]
    return Study(name, groups, table)


def _runs_of(variant: VariantResult) -> Iterator[Run]:
    for outcome in variant.runs:
        record, status, error = _NOTHING, str(outcome.status), ""
        try:
            if RunDirectory(outcome.workdir).has_begun:
                record = read_record(outcome.workdir)
        except UserError as damage:
            error = str(damage)
        if status == "waiting" and record.config:
            status = "diverged" if record.status == "diverged" else "unfinished"
        name = f"{variant.name}, seed {outcome.seed}"
        yield Run(name, outcome.workdir, record, status, error, outcome.curves, outcome.figures)


def _of_runs(problem: str, runs: Sequence[Run]) -> Study:
    alike, seen = collections.defaultdict(list), collections.Counter[tuple[str, int]]()
    for run in runs:
        key = json.dumps([run.settings, run.record.data], sort_keys=True)
        seen[key, seed := run.record.config.get("seed", 0)] += 1  # A copy is no further seed.
        alike[key, seen[key, seed]].append(run)
    groups = [
        Group(", ".join(run.name for run in seeds), place if place < COLOURS else -1, seeds)
        for place, seeds in enumerate(alike.values())
    ]
    first, *others = re.split("(?<=[a-z])(?=[A-Z])", re.split("[.:]", problem)[-1])
    task = " ".join([first, *(word if word.isupper() else word.lower() for word in others)])
    return Study(runs[0].name if len(runs) == 1 else task, groups, task=task)
