"""What is checked before a sweep's first run: each variant, and that they can be compared."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from ml_collections import ConfigDict

from lm import storage
from lm.config import build
from lm.config.overrides import override, with_settings
from lm.config.specs import CALL, flatten, plain
from lm.config.trust import StoredName
from lm.errors import UserError, logging_from, require, require_choice
from lm.experiment.configs import base_config, load_config
from lm.experiment.resuming import with_stored
from lm.experiment.run import read_data, resolve
from lm.experiment.sweeps.directory import TUNING_SEED, Design, Entry, SweepDirectory
from lm.experiment.sweeps.plan import CONFIG, Settings, Sweep, Variant, describe
from lm.problem.protocol import VALID_LOSS, Setup, Splits
from lm.saved.directory import RunDirectory
from lm.saved.loading import open_stored


class Target(Protocol):
    """The devices that runs will train on, if they are not this process's."""

    def check(self, config: ConfigDict) -> None:
        """Refuses a config that does not fit them."""


class Recipe(NamedTuple):
    """What all runs share. A variant's own settings take precedence."""

    config: str
    overrides: Settings
    trust_code: bool
    earlier: Sequence[Entry] = ()  # Those of a sweep that has begun, whose settings are kept.

    def load(self, settings: Settings) -> ConfigDict:
        name, keys = self._split(settings)
        return self._as_begun(load_config(name, keys, trust_code=self.trust_code), settings)

    def flags(self, settings: Settings, seed: int, workdir: str) -> list[str]:
        """Those with which `lm train` makes the same run."""
        name, keys = self._split(settings | {"seed": str(seed)})
        if self.earlier:
            now, kept = (
                flatten(self._replace(earlier=()).load(settings)),
                flatten(self.load(settings)),
            )
            # A flag is trusted, so none may name code. Text in place of None would.
            settable = [key for key in kept if now.get(key) is not None and kept[key] != now[key]]
            keys = {k: str(kept[k]) for k in settable if not isinstance(kept[k], StoredName)} | keys
        flags = [f"--config={name}", f"--workdir={workdir}", *["--trust_code"] * self.trust_code]
        return flags + [f"--config.{key}={value}" for key, value in keys.items()]

    def _as_begun(self, config: ConfigDict, settings: Settings) -> ConfigDict:
        """A new variant, too, must have the defaults that its rivals had."""
        given = settings.items()
        rivals = (e for e in self.earlier if e.variant.settings.get(CONFIG) == settings.get(CONFIG))
        for entry in sorted(rivals, key=lambda e: -len(e.variant.settings.items() & given))[:1]:
            varied = {key for choice in entry.variant.choices for key in choice}
            return with_stored(config, entry.config, None, varied)
        return config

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
            with _naming_variant(settings):
                settled, data = read_data(config)
                if target:
                    target.check(settled)
                metrics.append(
                    dict(build(config.problem).sweep_metrics(data) if plan.trains else {})
                )
                require(
                    not config.data.folds or (metrics[-1] and metrics[-1] != VALID_LOSS),
                    "Only its own training can measure this kind of model. Leave out --folds.",
                )
                require(
                    not plan.halving or (Setup.of(config).is_neural and not variant.candidates),
                    "--halving stops networks early. Leave it out for a model that is counted or "
                    "fitted in one go, and give it values by --vary, not --tune.",
                )
                entry = Entry(variant, config.seed, _fixed(config, variant), _digests(data))
                _require_rivals(entries[0] if entries else entry, entry, metrics[0], metrics[-1])
        entries.append(entry)
    better = metrics[0] | dict(plan.better)
    metric = plan.metric or next(iter(better))
    require_choice("--metric", metric, better)
    return Design(metric, better, plan.seeds, plan.valid_bytes, entries, halving=plan.halving)


def on_fold(data: Splits[Any]) -> Splits[Any]:
    """With the fold that was held out, if one was, in place of the validation data."""
    return data if data.fold is None else dataclasses.replace(data, valid=data.fold)


def prepare(
    config: ConfigDict, directory: SweepDirectory, launched: bool, workdir: str = ""
) -> Any:
    """The plan of a run, which finds any bad value. It writes nothing."""
    config, data = read_data(config)
    run = RunDirectory(workdir or directory.path / "runs" / "unwritten")
    return resolve(with_mesh_here(config) if launched else config, data, run).plan


def draw_checker(
    recipe: Recipe, plan: Sweep, directory: SweepDirectory, launched: bool, passed: list[Settings]
) -> Callable[[Variant], None]:
    """For `list_variants`. It adds what it has checked to `passed`."""
    known = [entry.variant.settings for entry in recipe.earlier]

    def check(variant: Variant) -> None:
        if variant.settings not in known and variant.choices[0] not in passed:
            config = _loaded(recipe, plan, variant)[0]
            with _naming_variant(variant.choices[0]), _unless_flags_are_at_fault():
                prepare(config, directory, launched) if plan.trains else None
            passed.append(variant.choices[0])

    return check


def require_same_sources(
    recipe: Recipe, design: Design, directory: SweepDirectory, settings: Settings
) -> None:
    """The runs of one row must share the user's code, and any model that they start from."""
    first = next(entry.seed for entry in design.entries if settings in entry.variant.choices)
    for seed in (first + TUNING_SEED, *range(first, first + design.runs)):
        run = RunDirectory(directory.outcome(settings, seed).workdir)
        if run.has_weights:
            run.require_same_sources(recipe.load(settings), is_in_sweep=True)
            break


def check_runs(
    recipe: Recipe,
    design: Design,
    directory: SweepDirectory,
    launched: bool,
    passed: list[Settings],
) -> None:
    """Prepares one run of each setting that has none yet, which finds any other bad value."""
    for entry in design.entries:
        seed = entry.seed + (TUNING_SEED if entry.variant.candidates else 0)
        for settings in entry.variant.choices:
            first = directory.outcome(settings, seed)
            if first.status != "waiting" or first.job:
                require_same_sources(recipe, design, directory, settings)
            elif settings not in passed:
                with _unless_flags_are_at_fault(), _naming_variant(settings):
                    config = recipe.load(settings | {"seed": str(seed)})
                    prepare(config, directory, launched, first.workdir)


@contextlib.contextmanager
def _unless_flags_are_at_fault() -> Iterator[None]:
    """Lets any other error pass. The run will meet it again, and be listed as failed."""
    try:
        yield
    except UserError:
        raise
    except Exception:
        return


def _digests(data: Splits[Any]) -> dict[str, str]:
    fold = {} if data.fold is None else {"fold": on_fold(data).digests["valid"]}
    return data.digests | fold


def with_mesh_here(config: ConfigDict) -> ConfigDict:
    """The run's own mesh is for its launcher's devices. Any will do for tracing the model."""
    rows = config.train.batch_size // max(config.train.microbatches, 1)
    mesh = {"mesh.data": math.gcd(rows, jax.device_count()), "mesh.fsdp": 1, "mesh.tensor": -1}
    return with_settings(config, mesh | {"mesh.expert": 1})


def _loaded(recipe: Recipe, plan: Sweep, variant: Variant) -> list[ConfigDict]:
    configs = []
    for settings in variant.choices:
        with _naming_variant(settings):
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
        all(entry.data.get(part) == baseline.data.get(part) for part in ("valid", "fold")),
        f"Its validation data is not that of {baseline.variant.name}, so their figures could not "
        "be compared. Give all variants one --config.data.valid=FILE, read in one way.",
    )


@contextlib.contextmanager
def _naming_variant(settings: Settings) -> Iterator[None]:
    """Says which variant an error is from, and hides the log of work that the run will repeat."""
    try:
        with logging_from(logging.WARNING):
            yield
    except UserError as error:
        variant = f"With {describe(settings)}: " if settings else ""
        raise UserError(f"{variant}{error}") from error
