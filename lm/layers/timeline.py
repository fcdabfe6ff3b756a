"""What a mixer keeps of earlier tokens: a cache with a slot for each position, or a line.

A line is a chunk laid after its history with no padding between, so that an offset is a distance.
On it, the token `n` places before one at position `p` is in the same document exactly if its own
position is `p - n` and not negative.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from lm.layers.device import pinned

Tree = TypeVar("Tree")

# The capacity of a state that training carries from batch to batch. Checkpoints hold its layout.
CARRIED = 2**30


class Cache(NamedTuple):
    """A chunk's keys and values are `[B, C, G, d]`, for G groups of heads.

    `Attention` keeps them `swapped`, as its products read them, so that a step copies none.
    """

    keys: Array
    values: Array
    positions: Array  # [B, C], -1 in an empty slot.

    def swapped(self) -> "Cache":
        """`[B, C, G, d]` to `[B, G, C, d]`, or back."""
        return Cache(self.keys.swapaxes(1, 2), self.values.swapaxes(1, 2), self.positions)


class Ring(Cache):
    """A window's cache in decoding. It is `swapped`, and a token overwrites the oldest in place."""

    def line(self) -> Cache:
        order = jnp.argsort(self.positions, axis=1)
        return Cache(*(take(x, order, True) for x in self.swapped()))


def extend_cache(
    cache: Cache, new: Cache, documents: Array, fresh: bool
) -> tuple[Cache, Array, Cache]:
    """The keys that a chunk may see, the document of each, and the next cache."""
    if cache.positions.shape[1] == 0:
        return new, documents, cache
    if new.positions.shape[1] == 1:  # Writing first spares decoding a copy of the cache.
        cache = pinned(write(cache, new, documents))
        return cache, documents, cache
    if fresh:
        return new, documents, write(cache, new, documents)
    seen = Cache(*map(jnp.append, cache, new, (2, 2, 1)))  # Along each one's axis of time.
    key_documents = jnp.concatenate([jnp.zeros_like(cache.positions), documents], 1)
    return seen, key_documents, write(cache, new, documents)


def write(cache: Cache, new: Cache, documents: Array) -> Cache:
    """Keeps the last document's tokens, each in the slot of its position. A full cache wraps."""
    capacity = cache.positions.shape[1]
    current = jnp.where(documents == documents[:, -1:], new.positions, -1)
    kept = (current >= 0) & (current > current.max(1, keepdims=True) - capacity)
    slots = jnp.where(kept, current % capacity, capacity)
    positions = jnp.where(documents[:, -1:] > 0, -1, cache.positions)

    def put(old: Array, slots: Array, part: Array) -> Array:
        return old.at[slots].set(part, mode="drop")

    in_rows, in_heads = jax.vmap(put), jax.vmap(jax.vmap(put, (0, None, 0)))
    return Cache(
        in_heads(cache.keys, slots, new.keys),
        in_heads(cache.values, slots, new.values),
        in_rows(positions, slots, new.positions),
    )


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
