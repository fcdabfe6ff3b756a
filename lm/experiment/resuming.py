"""A run goes on with the settings that it stored, so that a built-in default is free to improve."""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from lm.config.sections import builtin_of, given_keys
from lm.config.specs import CALL, called, completed, flatten, from_plain, plain
from lm.experiment.configs import base_config
from lm.saved.directory import DATA_PATHS, RunDirectory

# What a run reads, and how this machine carries it out. Each command says these anew.
_NOT_INHERITED = (
    *DATA_PATHS,
    *("init", "vectors", "distil.teacher", "distil.trust_code", "if_pretrained"),
    *("mesh", "recovery", "model.remat", "model.mixer.kernel", "train.deterministic"),
)
# A config leaves these open, and its run settles them.
_SETTLED = (
    *("train.steps", "train.epochs"),
    *("data.split", "data.markers", "data.text_field", "data.label_field"),
)

_log = logging.getLogger(__name__)


def resumed(config: ConfigDict, directory: RunDirectory) -> ConfigDict:
    """A copy of `config`, for the run in `directory` if one has begun there."""
    if not directory.has_begun or directory.is_foreign:
        return copy.deepcopy(config)
    merged = with_stored(config, directory.read()["config"], directory.builtin())
    old, new = flatten(config), flatten(merged)
    if kept := [key for key in new if new[key] != old.get(key) and key not in _SETTLED]:
        _log.info("The run keeps its own %s.", ", ".join(f"{key}={new[key]}" for key in kept))
    return merged


def with_stored(
    config: ConfigDict, stored: Mapping[str, Any], builtin: str | None, but: Collection[str] = ()
) -> ConfigDict:
    """A copy of `config` with the `stored` values wherever the user has given none, `but` these.

    Another built-in config than the stored one, `builtin`, counts as given throughout. If that is
    not known, a config with other parts is taken for another.
    """
    config, given = copy.deepcopy(config), {*given_keys(config), *but}
    same_parts = sorted(called(stored)) == sorted(called(config))
    if not (same_parts if builtin is None else builtin == builtin_of(config)):
        return config
    if given & {"train.epochs", "train.max_flops"}:  # The length follows from these.
        given.add("train.steps")
    given.update(_NOT_INHERITED)

    def inherit(part: ConfigDict, theirs: ConfigDict, prefix: str) -> None:
        for name in set(part) & set(theirs):
            key, value = prefix + name, theirs[name]
            if key in given:
                continue
            if _is_same_part(part[name], value):
                inherit(part[name], value, f"{key}.")
            elif not any(k.startswith(f"{key}.") for k in given.difference(_NOT_INHERITED)):
                part[name] = value

    inherit(config, from_plain(completed(stored, plain(base_config()))), "")
    return config


def _is_same_part(ours: Any, theirs: Any) -> bool:
    both = isinstance(ours, ConfigDict) and isinstance(theirs, ConfigDict)
    return both and ours.get(CALL) == theirs.get(CALL)
