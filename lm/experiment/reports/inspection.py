"""A closer look at one run's model. Whatever cannot be shown becomes a note that says why."""

import dataclasses
import logging
import os
from collections.abc import Iterator

from lm import storage
from lm.config.overrides import with_settings
from lm.config.specs import completed, from_plain, plain
from lm.data.formats.hub import is_on_hub
from lm.errors import UserError, require
from lm.experiment.again import with_paths_found
from lm.experiment.configs import base_config
from lm.experiment.reports.studies import Run
from lm.experiment.resuming import read_as_begun
from lm.hub import pinned
from lm.kinds import show_for
from lm.problem import Setup
from lm.problem.corpora import data_files, data_names
from lm.problem.panels import Inspected
from lm.readable import harmless
from lm.saved.directory import RunDirectory
from lm.saved.loading import open_stored
from lm.saved.placement import as_trained
from lm.saved.stored import DATA_DEFAULTS, Stored
from lm.ui.panels import Figures, Note, Panel, number

_log = logging.getLogger(__name__)


def inspect_run(listed: Run, trust_code: bool) -> list[Panel]:
    """Panels for the best checkpoint so far, on the run's own validation data.

    Any exception becomes a note: the user's code may raise anything, and the rest is still of use.
    """
    _log.info("Looking at the model of %r.", listed.name)
    directory, panels = RunDirectory(listed.path), list[Panel]()
    try:
        run = open_inspected(directory, trust_code)
    except Exception as error:
        return [_note("The model is not shown", error)]
    try:
        run = with_data(run, directory) if listed.record.data else run
    except Exception as error:
        panels.append(_note("What needs the validation data is not shown", error))
    for look in [closing_figures, *show_for(run.model.kind).PANELS]:
        what = look.__name__.replace("_", " ")
        if not run.stored.fitted:  # A network takes a while over each.
            _log.info("  %s", what)
        try:
            panels += look(run)
        except Exception as error:
            panels.append(_note(f"Not shown: {what}", error))
    return panels


def quoted_files(listed: Run) -> list[storage.PathLike]:
    """Those whose text `inspect_run` may show."""
    data = from_plain({"data": DATA_DEFAULTS | listed.record.config.get("data", {})})
    return list(data_files(with_paths_found(data, RunDirectory(listed.path)).data))


def closing_figures(run: Inspected) -> Iterator[Panel]:
    """Those that `lm train` ends with."""
    if run.data is not None:
        summary = run.problem.summary(run.model, run.data)
        values = {name.replace("_", " "): number(x) for name, x in summary.figures.items()}
        which = "The model" if run.stored.fitted else "The best checkpoint"
        yield Figures(f"{which}, {summary.caption}.", values)


def _note(what: str, error: Exception) -> Note:
    why = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    _log.warning("%s. %s", what, harmless(why))
    return Note(f"{what}. {why}")


def open_inspected(directory: RunDirectory, trust_code: bool) -> Inspected:
    stored = open_stored(directory.path, trust_code)
    config = from_plain(completed(stored.config, plain(base_config())))
    config = with_paths_found(config, directory)
    stored = dataclasses.replace(stored, placement=as_trained(stored.config))
    # A teacher may be far away, or hold code.
    unused = {"train.microbatches": 1, "distil.teacher": "", "data.unlabelled": ""}
    setup = Setup.of(with_settings(config, unused))
    stored, problem = _with_weights(stored, directory), stored.problem()
    return Inspected(stored, problem.load(stored), problem, setup)


def with_data(run: Inspected, directory: RunDirectory) -> Inspected:
    """Only what the run was validated on, so that no other file's text can get into a page."""
    require(
        storage.is_remote(directory.path)
        or not any(storage.is_remote(n) or is_on_hub(n) for n in data_names(run.setup.data)),
        "It is in a bucket or on the Hub, and the report of a local run does not use the network.",
    )
    try:
        with pinned(directory.commits()):
            data, _ = read_as_begun(run.problem, run.setup, directory.read()["data"])
        digest = data.digests.get("valid")
    except UserError as error:
        raise UserError(f"The data cannot be read from here: {error}") from error
    require(digest == directory.read()["data"].get("valid"), "It has changed since the run began.")
    return run._replace(data=data)


def _with_weights(stored: Stored, directory: RunDirectory) -> Stored:
    """A run that is going may delete a checkpoint while it is read. There is then a newer one."""
    if stored.fitted or directory.weights.exists():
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
    copies = mesh.sizes(jax.device_count(), jax.device_count())[0]
    size, room = 4 * stored.parameters, _device_bytes() * jax.device_count() // copies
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
