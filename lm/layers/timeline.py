"""Lays a chunk after its history with no padding between, so that an offset is a distance.

On such a line, the token `n` places before one at position `p` is in the same document exactly if
its own position is `p - n` and not negative.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Tree = TypeVar("Tree")


def close_gaps(chunk: Tree, real: Array) -> tuple[Tree, Callable[[Array], Array]]:
    """Moves the padding of `[B, T, ...]` leaves to the end. Also gives the way back."""
    order = jnp.argsort(~real, axis=1, stable=True)
    back = jnp.argsort(order, axis=1)
    return jax.tree.map(lambda x: take(x, order, True), chunk), lambda y: take(y, back, True)


def extend(history: Tree, chunk: Tree, real: Array) -> tuple[Tree, Tree]:
    """Joins `[B, C, ...]` and a gapless `[B, T, ...]`. Also gives its last C before the padding."""
    line = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), history, chunk)
    latest = real.sum(1, keepdims=True) + jnp.arange(jax.tree.leaves(history)[0].shape[1])
    return line, jax.tree.map(lambda x: take(x, latest, True), line)


def take(x: Array, index: Array, unique: bool = False) -> Array:
    """`x[b, index[b]]` for each row `b`. With `unique` indices the gradient has nothing to sum."""
    return jax.vmap(lambda row, i: row.at[i].get(unique_indices=unique))(x, index)
