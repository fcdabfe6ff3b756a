"""Runs a sweep, or goes on with one."""

import dataclasses
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax

from lm import storage
from lm.errors import require
from lm.experiment.configs import config_module
from lm.experiment.sweeps.attempts import Attempts, Launcher, Stopped
from lm.experiment.sweeps.checks import Recipe, Target, check_runs, design_sweep
from lm.experiment.sweeps.directory import TUNING_SEED, Design, SweepDirectory
from lm.experiment.sweeps.plan import Settings, Sweep, describe, list_variants
from lm.experiment.sweeps.table import Table, tabulate
from lm.training.lock import run_lock

_log = logging.getLogger(__name__)


class CheckingLauncher(Launcher, Target, Protocol):
    """`lm.launch.Jobs` is one."""


def sweep(
    config: str,
    workdir: storage.PathLike,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    samples: int = 0,
    tune: Mapping[str, Sequence[Any]] | None = None,
    metric: str | None = None,
    valid_bytes: int | None = None,
    launcher: CheckingLauncher | None = None,
    trust_code: bool = False,
    dry_run: bool = False,
) -> Table:
    """What `lm sweep` does. Nothing is written until every variant has been checked.

    Args:
      config: A built-in config or a `.py` file. What is None here is taken from its `SWEEP`.
      workdir: The sweep's directory. The same call again goes on with it.
      vary: Values by dotted key. The first of each is the baseline's. `config` is a key too.
      seeds: Runs of each variant, with seeds that count up from the config's.
      overrides: Keys that all variants share.
      samples: If not 0, so many random points of `vary` are tried, in place of all.
      tune: A key and its candidates, of which each variant uses its own best.
      metric: The figure that decides.
      valid_bytes: The most validation text that is scored.
      launcher: Trains the runs elsewhere. If it only queues them, call again to collect them.
        It keeps this process on the CPU from then on, so that the runs get the accelerators.
      trust_code: As for `load_config`.
      dry_run: Only check, and give the table as it stands.
    """
    require(isinstance(config, str), "Give a config's name or file, and its keys as `overrides`.")
    if launcher:  # Not through the environment, which the runs inherit.
        jax.config.update("jax_platforms", "cpu")
    directory, shared = SweepDirectory(workdir), {k: str(v) for k, v in (overrides or {}).items()}
    recipe = Recipe(
        config, shared, trust_code, directory.read().entries if directory.has_begun else ()
    )
    given: dict[str, Any] = {"seeds": seeds, "metric": metric, "valid_bytes": valid_bytes}
    plan = dataclasses.replace(
        _carried(recipe), **{k: v for k, v in given.items() if v is not None}
    )
    require(plan.trains or not launcher, f"{config} trains nothing. Leave out --launcher.")
    variants = list_variants(plan.variants, vary or {}, tune or {}, samples)
    design = design_sweep(recipe, plan, variants, launcher)
    directory.check(design)
    _log.info("Checking %d variant(s), for %d seed(s) each.", len(variants), design.seeds)
    if plan.trains:
        check_runs(recipe, design, directory, launched=bool(launcher))
    if not dry_run:
        try:
            _carry_out(Attempts(recipe, plan, launcher), design, directory)
        except Stopped as stop:
            _log.info("Stopped. The same command goes on from the last checkpoint.")
            if stop.number == signal.SIGINT:  # A shell's background job would ignore the signal.
                raise KeyboardInterrupt from None
            signal.raise_signal(stop.number)  # Now it may do what it would have done.
    return tabulate(design, directory)


def _carried(recipe: Recipe) -> Sweep:
    plan = getattr(config_module(recipe.config), "SWEEP", Sweep())
    require(isinstance(plan, Sweep), f"SWEEP in {recipe.config} must be an lm.experiment.Sweep.")
    return plan


def _carry_out(attempts: Attempts, design: Design, directory: SweepDirectory) -> None:
    with run_lock(directory.path):
        directory.check(design)  # Again, now that no other sweep can change it.
        directory.write(design)
        tried = set()
        for name, settings, seed in _runs(design, directory):
            before = directory.outcome(settings, seed)
            # A failure may have been the machine's, and is tried again. A divergence would recur.
            measured = before.status == "finished" and design.metric in before.figures
            if measured or before.status == "diverged" or before.workdir in tried:
                continue
            tried.add(before.workdir)
            _log.info("%s, seed %d:", name, seed)
            outcome = attempts.attempt(settings, before)
            directory.record(settings, outcome)
            if outcome.status == "finished":
                _log.info("%s %.4f", design.metric, outcome.figures[design.metric])
            else:
                _log.info("%s. %s", outcome.status.capitalize(), outcome.error)


def _runs(design: Design, directory: SweepDirectory) -> Iterator[tuple[str, Settings, int]]:
    """First the candidates. Then seed by seed, so that an unfinished table has whole pairs."""
    for variant, first, _, _ in design.entries:
        for candidate in variant.candidates:
            name = f"{variant.name}, trying {describe(candidate)}"
            yield name, variant.settings | candidate, first + TUNING_SEED
    for index in range(design.seeds):
        for entry in design.entries:
            if (settings := directory.chosen(entry, design)) is not None:
                yield entry.variant.name, settings, entry.seed + index
