"""What is checked before a sweep's first run: each variant, and that they can be compared."""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from ml_collections import ConfigDict

from lm import storage
from lm.config import build, override
from lm.config.specs import CALL, plain
from lm.errors import UserError, require, require_choice
from lm.experiment.configs import base_config, load_config
from lm.experiment.directory import RunDirectory
from lm.experiment.loading import open_stored
from lm.experiment.preparing.preparation import prepare
from lm.experiment.sweeps.directory import TUNING_SEED, Design, Entry, SweepDirectory
from lm.experiment.sweeps.gauges import gauge_for
from lm.experiment.sweeps.plan import CONFIG, Settings, Sweep, Variant, describe


class Target(Protocol):
    """The devices that runs will train on, if they are not this process's."""

    def check(self, config: ConfigDict) -> None:
        """Refuses a config that does not fit them."""


class Recipe(NamedTuple):
    """What all runs share. A variant's own settings take precedence."""

    config: str
    overrides: Settings
    trust_code: bool

    def load(self, settings: Settings) -> ConfigDict:
        name, keys = self._split(settings)
        return load_config(name, keys, trust_code=self.trust_code)

    def flags(self, settings: Settings, seed: int, workdir: str) -> list[str]:
        """Those with which `lm train` makes the same run."""
        name, keys = self._split(settings | {"seed": str(seed)})
        flags = [f"--config={name}", f"--workdir={workdir}", *["--trust_code"] * self.trust_code]
        return flags + [f"--config.{key}={value}" for key, value in keys.items()]

    def _split(self, settings: Settings) -> tuple[str, Settings]:
        keys = self.overrides | settings
        return keys.pop(CONFIG, self.config), keys


def design_sweep(
    recipe: Recipe, plan: Sweep, variants: Sequence[Variant], target: Target | None
) -> Design:
    """Loads every config and reads its data, which finds a mistyped key or a missing file."""
    loaded = [_loaded(recipe, plan, variant) for variant in variants]
    entries: list[Entry] = []
    metrics: list[dict[str, str]] = []
    for variant, configs in zip(variants, loaded, strict=True):
        for settings, config in zip(variant.choices, configs, strict=True):
            with _blaming(settings):
                settled = copy.deepcopy(config)
                data = build(config.problem).open(settled)
                if target:
                    target.check(settled)
                metrics.append(gauge_for(settled, data).better if plan.trains else {})
                entry = Entry(variant, config.seed, _fixed(config, variant), data.digests)
                _require_rivals(entries[0] if entries else entry, entry, metrics[0], metrics[-1])
        entries.append(entry)
    better = metrics[0] | dict(plan.better)
    metric = plan.metric or next(iter(better))
    require_choice("--metric", metric, better)
    return Design(metric, better, plan.seeds, plan.valid_bytes, entries)


def rehearse(recipe: Recipe, design: Design, directory: SweepDirectory, launched: bool) -> None:
    """Prepares one run of each setting that has none yet, which finds any other bad value."""
    for entry in design.entries:
        seed = entry.seed + (TUNING_SEED if entry.variant.candidates else 0)
        for settings in entry.variant.choices:
            first = directory.outcome(settings, seed)
            if first.status != "waiting" or first.job:
                continue
            try:
                with _blaming(settings):
                    config = recipe.load(settings | {"seed": str(seed)})
                    problem = build(config.problem)
                    data = problem.open(config)
                    if launched:
                        _fit_mesh_here(config)
                    prepare(problem, config, data, RunDirectory(first.workdir))
            except UserError:
                raise
            except Exception:  # Not the flags' fault. The run will be listed as failed.
                continue


def _fit_mesh_here(config: ConfigDict) -> None:
    """The run's own mesh is for its launcher's devices. Any will do for tracing the model."""
    rows = config.train.batch_size // max(config.train.microbatches, 1)
    config.mesh.update(data=math.gcd(rows, jax.device_count()), fsdp=1, tensor=-1)


def _loaded(recipe: Recipe, plan: Sweep, variant: Variant) -> list[ConfigDict]:
    configs = []
    for settings in variant.choices:
        with _blaming(settings):
            config = recipe.load(settings)
            highest = 2**32 - 1 - TUNING_SEED
            require(0 <= config.seed <= highest, f"The seed must be from 0 to {highest}.")
            if not plan.trains:
                _check_measured(config, recipe.trust_code)
        configs.append(config)
    return configs


def _check_measured(config: ConfigDict, trust_code: bool) -> None:
    """Checks the keys that such a config adds, which no problem would: its model, and any spec."""
    require(config.get("trained"), "This sweep trains nothing. Name a model in config.trained.")
    if config.trained.startswith(storage.HUB) or not storage.as_path(config.trained).exists():
        open_stored(config.trained, trust_code)
    for key in set(config) - set(base_config()):
        if isinstance(config[key], ConfigDict) and CALL in config[key]:
            build(config[key])


def _fixed(config: ConfigDict, variant: Variant) -> dict[str, Any]:
    """`config` without the key that is tuned, whose candidates may grow."""
    fixed = copy.deepcopy(config)
    for key in variant.candidates[0] if variant.candidates else ():
        require(key != CONFIG, "A config cannot be tuned. Use --vary=config=A,B.")
        override(fixed, key, None)
    return dict(plain(fixed))


def _require_rivals(
    baseline: Entry, entry: Entry, its_metrics: Mapping[str, str], metrics: Mapping[str, str]
) -> None:
    require(
        metrics == its_metrics,
        f"It is another kind of model than {baseline.variant.name}, so no figure serves for both.",
    )
    require(
        entry.data.get("valid") == baseline.data.get("valid"),
        f"Its validation data is not that of {baseline.variant.name}, so their figures could not "
        "be compared. Give all variants one --config.data.valid=FILE, read in one way.",
    )


@contextlib.contextmanager
def _blaming(settings: Settings) -> Iterator[None]:
    """Says which variant an error is from, and hides the log of work that the run will repeat."""
    logger = logging.getLogger("lm")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    except UserError as error:
        variant = f"With {describe(settings)}: " if settings else ""
        raise UserError(f"{variant}{error}") from error
    finally:
        logger.setLevel(level)
