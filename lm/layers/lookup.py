"""Looking up rows of a table, with a gradient that a GPU sums in a fixed order, and quickly.

The derived gradient is a scatter, whose additions race on a GPU. To make that deterministic XLA
sorts every element of every row, which is hundreds of times the work of sorting the ids.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lm import xla
from lm.layers.sharding import shard


def look_up(table: Array, ids: ArrayLike, mode: str | None = None) -> Array:
    """`[V, D]` and `[B, ...]` -> `[B, ..., D]`. `mode` is jax's, for ids beyond the table."""
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    if not _in_order(ids):
        return table.at[ids].get(mode=mode)
    # Each device sorts its own part of the batch, so that only the sums travel.
    mesh = jax.sharding.get_abstract_mesh().shape
    devices = math.prod(mesh.get(axis, 1) for axis in ("data", "fsdp"))
    return _look_up(len(table), 1 if len(ids) % devices else devices, mode, table, ids)


def look_up_in_rows(x: Array, ids: Array) -> Array:
    """`[B, T, D]` and `[B, K]` -> `[B, K, D]`: each row of the batch is a table of its own."""
    if not _in_order(ids):
        return x[jnp.arange(len(x))[:, None], ids]
    return jax.vmap(functools.partial(_look_up, x.shape[1], 1, None))(x, ids)


def _in_order(ids: Array) -> bool:
    return xla.platform() == "gpu" and xla.deterministic() and ids.size > 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _look_up(size: int, parts: int, mode: str | None, table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode=mode)


def _forward(size: int, parts: int, mode: str | None, table: Array, ids: Array) -> Any:
    return table.at[ids].get(mode=mode), ids


def _backward(size: int, parts: int, mode: str | None, ids: Array, cotangent: Array) -> Any:
    ids = ids.astype(jnp.int32).reshape(parts, -1)
    ids = jnp.where(ids < 0, ids + size, ids)
    rows = cotangent.astype(jnp.float32).reshape(*ids.shape, -1)
    if parts > 1:
        ids, rows = shard(ids), shard(rows)
    sums = jax.vmap(_sum_by_id, (0, 0, None))(ids, rows, size)
    return sums.sum(0).astype(cotangent.dtype), None


_look_up.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=2)
def _sum_by_id(ids: Array, rows: Array, size: int) -> Array:
    """`[N]` and `[N, D]` -> `[size, D]`: the running sum at the end of each run of equal ids."""

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        same = (left[0] == right[0])[:, None]
        return right[0], jnp.where(same, left[1], 0) + right[1]

    ids, order = jax.lax.sort_key_val(ids, jnp.arange(len(ids)))
    _, running = jax.lax.associative_scan(add, (ids, rows[order]))
    last = jnp.full(size, -1).at[ids].max(jnp.arange(len(ids)))  # A maximum has no order.
    return jnp.where(last[:, None] >= 0, running[last], 0)
