"""Checkpoints that are verified when they load. The only module that knows orbax.

`STEP/arrays` is orbax's, and `STEP/manifest.json` vouches for it. While a file `STEP.pending`
exists, `STEP` is being written or deleted and is no checkpoint. So nothing depends on an atomic
rename, which buckets lack.
"""

import contextlib
import errno
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from lm import storage
from lm.errors import UserError, require
from lm.training import manifest, processes
from lm.training.lock import confirm_lock
from lm.training.manifest import Damaged, Manifest
from lm.training.protocols import Tree
from lm.training.trees import name_of, named

_ARRAYS, _PENDING = "arrays", ".pending"
_HOST_GROUP_BYTES = 1 << 28
_NEEDS_A_PERSON = [os.strerror(code) for code in (*storage.NO_ROOM, errno.EROFS, errno.EACCES)]

_log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints of one run. All processes call `save`, `wait` and `restore` together."""

    def __init__(self, workdir: storage.PathLike):
        self.directory = storage.as_path(workdir) / "checkpoints"
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        names = self._names()
        return sorted(int(n) for n in names if n.isdecimal() and n + _PENDING not in names)

    def manifest(self, step: int) -> Manifest:
        return manifest.read(self.directory / str(step))

    def manifests(self) -> dict[int, Manifest]:
        """Those that can be read, by step."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                found[step] = self.manifest(step)
        return found

    def save(self, step: int, state: Tree, then: Callable[[], None], **record: Any) -> None:
        """Writes a copy of `state` in the background. Process 0 runs `then` once it is whole."""
        self.wait()
        arrays = _arrays(state)
        record = {"step": step, **record, "arrays": manifest.describe(arrays)}
        # Weights hardly compress.
        writer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_compression=False),
            async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        )

        def finish() -> None:
            with self._explained(step):
                writer.close()
                if processes.is_leader():
                    confirm_lock(self.directory.parent)  # A new owner clears what is pending.
                    manifest.write(self.directory / str(step), record)
                    (self.directory / f"{step}{_PENDING}").unlink()
            if processes.is_leader():
                then()

        with self._explained(step):
            if processes.is_leader():
                self._mark_pending(step)
            writer.save(self.directory / str(step) / _ARRAYS, ocp.args.PyTreeSave(_nest(arrays)))
        background = ThreadPoolExecutor(1)
        self._saving = background.submit(finish)
        background.shutdown(wait=False)

    def wait(self, block: bool = True) -> None:
        """Raises the error of a background save that failed."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def restore(self, step: int, target: Tree) -> Tree:
        """A state with the shardings of `target`, whatever mesh saved it."""
        wanted, arrays, trouble = _arrays(target), {}, None
        try:
            saved = self.manifest(step)
            manifest.require_same_layout(saved["arrays"], wanted, f"The checkpoint of step {step}")
            if processes.is_leader():
                manifest.verify_files(self.directory / str(step), saved)
            arrays = self._read(step, wanted)
        except Damaged as error:
            trouble = str(error)
        if trouble := next(filter(None, processes.exchange(trouble)), None):
            raise Damaged(trouble)
        manifest.verify_arrays(arrays, saved)

        def pick(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.Array:
            if x.size:
                return arrays[name_of(path)]
            empty = np.zeros(x.shape, x.dtype)
            return jax.make_array_from_callback(x.shape, x.sharding, empty.__getitem__)

        return jax.tree.map_with_path(pick, target)

    def ranked(self) -> list[int]:
        """The steps, from the best in validation to the worst. Among equals the later is better."""
        losses = {step: saved["valid_loss"] for step, saved in self.manifests().items()}

        def rank(step: int) -> tuple[float, int]:
            loss = losses.get(step, -math.inf)  # Unreadable ones first, to warn of them.
            return math.inf if loss is None else loss, -step

        return sorted(self.steps(), key=rank)

    def best_params(self) -> tuple[int, Tree]:
        """The step and host parameters of the best intact checkpoint."""
        steps = self.ranked()
        require(steps, f"{self.directory} holds no checkpoint yet. Train the run first.")
        for step in steps:
            try:
                return step, self.params(step)
            except Damaged as error:
                self.warn(step, error)
        raise UserError(self.none_left())

    def mean_params(self, count: int) -> Tree:
        """The mean of the newest `count` intact checkpoints, or of as many as there are."""
        total, used = None, 0
        for step in reversed(self.steps()):
            try:
                params = self.params(step)
            except Damaged as error:
                self.warn(step, error)
                continue
            total, used = jax.tree.map(np.add, total, params) if used else params, used + 1
            if used == count:
                break
        if used < count:
            _log.warning("%s has %d of the %d checkpoints to average.", self.directory, used, count)
        return jax.tree.map(lambda x: x / used, total) if used > 1 else self.best_params()[1]

    def warn(self, step: int, error: Damaged) -> None:
        if step in self.steps():  # Otherwise its run has pruned it while it was read.
            _log.warning("The checkpoint %s is damaged: %s.", self.directory / str(step), error)

    def none_left(self) -> str:
        return (
            f"Every checkpoint in {self.directory} is damaged. Restore one from a copy, or train "
            "again in another directory."
        )

    def set_aside(self, step: int, reason: str) -> None:
        names = (f"{step}.{reason}{f'.{n}' if n else ''}" for n in itertools.count())
        target = self.directory / next(name for name in names if name not in self._names())
        (self.directory / str(step)).rename(target)
        _log.warning("The %s checkpoint is kept as %s.", reason, target)

    def delete(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._mark_pending(step)
            self._remove(str(step))

    def clear_unfinished(self) -> None:
        for name in self._names():
            if name.endswith(_PENDING):
                self._remove(name.removesuffix(_PENDING))

    def params(self, step: int) -> Tree:
        """Checks all the arrays, a few at a time, and keeps the parameters."""
        saved, params = self.manifest(step), dict[str, np.ndarray]()
        manifest.verify_files(self.directory / str(step), saved)
        shapes = {name: jax.ShapeDtypeStruct(*row[:2]) for name, row in saved["arrays"].items()}
        groups = np.cumsum([4 * x.size for x in shapes.values()]) // _HOST_GROUP_BYTES
        for group in np.unique(groups):
            arrays = self._read(step, dict(itertools.compress(shapes.items(), groups == group)))
            manifest.verify_arrays(arrays, saved)
            params |= {name: x for name, x in arrays.items() if name.startswith("params/")}
        return _nest(params)["params"]

    def _read(self, step: int, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        def how(x: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
            if x.sharding is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape)

        item = _nest(wanted)
        arguments = ocp.args.PyTreeRestore(item, jax.tree.map(how, item), partial_restore=True)
        try:
            # The handler alone has no barrier, at which the others would wait for one that failed.
            tree = ocp.PyTreeCheckpointHandler().restore(
                self.directory / str(step) / _ARRAYS, args=arguments
            )
            arrays = named(tree)
            for name, x in wanted.items():
                got = arrays.get(name)
                if not isinstance(got, jax.Array | np.ndarray | np.generic) or got.shape != x.shape:
                    raise RuntimeError(f"orbax did not restore {name} with the shape {x.shape}.")
        except Exception as error:
            # orbax raises anything at all, for a cut file as for a lack of memory or an outage.
            # So the files decide, and for those too large to hash, tensorstore's own checksums.
            saved = self.manifest(step)
            manifest.verify_files(self.directory / str(step), saved)
            unhashed = any(digest is None for _, digest in saved["files"].values())
            if unhashed and "DATA_LOSS" in f"{error} {error.__cause__}":
                raise Damaged(f"its arrays cannot be read ({str(error)[:200]})") from error
            raise
        return {
            name: x if isinstance(x, jax.Array) else np.asarray(x) for name, x in arrays.items()
        }

    def _names(self) -> set[str]:
        present = storage.children(self.directory) if storage.exists(self.directory) else []
        return {path.name for path in present}

    def _mark_pending(self, step: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / f"{step}{_PENDING}").write_bytes(b"")

    def _remove(self, name: str) -> None:
        (self.directory / name).rmtree(missing_ok=True)
        (self.directory / f"{name}{_PENDING}").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A full disk is a ValueError from orbax.
            cause = next((cause for cause in _NEEDS_A_PERSON if cause in str(error)), None)
            if cause is None:  # It may pass, so a launcher should try again.
                raise
            raise UserError(
                f"Could not save step {step} in {self.directory}: {cause}. The earlier checkpoints "
                "are whole. If the disk is full, free some space and run the same command again."
            ) from error


def _arrays(state: Tree) -> dict[str, Any]:
    return {name: x for name, x in named(state).items() if x.size}  # orbax refuses empty ones.


def _nest(arrays: dict[str, Any]) -> Tree:
    return traverse_util.unflatten_dict(arrays, sep="/")
