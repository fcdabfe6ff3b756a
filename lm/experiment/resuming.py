"""A run goes on with the settings that it stored, so that a built-in default is free to improve."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from lm.config.sections import builtin_of, given_keys
from lm.config.specs import CALL, called, completed, flatten, from_plain, plain
from lm.data.formats.files import encoded_as
from lm.errors import UserError, logging_from, require_choice
from lm.experiment.configs import base_config
from lm.problem import Problem, Setup, Splits
from lm.saved.directory import DATA_PATHS, RunDirectory

# What a run reads, and how this machine carries it out. Each command says these anew.
_NOT_INHERITED = (
    *DATA_PATHS,
    *("init", "vectors", "distil.teacher", "tokenizer.source", "if_pretrained", "benchmarks"),
    *("task.reward", "task.trust_code"),
    *("mesh", "recovery", "wandb", "model.remat", "model.mixer.kernel", "train.deterministic"),
    "train.stop_at",
)
# A config leaves these open, and its run settles them.
_SETTLED = (
    *("train.steps", "train.epochs"),
    *("data.split", "data.markers", "data.text_field", "data.label_field"),
    *("data.encoding", "data.former_reading", "data.hub_tokens"),
)
# Release 0.1 took a file that is not UTF-8 for one of these, and did not record which.
_FORMER_ENCODINGS = (
    *("cp1252", "cp1250", "iso8859-2", "cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256"),
    *("cp874", "cp932", "euc-jp", "cp949", "gb18030", "big5"),
    *("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
)
_FORMER_READINGS = ("", "header", "no_header")

_log = logging.getLogger(__name__)


def resumed(config: ConfigDict, directory: RunDirectory) -> ConfigDict:
    """A copy of `config`, for the run in `directory` if one has begun there."""
    if not directory.is_run:
        return copy.deepcopy(config)
    merged = with_stored(config, directory.read()["config"], directory.builtin())
    old, new = flatten(config), flatten(merged)
    if kept := [key for key in new if new[key] != old.get(key) and key not in _SETTLED]:
        _log.info("The run keeps its own %s.", ", ".join(f"{key}={new[key]}" for key in kept))
    return merged


def read_as_begun(
    problem: Problem, setup: Setup, digests: Mapping[str, str]
) -> tuple[Splits[Any], dict[str, str]]:
    """The problem's data, and the settings that record how its files were read.

    A run of release 0.1 has only the `digests` of its data to tell that by.
    """
    encoding, former, guessed = setup.data.encoding, setup.data.former_reading, set[str]()
    require_choice("data.former_reading", former, [*_FORMER_READINGS, "unknown"])

    def read(encoding: str, former: str) -> tuple[Splits[Any], dict[str, str], bool]:
        with encoded_as(encoding, former) as reading:
            try:
                data = problem.read(setup)
                found = data.digests  # This reads a corpus.
            finally:
                guessed.update(reading.guessed)
        used = reading.encoding or ",".join(sorted(reading.guessed - {""}))
        is_same = all(digests.get(part, digest) == digest for part, digest in found.items())
        return data, {"data.encoding": used, "data.former_reading": former}, is_same

    def trials() -> Iterator[tuple[str, str]]:
        yield encoding, ""
        others = [*_FORMER_ENCODINGS, ",".join(_FORMER_ENCODINGS)] if guessed else []
        yield from list(itertools.product([encoding, *others], _FORMER_READINGS))[1:]

    if former != "unknown":
        return read(encoding, former)[:2]
    with logging_from(logging.ERROR):  # What a wrong trial has to say would mislead.
        for trial in trials():
            with contextlib.suppress(UserError):
                data, settings, is_same = read(*trial)
                if is_same:
                    return data, settings
    return read(encoding, "")[:2]  # The data has changed, which the run will say.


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
            is_same = _is_same_part(part[name], value)
            if key in given and not (is_same and key in but):  # That key names only the class.
                continue
            if is_same:
                inherit(part[name], value, f"{key}.")
            elif not any(k.startswith(f"{key}.") for k in given.difference(_NOT_INHERITED)):
                part[name] = value

    inherit(config, from_plain(completed(stored, plain(base_config()))), "")
    return config


def _is_same_part(ours: Any, theirs: Any) -> bool:
    both = isinstance(ours, ConfigDict) and isinstance(theirs, ConfigDict)
    return both and ours.get(CALL) == theirs.get(CALL)
