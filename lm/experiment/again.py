"""A stored run as a config: `lm train --config=RUN`."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

import lm
from lm import storage
from lm.config.overrides import with_settings
from lm.config.rewards import REWARD, Term, terms_in
from lm.config.sections import given_keys, mark_defaults
from lm.config.specs import called, completed, flatten, from_plain, plain
from lm.config.trust import TRUST
from lm.data.formats.files import find_files
from lm.data.formats.hub import is_on_hub
from lm.data.mix import with_sources
from lm.errors import UserError, require
from lm.experiment.benchmarks import files_in
from lm.problem.corpora import NAMED
from lm.saved import provenance
from lm.saved.directory import DATA_PATHS, ORIGINS, RunDirectory, origin_hashes

_log = logging.getLogger(__name__)


class Original(NamedTuple):
    """The run that a config was read from. The new one must read what it read."""

    name: str
    record: Mapping[str, Any]
    settings: Mapping[str, Any]  # As they were loaded, less those that a flag has named.

    @property
    def commits(self) -> dict[str, str]:
        return dict(self.record.get("commits", {}))

    def digests(self, config: ConfigDict) -> dict[str, str]:
        """Those of its data, unless `config` asks for other data or reads it in another way."""
        reading = re.compile(r"(data|problem)\..*|seed|init|distil\.teacher|train\.batch_size")
        asks_anew = any(map(reading.fullmatch, self._changed(config)))
        return {} if asks_anew else dict(self.record["data"])

    def require_same_inputs(self, config: ConfigDict, digests: Mapping[str, str]) -> None:
        for part, digest in self.digests(config).items():
            require(
                digests.get(part) == digest,
                f"The {part} data is not what {self.name} read. Restore it. To train on it as it "
                "is now, name it with a flag, as in --config.data.train=FILE.",
            )
        then, changed = self.record.get("origins") or {}, self._changed(config)
        for key, digest in (origin_hashes(config) if then else {}).items():
            flag = key.rpartition(" ")[2]
            require(
                then.get(key, digest) == digest or flag in changed,
                f"The {key} is not the model that {self.name} began with. Restore it. To use it "
                f"as it is now, name it with --config.{flag}.",
            )

    def _changed(self, config: ConfigDict) -> set[str]:
        now = flatten(config)
        return {key for key in now if key not in self.settings or self.settings[key] != now[key]}


def original_of(config: ConfigDict) -> Original | None:
    original: Original | None = vars(config).get("_original")
    return original


def mark_original(config: ConfigDict, name: str, flags: Collection[str]) -> None:
    settings = {key: value for key, value in flatten(config).items() if key not in flags}
    vars(config)["_original"] = Original(name, RunDirectory(name).read_plain(), settings)


def config_of_run(
    name: str, base: ConfigDict, flags: Collection[str], trust_code: bool
) -> ConfigDict:
    """Its stored settings, which name its copies of the user's code. `flags` are to be set next."""
    run = RunDirectory(name)
    require(
        run.is_run,
        f"{name} is not a run. Give --config a built-in name, a .py file, or the --workdir of an "
        "earlier lm train.",
    )
    record = run.read(trust_code)
    require(
        record["data"],
        f"{name} is a saved model, and was not trained there. To go on from it, give it as "
        "--config.init.",
    )
    stored, terms = record["config"], terms_in(record["config"].get("task"))
    names: list[Any] = called(stored)
    names += [stored["task"][REWARD]] if any(term.is_function for term in terms) else []
    for code in names:  # Before anything can run one.
        code.require_allowed()
    # A task leaves out the arguments that its problem gives it.
    whole = completed(stored, plain(base)) | {"task": stored["task"]}
    config = with_paths_found(from_plain(whole), run)
    config.wandb = base.wandb  # It may be another's project, and has that run's name.
    if terms:
        config.task[REWARD] = ",".join(_term_here(term, run) for term in terms)
    if config.task and TRUST in config.task:
        config.task[TRUST] = trust_code
    _warn_of_other_bits(run, record)
    reopened = _reopened(flatten(config), record.get("settled", {}), flags)
    config = with_settings(config, reopened)
    lengths = ("train.steps", "train.epochs", "train.max_flops") if "branch" in flags else ()
    return mark_defaults(config, set(given_keys(config)).difference(reopened, lengths))


def with_paths_found(config: ConfigDict, run: RunDirectory) -> ConfigDict:
    """A copy of the run's `config`, whose relative paths hold in this working directory."""

    def data(name: str) -> str:
        return _found(run, name, _is_data)

    now = flatten(config)
    found = {key: data(now[key]) for key in DATA_PATHS if key != "data.mix"}
    found["data.mix"] = with_sources(config.data.mix, data)
    found |= {key: _found(run, now[key], _is_model) for key in (*ORIGINS, "branch") if key in now}
    files = files_in(config.get("benchmarks", ""))
    if any(data(file) != file for file in files.values()):
        found["benchmarks"] = ",".join(f"{name}={data(file)}" for name, file in files.items())
    return with_settings(config, found)


def settled(asked: ConfigDict, final: ConfigDict) -> dict[str, list[Any]]:
    """By key, what a config left open and what its run made of that."""
    before, after = flatten(plain(asked)), flatten(plain(final))
    return {key: [x, after[key]] for key, x in before.items() if after.get(key, x) != x}


def _reopened(
    now: Mapping[str, Any], settled: Mapping[str, list[Any]], flags: Collection[str]
) -> dict[str, Any]:
    """So that `flags` do what they would have done in the first command."""
    if not flags:
        return {}
    keys = {key: first for key, (first, last) in settled.items() if now.get(key) == last}
    if {"train.epochs", "train.max_flops"} & set(flags):
        keys["train.steps"] = 0
    if "data.mix" in flags:
        keys |= {"data.train": "", "data.weights": ""}
    elif "data.train" in flags:
        keys |= {"data.mix": "", "data.weights": ""}
    return keys


def _found(run: RunDirectory, name: str, exists: Callable[[str], bool]) -> str:
    is_path = not (storage.is_remote(name) or is_on_hub(name) or name.startswith(NAMED))
    return provenance.found_from(run.path, name, exists) if is_path else name


def _is_data(name: str) -> bool:
    try:
        return bool(find_files(name))
    except (UserError, OSError):
        return False


def _is_model(name: str) -> bool:
    return RunDirectory.of_model(name).path.exists()


def _term_here(term: Term, run: RunDirectory) -> str:
    name = term.name
    if term.is_function:
        file = name.rpartition("/")[2]
        name = f"{run.code}/{re.sub(r'^__main__[.](?!py:)', '__main__.py:', file)}"
    elif term.model:
        name = _found(run, term.model, _is_model) + name.removeprefix(term.model)
    return name if term.weight == 1 else f"{name}={term.weight}"


def _warn_of_other_bits(run: RunDirectory, record: Mapping[str, Any]) -> None:
    now = provenance.release({"versions": {"lm": lm.__version__}, "commit": provenance.commit()})
    if others := sorted(set(map(provenance.release, provenance.starts(run.path))) - {now}):
        _log.warning(
            "%s was trained by lm %s, and this is %s. The weights may differ.",
            *(run.name, " and ".join(others), now),
        )
    if "branch" not in record and record["first_steps"] != record["config"]["train"]["steps"]:
        _log.warning(
            "%s was lengthened from %s steps. One schedule for them all may give other weights.",
            *(run.name, f"{record['first_steps']:,}"),
        )
