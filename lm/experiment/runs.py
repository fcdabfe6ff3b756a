"""Trains the model of a config in a run directory, or goes on doing so."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from lm import storage, training
from lm.config import build
from lm.config.sections import builtin_of
from lm.config.specs import plain
from lm.data.cache import RunTokens
from lm.errors import require
from lm.experiment.configs import base_config
from lm.experiment.directory import DATA_PATHS, RunDirectory, differences
from lm.experiment.idle import warn_if_idle
from lm.experiment.preparing.assembly import options_for
from lm.experiment.preparing.preparation import prepare
from lm.experiment.problems.protocol import Data, Descent, Fit, Prepared, Problem
from lm.experiment.resuming import resumed
from lm.training import processes
from lm.training.display import show_progress
from lm.training.journal import Journal, Row
from lm.training.lock import run_lock

_log = logging.getLogger(__name__)


class Run(NamedTuple):
    workdir: str
    step: int
    signal: int  # The one that stopped training before its end, or 0.
    data: Any  # As the problem read it: usually with a `train` and a `valid`.


def train(
    config: ConfigDict, workdir: storage.PathLike, hooks: Sequence[Callable[[Row], None]] = ()
) -> Run:
    """What `lm train` does. Nothing is written until the config and the data have been checked."""
    directory = RunDirectory(workdir)
    processes.start_devices()
    config = processes.on_all(lambda: resumed(config, directory))
    problem: Problem = build(config.problem)
    data = processes.on_all(lambda: problem.open(config))
    _require_agreement(config, processes.on_all(lambda: data.digests))
    # Process 0 prepares while the others wait. They then find its tokenizer and its tokens.
    leads, tokens = processes.is_leader(), RunTokens(directory.path)
    with tokens.in_use():
        own = processes.on_all(lambda: prepare(problem, config, data, directory) if leads else None)
    with run_lock(directory.path), tokens.in_use():
        processes.on_all(lambda: _begin(config, data, own, directory) if own else None)
        if processes.has_joined() or storage.is_remote(directory.path):
            processes.on_leader(tokens.save)  # A restart may be on hosts that have no cache.
        plan = processes.on_all(lambda: own or _follow(problem, config, data, directory)).plan
        if isinstance(plan, Fit):
            processes.on_leader(lambda: _store(plan, directory))
            return Run(str(directory.path), 0, 0, data)
        outcome = _descend(config, plan, directory, hooks)
    return Run(str(directory.path), outcome.step, outcome.signal, data)


def _require_agreement(config: ConfigDict, digests: dict[str, str]) -> None:
    first, *others = processes.exchange({**plain(config), "content of data": digests})
    for process, other in enumerate(others, 1):
        if changes := differences(first, other, DATA_PATHS):
            raise processes.SharedError(
                f"Process 0 (there) and process {process} (here) differ. Start them all with the "
                "same config and data:\n  " + "\n  ".join(changes)
            )


def _begin(config: ConfigDict, data: Data, prepared: Prepared, directory: RunDirectory) -> None:
    record = plain(config)
    # Again, now that no other run can change it.
    directory.check(record, data.digests, plain(base_config()))
    devices = [f"{d.device_kind} {d.process_index}:{d.id}" for d in jax.devices()]
    directory.write(
        record, prepared.facts, data.digests, prepared.tokenizer, devices, builtin_of(config)
    )
    finished = config.train.steps in training.Checkpoints(directory.path).steps()
    directory.copy_code(record, replace=not finished)


def _follow(problem: Problem, config: ConfigDict, data: Data, directory: RunDirectory) -> Prepared:
    require(
        directory.has_begun,
        f"{directory.path} is not the directory that process 0 wrote. Give every process one "
        "--workdir, on a shared file system or in a bucket.",
    )
    return prepare(problem, config, data, directory)


def _descend(
    config: ConfigDict,
    descent: Descent,
    directory: RunDirectory,
    hooks: Sequence[Callable[[Row], None]],
) -> training.Outcome:
    steps = config.train.steps
    _log.info(
        "Training in %s: %s steps, or %.3g epochs, on %d x %s.",
        *(directory.path, f"{steps:,}", steps / descent.steps_per_epoch),
        *(jax.device_count(), jax.devices()[0].device_kind),
    )
    with show_progress(steps) as show:
        return training.train(
            descent.task,
            descent.batches,
            build(config.optimizer, steps=steps),
            options_for(config, steps),
            workdir=directory.path,
            valid=descent.valid,
            params=descent.params,
            trainable=descent.trainable,
            hooks=[show, warn_if_idle(config), *hooks],
        )


def _store(fit: Fit, directory: RunDirectory) -> None:
    fit.model.save(directory.fitted)
    journal = Journal(directory.path)
    journal.rewind(-1)
    journal.write({"step": 0, **fit.figures})
    journal.sync()
