"""The three uses of a matrix of weights, which may be an array or a compact stand-in for one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from lm.layers.lookup import look_up
from lm.layers.pinning import pinned, product
from lm.layers.products import to_float32
from lm.layers.sharding import whole_rows


class Weight(struct.PyTreeNode):
    """Takes the place of a kernel `[in, out]` or a table `[V, D]` in `params`.

    A subclass gives `full`, and overrides the uses for which it need not form the matrix.
    """

    def full(self) -> Array:
        raise NotImplementedError

    def times(self, x: Array) -> Array:
        return times(x, self.full())

    def times_transposed(self, x: Array) -> Array:
        return times_transposed(x, self.full())

    def rows(self, ids: Array) -> Array:
        return rows(self.full(), ids)

    def astype(self, dtype: DTypeLike) -> "Weight":
        """With those parts cast that `times` would cast for an input of this type."""
        return self


Matrix = Array | Weight


def matrix(
    module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, int]
) -> Matrix:
    """`module.param`, which would refuse a `Weight` for the shapes of its parts."""
    given: Any = module.get_variable("params", name)
    return given if isinstance(given, Weight) else module.param(name, init, shape)


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether lm's layers read the parameter `name`, such as `mlp/up/kernel`, through `matrix`."""
    last = name.rpartition("/")[2]
    return len(shape) == 2 and last in ("kernel", "embedding", "recurrent", "query")


def takes_weights(parts: Any) -> bool:
    """Whether `parts`, such as a network, a task or some classes, are lm's own throughout.

    Others may take a matrix for an array, as `nn.Dense` does, and so cannot be given a `Weight`.
    """

    def is_ours(part: Any) -> bool:
        kind = part if isinstance(part, type) else type(part)
        if not kind.__module__.startswith("lm."):
            return kind in (bool, int, float, str)
        fields = dataclasses.fields(part) if dataclasses.is_dataclass(type(part)) else ()
        return takes_weights([vars(part).get(f.name) for f in fields if f.name != "parent"])

    return all(map(is_ours, jax.tree.leaves(parts)))


def full(matrix: Matrix) -> Array:
    return matrix.full() if isinstance(matrix, Weight) else matrix


def unpacked(params: Any) -> Any:
    """`params` with an array in place of each `Weight`."""
    return jax.tree.map(full, params, is_leaf=lambda x: isinstance(x, Weight))


def times(x: Array, kernel: Matrix) -> Array:
    """`[N, in]` -> `[N, out]`, in the precision of `x`."""
    return kernel.times(x) if isinstance(kernel, Weight) else product(x, kernel.astype(x.dtype))


def times_transposed(x: Array, table: Matrix) -> Array:
    """`[N, D]` -> float32 `[N, V]`."""
    if isinstance(table, Weight):
        return table.times_transposed(x)
    if x.dtype == jnp.float32:
        return product(x, pinned(table).astype(x.dtype).T)
    return to_float32("nd,vd->nv", x, table)


def rows(table: Matrix, ids: Array) -> Array:
    """`[...]` -> float32 `[..., D]`."""
    if isinstance(table, Weight):
        return table.rows(ids)
    return look_up(whole_rows(table), ids).astype(jnp.float32)
