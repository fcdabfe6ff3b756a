"""A run's schedule when it is lengthened, and a new run that cools down from its checkpoint."""

import contextlib
import logging
import math
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import optax
from etils import epath
from ml_collections import ConfigDict

from lm import storage
from lm.config.overrides import with_settings
from lm.config.sections import given_keys
from lm.errors import UserError, require
from lm.experiment.again import original_of
from lm.experiment.assembly import optimizer_for
from lm.saved.directory import RunDirectory
from lm.training import Optimizer, manifest, processes
from lm.training.logs import RunLog
from lm.training.manifest import CheckpointFiles, Damaged
from lm.training.optimizers import Cooling

COOLDOWN = 0.2  # For an optimizer of the user's own, which has no such setting.

_log = logging.getLogger(__name__)


def scheduled(config: ConfigDict, steps: int, record: Mapping[str, Any]) -> Optimizer:
    """The optimizer of a run of `steps`, whose `record` has its `first_steps` and any `branch`."""
    settings = config.optimizer
    if fork := record.get("branch"):
        rule, before = scheduled(config, fork["steps"], fork)
        start, rate = fork["step"], float(before(fork["step"]))
        falling = optax.linear_schedule(rate, rate * settings.get("final", 0), steps - start, start)
        return Optimizer(rule, Cooling(falling, start))
    if settings.get("decay") == "wsd" and "warmup" in settings:
        # A warm-up that grew with the run could reach past its checkpoints.
        rising = round(settings.warmup * record["first_steps"])
        config = with_settings(config, {"optimizer.warmup": rising / steps})
    return optimizer_for(config, steps)


def branch_off(config: ConfigDict, directory: RunDirectory) -> list[str]:
    """Fills a new `directory` with the run `config.branch` as it stood at its checkpoint.

    Training then resumes that copy, and so checks the config and the data as any resume does.
    The result is for `undone_if_refused`: the names in the directory, if it has been filled.
    """
    if not config.branch or directory.has_begun:
        return []
    parent = RunDirectory.of_model(config.branch)
    record, files = parent.read_plain(), CheckpointFiles(parent.path)
    require(
        parent.checkpoint,
        f"branch needs a step, as in {config.branch}@STEP. {files.listing()}",
    )
    name = files.find(parent.checkpoint)
    try:
        saved = files.manifest(name)
        progress, optimizer = saved["progress"], record["config"]["optimizer"]
        step = progress["step"]
        require(
            not manifest.is_end(saved) or optimizer.get("decay") == "constant",
            f"{config.branch} is the end of its schedule, and has no rate left to cool down from. "
            f"Give an earlier step, or give this one as init. {files.listing()}",
        )
        steps = _length(config, step, optimizer.get("cooldown", COOLDOWN))
        fork = {key: record[key] for key in ("first_steps", "branch") if key in record}
        record |= {
            "branch": fork | {"step": step, "steps": progress["steps"]},
            "first_steps": step + 1,
            "builtin": "" if original_of(config) else parent.builtin() or "",
        }
        record["config"]["branch"], record["config"]["train"]["steps"] = config.branch, steps
        record.get("settled", {}).pop("train.steps", None)  # Its length is its own.
        # It watches for spikes anew, as it cannot roll back past its first checkpoint.
        saved["progress"] |= {"steps": steps, "cools_from": step, "ends": [], "watch": {}}
        with storage.output_folder(directory.path, "config.json", "--workdir") as staged:
            storage.keep_private(directory.path, [parent.path])
            copy = CheckpointFiles(staged)
            folders = {parent.path / part: staged / part for part in ("tokenizer", "code")}
            folders[files.directory / name] = copy.directory / str(step)
            if frozen := saved.get("frozen", {}).get("folder"):
                folders[files.directory / frozen] = copy.directory / frozen
            for source, target in folders.items():
                _copy(source, target)
            copy.verify_files(step, saved)  # A run that is going may have pruned it meanwhile.
            manifest.amend(copy.directory / str(step), saved)
            RunLog(parent.path).copy_metrics(staged / "metrics.jsonl", step)
            storage.write_json(staged / "config.json", record)
    except (Damaged, FileNotFoundError) as error:
        raise UserError(f"{config.branch} is damaged or gone: {error}. Give another.") from error
    _log.info("The run branches off %s, and cools down from there.", config.branch)
    return _names_in(directory)


@contextlib.contextmanager
def undone_if_refused(directory: RunDirectory, copied: list[str]) -> Iterator[None]:
    """Takes back what `branch_off` has just `copied`, unless a run has added to it."""
    try:
        yield
    except UserError:
        if copied and processes.is_leader() and _names_in(directory) == copied:
            for name in sorted(copied, key=lambda name: name != "config.json"):  # It goes first.
                place = directory.path / name
                place.rmtree() if place.is_dir() else place.unlink()
        raise


def _names_in(directory: RunDirectory) -> list[str]:
    return sorted(child.name for child in storage.children(directory.path))


def _length(config: ConfigDict, step: int, cooldown: float) -> int:
    """`train.steps` if it is given, or else so many that the share `cooldown` is still to come."""
    if config.train.steps and "train.steps" in given_keys(config):
        steps = int(config.train.steps)
    else:
        steps = max(math.floor(step / (1 - cooldown) + 0.5), step + 1) if cooldown < 1 else 0
    require(steps > step, f"A branch from step {step} must end later. Raise train.steps.")
    return steps


def _copy(source: epath.Path, target: epath.Path) -> None:
    for file in storage.files_under(source) if source.exists() else ():
        place = target / str(file).removeprefix(f"{source}/")
        with file.open("rb") as reader, storage.atomic_writer(place) as writer:
            shutil.copyfileobj(reader, writer)
