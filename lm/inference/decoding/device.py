"""Runs the decoding rules in compiled programs. `host.py` says what each function does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm.inference.protocol import State

xp = jnp
loop = jax.lax.while_loop
top = jax.lax.top_k


@functools.cache
def compiled(function: Callable[..., Any], donated: str | None = None) -> Callable[..., Any]:
    return jax.jit(function, static_argnames="backend", donate_argnames=donated)


def gumbel(seeds: Array, step: Array, size: int, needed: Array) -> Array:
    def draw(seed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, step), (size,))

    return jax.lax.cond(needed, jax.vmap(draw), lambda _: jnp.zeros((len(seeds), size)), seeds)


@functools.partial(jax.jit, static_argnames="times")
def repeat(state: State, times: int) -> State:
    return map_rows(lambda leaf: leaf.repeat(times, axis=0), state)


def follow(state: State, parents: Array) -> State:
    return map_rows(lambda leaf: leaf[parents], state)


def map_rows(function: Callable[[Array], Array], state: State) -> State:
    return jax.tree.map(function, state)
