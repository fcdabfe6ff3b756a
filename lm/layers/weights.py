"""Making a parameter, and the three uses of a matrix: an array, or a compact stand-in for one."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from lm.layers.device import look_up, pinned, product, to_float32, whole_rows
from lm.roles import Role, declare

Class = TypeVar("Class", bound=type)

_ACCEPTING: set[type] = {bool, int, float, str}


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


class LowRank(Weight):
    """`base + down @ up`. The sum is not formed, and so nor is a gradient of its size."""

    base: Matrix
    down: Array  # [in, rank]
    up: Array  # [rank, out]

    def full(self) -> Array:
        return full(self.base) + self.down @ self.up

    def astype(self, dtype: DTypeLike) -> "LowRank":
        return type(self)(self.base.astype(dtype), self.down.astype(dtype), self.up.astype(dtype))

    def times(self, x: Array) -> Array:
        return times(x, self.base) + times(times(x, self.down), self.up)

    def times_transposed(self, x: Array) -> Array:
        return times_transposed(x, self.base) + times_transposed(times(x, self.up.T), self.down)

    def rows(self, ids: Array) -> Array:
        return rows(self.base, ids) + rows(self.down, ids) @ self.up


def parameter(
    module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...], role: Role
) -> Array:
    """`module.param(name, init, shape)`, which also declares what the parameter is for."""
    if module.is_initializing():
        declare({"/".join((*module.path, name)): role})
    return module.param(name, init, shape)


def matrix(
    module: nn.Module,
    name: str,
    init: Callable[..., Array],
    shape: tuple[int, ...],
    role: Role = Role.INPUT,
) -> Matrix:
    """`parameter`, which would refuse a `Weight` for the shapes of its parts."""
    given: Any = module.get_variable("params", name)
    return given if isinstance(given, Weight) else parameter(module, name, init, shape, role)


def accepts_weights(kind: Class) -> Class:
    """Declares that a layer or a task reads each linear map through this module's functions.

    A subclass must say so again. Any other may want an array, as `nn.Dense` does.
    """
    _ACCEPTING.add(kind)
    return kind


def takes_weights(parts: Any) -> bool:
    """Whether `parts`, such as a network, a task or some classes, can be given a `Weight`."""

    def accepts(part: Any) -> bool:
        kind = part if isinstance(part, type) else type(part)
        fields = dataclasses.fields(part) if dataclasses.is_dataclass(type(part)) else ()
        held = [vars(part).get(field.name) for field in fields if field.name != "parent"]
        return kind in _ACCEPTING and takes_weights(held)

    return all(map(accepts, jax.tree.leaves(parts)))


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
