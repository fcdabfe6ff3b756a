"""Runs the decoding rules in compiled programs. `host.py` says what each function does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm.inference.protocol import State, map_rows
from lm.xla import jit

xp = jnp
loop = jax.lax.while_loop
top = jax.lax.top_k


@functools.cache
def compiled(function: Callable[..., Any], donated: str | None = None) -> Callable[..., Any]:
    return jit(function, static_argnames="backend", donate_argnames=donated)


def gumbel(seeds: Array, steps: Array, size: int, needed: Array) -> Array:
    def draw(seed: Array, step: Array, needed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jnp.where(needed, jax.random.gumbel(jax.random.fold_in(key, step), (size,)), 0)

    def zeros(*_: Array) -> Array:
        return jnp.zeros((len(seeds), size))

    return jax.lax.cond(needed.any(), jax.vmap(draw), zeros, seeds, steps, needed)


def marked(ids: Array, size: int) -> Array:
    marks = jnp.zeros((len(ids), size + 1), bool)
    return marks.at[jnp.arange(len(ids))[:, None], ids].set(True)[:, :-1]


@functools.partial(jax.jit, static_argnames="times")
def repeat(state: State, times: int) -> State:
    return map_rows(lambda leaf: leaf.repeat(times, axis=0), state, beams=True)


def follow(state: State, parents: Array) -> State:
    if jax.default_backend() != "cpu":  # One large copy, and not many small ones.
        return map_rows(lambda leaf: leaf[parents], state, beams=True)
    stays = parents == jnp.arange(len(parents))
    moving = jnp.argsort(stays)

    def move(index: Array, state: State) -> State:
        row = moving[index]

        def copied(leaf: Array) -> Array:
            # The barrier parts the read from the write, which can then be made in place.
            source = jax.lax.optimization_barrier(leaf[parents[row]])
            return jax.lax.dynamic_update_index_in_dim(leaf, source, row, 0)

        return map_rows(copied, state, beams=True)

    return jax.lax.fori_loop(0, (~stays).sum(), move, state)
