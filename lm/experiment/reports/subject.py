"""A run's model and validation data, opened without a lock and without writing to the run."""

import dataclasses
import os
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from lm import storage
from lm.config import build
from lm.config.specs import completed, from_plain, plain
from lm.errors import UserError, require
from lm.experiment.configs import base_config
from lm.experiment.directory import DATA_PATHS, RunDirectory
from lm.experiment.loading import open_stored
from lm.experiment.placement import as_trained
from lm.experiment.stored import Stored


class Subject(NamedTuple):
    stored: Stored
    model: Any  # As `lm.load` gives it.
    problem: Any
    config: ConfigDict
    data: Any = None  # As the problem reads it, or None if it is gone.


def open_subject(directory: RunDirectory, trust_code: bool) -> Subject:
    stored = open_stored(directory.path, trust_code)
    config = from_plain(completed(stored.config, plain(base_config())))
    stored = dataclasses.replace(stored, placement=as_trained(stored.config))
    config.mesh.update(data=-1, fsdp=1, tensor=1)  # This may be another machine.
    config.train.microbatches = 1
    config.distil.teacher = config.data.unlabelled = ""  # A teacher may be far away, or hold code.
    stored, problem = _with_weights(stored, directory), build(config.problem)
    return Subject(stored, problem.restore(stored), problem, config)


def with_data(subject: Subject, directory: RunDirectory) -> Subject:
    """Only what the run was validated on, so that no other file's text can get into a page."""
    names = [subject.config.data.get(key.removeprefix("data."), "") for key in DATA_PATHS]
    require(
        storage.is_remote(directory.path) or not any(storage.is_remote(str(n)) for n in names),
        "It is in a bucket, and the report of a local run does not use the network.",
    )
    try:
        data = subject.problem.open(subject.config)
        digest = data.digests.get("valid")
    except UserError as error:
        raise UserError(f"The data cannot be read from here: {error}") from error
    require(digest == directory.read()["data"].get("valid"), "It has changed since the run began.")
    return subject._replace(data=data)


def _with_weights(stored: Stored, directory: RunDirectory) -> Stored:
    """A run that is going may delete a checkpoint while it is read. There is then a newer one."""
    if stored.fitted:
        return stored
    from lm.training import Checkpoints

    checkpoints = Checkpoints(directory.path)
    steps = checkpoints.steps()
    require(steps, "The run has no checkpoint yet.")
    try:
        _require_room(stored)
        stored.device_params()  # It keeps them.
    except (UserError, OSError):
        if checkpoints.steps() == steps:
            raise
        return _with_weights(dataclasses.replace(stored), directory)
    return stored


def _require_room(stored: Stored) -> None:
    """A run that was split may have had far more devices. Half the memory is left to work in."""
    import jax

    if (mesh := stored.placement.mesh) is None:
        return
    _, fsdp, tensor = mesh.sizes(jax.device_count(), jax.device_count())
    size, room = 4 * stored.parameters, _device_bytes() * fsdp * tensor
    require(
        2 * size <= room,
        f"Its weights take {size / 1e9:.3g} GB, which is over half of the {room / 1e9:.3g} GB that "
        "is here. Make the report on a larger machine.",
    )


def _device_bytes() -> int:
    import jax

    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.device_count()
