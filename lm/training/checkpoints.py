"""Saves arrays, and verifies them when they load. The only module that knows orbax."""

import contextlib
import dataclasses
import errno
import functools
import logging
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from lm import storage
from lm.errors import UserError, require, require_finite
from lm.training import manifest, processes
from lm.training.manifest import CheckpointFiles, Damaged, Manifest
from lm.training.protocols import Tree
from lm.training.trees import name_of, named

HOST_BYTES = 1 << 28  # The most that is read at once, and the most that a lazy reading keeps.
_ARRAYS = "arrays"
_FEW = 1 << 22  # So many numbers are summed on the host sooner than a program is compiled for it.
_NEEDS_A_PERSON = [os.strerror(code) for code in (*storage.NO_ROOM, errno.EROFS, errno.EACCES)]

_log = logging.getLogger(__name__)


class Checkpoints(CheckpointFiles):
    """The checkpoints of one run. All processes call `save`, `wait` and `restore` together.

    If `lazy`, the parameters of a large model come as `LazyArray`s, which stay on disk until used.
    """

    def __init__(self, workdir: storage.PathLike, lazy: bool = False):
        super().__init__(workdir)
        self._lazy = lazy
        self._saving: Future[None] | None = None
        self._sound = ""  # The folder of frozen weights that this object has written or verified.

    def save(
        self,
        step: int,
        state: Tree,
        then: Callable[[], None],
        frozen: Collection[str] = (),
        **record: Any,
    ) -> None:
        """Writes a copy of `state` in the background. Process 0 runs `then` once it is whole.

        The arrays that `frozen` names are written only at the first save, which waits for them.
        """
        self.wait()
        arrays = _arrays(state)
        record = {"step": step, **record, "arrays": _describe(arrays)}
        if shared := {name: arrays.pop(name) for name in sorted(frozen) if name in arrays}:
            folder = self._save_once(shared, {name: record["arrays"][name] for name in shared})
            record["frozen"] = {"folder": folder, "arrays": list(shared)}
        self._write(str(step), f"step {step}", arrays, record, then)

    def wait(self, block: bool = True) -> None:
        """Raises the error of a background save that failed."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def restore(self, step: int, target: Tree) -> Tree:
        """A state with the shardings of `target`, whatever mesh saved it."""
        wanted = _arrays(target)
        with _damage_shared():  # No process reads arrays until the files are known to be whole.
            saved = self.manifest(step)
            manifest.require_same_layout(saved["arrays"], wanted, f"The checkpoint of step {step}")
            if processes.is_leader():
                self.verify_files(step, saved)
        with _damage_shared():
            arrays = self._read(step, saved, wanted)
        _verify(arrays, saved)
        self._sound = saved.get("frozen", {}).get("folder", "")

        def pick(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.Array:
            if x.size:
                return arrays[name_of(path)]
            empty = np.zeros(x.shape, x.dtype)
            return jax.make_array_from_callback(x.shape, x.sharding, empty.__getitem__)

        return jax.tree.map_with_path(pick, target)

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
        total, used, frozen = None, 0, set[str]()

        def if_learned(operation: Callable[..., Any], *trees: Tree) -> Tree:
            """The others are the same in each, and may be the codes of a quantized matrix."""
            return jax.tree.map_with_path(
                lambda path, *x: x[0] if f"params/{name_of(path)}" in frozen else operation(*x),
                *trees,
            )

        for step in self.to_average():
            try:
                params = self.params(step)
            except Damaged as error:
                self.warn(step, error)
                continue
            if not used:
                frozen.update(self.manifest(step).get("frozen", {}).get("arrays", ()))
            total, used = if_learned(np.add, total, params) if used else params, used + 1
            if used == count:
                break
        if used < count:
            _log.warning("%s has %d of the %d checkpoints to average.", self.directory, used, count)
        return if_learned(lambda x: x / used, total) if used > 1 else self.best_params()[1]

    def params(self, step: int | str) -> Tree:
        """Checks every array now, a few at a time, so that a damaged checkpoint is passed over."""
        saved = self.manifest(step)
        self.verify_files(step, saved)
        shapes = {name: jax.ShapeDtypeStruct(*row[:2]) for name, row in saved["arrays"].items()}

        def verified(names: list[str]) -> dict[str, np.ndarray]:
            arrays = self._read(step, saved, {name: shapes[name] for name in names})
            _verify(arrays, saved)
            for name in filter(lambda name: name.startswith("params/"), names):
                require_finite(arrays[name], f"{name} of {self.directory / str(step)}")
            return arrays

        def groups(wanted: Iterable[str]) -> list[list[str]]:
            names = sorted(wanted, key=lambda name: shapes[name].size)
            numbers = np.cumsum([4 * shapes[name].size for name in names]) // HOST_BYTES
            return [np.compress(numbers == n, names).tolist() for n in np.unique(numbers)]

        def read(name: str) -> np.ndarray:
            try:
                return kept[name] if name in kept else verified([name])[name]
            except Damaged as error:
                raise UserError(
                    f"The checkpoint {self.directory / str(step)} changed while it was read: "
                    f"{error}. Its run may have replaced it. Try again."
                ) from error

        names = [name for name in shapes if name.startswith("params/")]
        keeping = groups(names)[: 1 if self._lazy else None]
        for group in groups(set(shapes).difference(*keeping)):
            verified(group)
        kept = {name: x for group in keeping for name, x in verified(group).items()}
        lazy = {
            name: LazyArray(shapes[name].shape, shapes[name].dtype, functools.partial(read, name))
            for name in names
        }
        return _nest(kept if len(kept) == len(names) else lazy)["params"]

    def _save_once(self, arrays: dict[str, Any], described: dict[str, list[Any]]) -> str:
        folder = manifest.frozen_folder(described)

        def is_stored() -> bool:
            if folder == self._sound and storage.exists(self.directory / folder / manifest.FILE):
                return True
            # The run did not resume from it, so it was left by a kill or is damaged.
            with self._explained("the frozen weights"):
                self.delete([folder])
            return False

        if not processes.on_leader(is_stored):
            self._write(folder, "the frozen weights", arrays, {"arrays": described}, lambda: None)
            self.wait()
            self._sound = folder
        return folder

    def _write(
        self,
        folder: str,
        what: str,
        arrays: dict[str, Any],
        record: Manifest,
        then: Callable[[], None],
    ) -> None:
        # Weights hardly compress.
        writer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_compression=False),
            async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        )

        def finish() -> None:
            with self._explained(what):
                writer.close()
                if processes.is_leader():
                    # A new owner clears what is pending.
                    processes.confirm_lock(self.directory.parent)
                    self._commit(folder, record)
            if processes.is_leader():
                then()

        with self._explained(what):
            if processes.is_leader():
                self._mark_pending(folder)
            writer.save(self.directory / folder / _ARRAYS, ocp.args.PyTreeSave(_nest(arrays)))
        background = ThreadPoolExecutor(1)
        self._saving = background.submit(finish)
        background.shutdown(wait=False)

    def _read(
        self, step: int | str, saved: Manifest, wanted: dict[str, jax.ShapeDtypeStruct]
    ) -> dict[str, Any]:
        frozen = saved.get("frozen", {"folder": "", "arrays": ()})
        shared, arrays = wanted.keys() & frozen["arrays"], dict[str, Any]()
        for folder, names in (str(step), wanted.keys() - shared), (frozen["folder"], shared):
            if names:
                arrays |= _read_arrays(
                    self.directory / folder, {n: wanted[n] for n in sorted(names)}
                )
        return arrays

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A full disk is a ValueError from orbax.
            cause = next((cause for cause in _NEEDS_A_PERSON if cause in str(error)), None)
            if cause is None:  # It may pass, so a launcher should try again.
                raise
            raise UserError(
                f"Could not save {what} in {self.directory}: {cause}. The earlier checkpoints "
                "are whole. If the disk is full, free some space and run the same command again."
            ) from error


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that is read when it is sliced. Arithmetic, such as averaging, waits until then."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(_latest(self)[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def read() -> Any:
            arrays = (x.read() if isinstance(x, LazyArray) else x for x in inputs)
            return getattr(ufunc, method)(*arrays, **options)

        if method != "__call__" or options:
            return read()
        result = jax.eval_shape(getattr(jnp, ufunc.__name__), *inputs)
        return LazyArray(result.shape, result.dtype, read)

    __eq__, __hash__ = object.__eq__, object.__hash__


@functools.lru_cache(maxsize=1)
def _latest(array: LazyArray) -> np.ndarray:
    """A checksum is of a whole array, so its shards are cut from one reading."""
    return array.read()


@contextlib.contextmanager
def _damage_shared() -> Iterator[None]:
    """Waits for every process. Damage that one of them found is raised in each."""
    trouble = None
    try:
        yield
    except Damaged as error:
        trouble = str(error)
    if trouble := next(filter(None, processes.exchange(trouble)), None):
        raise Damaged(trouble)


def _read_arrays(folder: epath.Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    def how(x: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
        if x.sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape)

    item = _nest(wanted)
    arguments = ocp.args.PyTreeRestore(item, jax.tree.map(how, item), partial_restore=True)
    try:
        # The handler alone has no barrier, at which the others would wait for one that failed.
        tree = ocp.PyTreeCheckpointHandler().restore(folder / _ARRAYS, args=arguments)
        arrays = named(tree)
        for name, x in wanted.items():
            got = arrays.get(name)
            if not isinstance(got, jax.Array | np.ndarray | np.generic) or got.shape != x.shape:
                raise RuntimeError(f"orbax did not restore {name} with the shape {x.shape}.")
    except Exception as error:
        # orbax raises anything at all, for a cut file as for a lack of memory or an outage.
        # So the files decide, and for those too large to hash, tensorstore's own checksums.
        saved = manifest.read(folder)
        manifest.verify_files(folder, saved)
        unhashed = any(digest is None for _, digest in saved["files"].values())
        if unhashed and "DATA_LOSS" in f"{error} {error.__cause__}":
            raise Damaged(f"its arrays cannot be read ({str(error)[:200]})") from error
        raise
    return {name: x if isinstance(x, jax.Array) else np.asarray(x) for name, x in arrays.items()}


def checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """The same on the host, on any device and under any sharding.

    All processes must call this together if the arrays are spread over them.
    """
    is_few = jax.process_count() == 1 and sum(x.size for x in arrays.values()) <= _FEW
    if is_few or all(isinstance(x, np.ndarray) for x in arrays.values()):
        with np.errstate(over="ignore"):
            return {name: int(_checksum(np.asarray(x), np)) for name, x in arrays.items()}
    return {name: int(value) for name, value in jax.device_get(_on_devices(arrays)).items()}


@jax.jit
def _on_devices(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: _checksum(x, jnp) for name, x in arrays.items()}


def _checksum(x: Any, xp: ModuleType) -> Any:
    """The sum, modulo 2**32, of a hash of each element with its index.

    The hash is one to one, so a change to one element is always noticed. Any other change slips
    through once in four billion times.
    """
    word = np.uint32
    x = x.view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(word)
    index = word(1)
    for axis, size in enumerate(x.shape):
        along = xp.arange(size, dtype=word).reshape(size, *[1] * (x.ndim - axis - 1))
        index = index * word(size) + along
    x = x ^ (index * word(0x9E3779B9))
    x = (x ^ (x >> word(16))) * word(0x85EBCA6B)  # MurmurHash3's finaliser.
    x = (x ^ (x >> word(13))) * word(0xC2B2AE35)
    return (x ^ (x >> word(16))).sum(dtype=word)


def _describe(arrays: dict[str, Any]) -> dict[str, list[Any]]:
    """Each array's shape, type and checksum."""
    return {
        name: [*manifest.layout(arrays[name]), total] for name, total in checksums(arrays).items()
    }


def _verify(arrays: dict[str, Any], saved: Manifest) -> None:
    for name, description in _describe(arrays).items():
        if description != saved["arrays"][name]:
            raise Damaged(f"{name} does not match its checksum")


def _arrays(state: Tree) -> dict[str, Any]:
    return {name: x for name, x in named(state).items() if x.size}  # orbax refuses empty ones.


def _nest(arrays: dict[str, Any]) -> Tree:
    return traverse_util.unflatten_dict(arrays, sep="/")
