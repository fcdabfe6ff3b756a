"""A checkpoint's parameters, left on disk until each is wanted."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from lm.errors import UserError
from lm.training import manifest
from lm.training.checkpoints import Checkpoints
from lm.training.protocols import Tree

HOST_BYTES = 1 << 28  # The most that is read at once, and the most that is kept.


@dataclasses.dataclass(frozen=True, eq=False)
class Unread(np.lib.mixins.NDArrayOperatorsMixin):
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
            arrays = (x.read() if isinstance(x, Unread) else x for x in inputs)
            return getattr(ufunc, method)(*arrays, **options)

        if method != "__call__" or options:
            return read()
        result = jax.eval_shape(getattr(jnp, ufunc.__name__), *inputs)
        return Unread(result.shape, result.dtype, read)

    __eq__, __hash__ = object.__eq__, object.__hash__


@functools.lru_cache(maxsize=1)
def _latest(array: Unread) -> np.ndarray:
    """A checksum is of a whole array, so its shards are cut from one reading."""
    return array.read()


class UnreadCheckpoints(Checkpoints):
    """`best_params` and `mean_params` give `Unread` arrays, unless the model is small."""

    def params(self, step: int) -> Tree:
        """Checks every array now, so that a damaged checkpoint is passed over."""
        saved = self.manifest(step)
        manifest.verify_files(self.directory / str(step), saved)
        shapes = {name: jax.ShapeDtypeStruct(*row[:2]) for name, row in saved["arrays"].items()}

        def verified(names: list[str]) -> dict[str, np.ndarray]:
            arrays = self._read(step, {name: shapes[name] for name in names})
            manifest.verify_arrays(arrays, saved)
            return arrays

        def groups(names: list[str]) -> list[list[str]]:
            names = sorted(names, key=lambda name: shapes[name].size)
            numbers = np.cumsum([4 * shapes[name].size for name in names]) // HOST_BYTES
            return [np.compress(numbers == n, names).tolist() for n in np.unique(numbers)]

        def read(name: str) -> np.ndarray:
            try:
                return kept[name] if name in kept else verified([name])[name]
            except manifest.Damaged as error:
                raise UserError(
                    f"The checkpoint {self.directory / str(step)} changed while it was read: "
                    f"{error}. Its run may have replaced it. Try again."
                ) from error

        names = [name for name in shapes if name.startswith("params/")]
        smallest, *larger = groups(names)
        for group in larger + groups([name for name in shapes if name not in names]):
            verified(group)
        kept = verified(smallest)
        unread = {
            name: Unread(shapes[name].shape, shapes[name].dtype, functools.partial(read, name))
            for name in names
        }
        return traverse_util.unflatten_dict(unread if larger else kept, sep="/")["params"]
