"""A sum over tokens whose terms are too large to hold all at once, such as a cross-entropy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Tree = Any
Term = Callable[[Tree, Array, Tree], Array]  # Weights, vectors `[B, t, D]` and labels -> a number.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_in_chunks(term: Term, chunks: int, weights: Tree, x: Array, labels: Tree) -> Array:
    """The sum of `term` over `chunks` stretches of time. It must give nothing for zero labels,
    with which the last stretch is padded.

    Each stretch's gradient is taken in the forward pass, so nothing is kept or recomputed.
    """
    return jax.lax.map(lambda part: term(weights, *part), _split((x, labels), chunks)).sum()


def _forward(term: Term, chunks: int, weights: Tree, x: Array, labels: Tree) -> tuple[Array, Tree]:
    def add(d_weights: Tree, part: Tree) -> tuple[Tree, Tree]:
        total, (d_part, d_x) = jax.value_and_grad(term, (0, 1))(weights, *part)
        return jax.tree.map(jnp.add, d_weights, d_part), (total, d_x)

    zeros = jax.tree.map(jnp.zeros_like, weights)
    d_weights, parts = jax.lax.scan(add, zeros, _split((x, labels), chunks))
    totals, d_x = parts
    d_x = d_x.swapaxes(0, 1).reshape(len(x), -1, x.shape[2])[:, : x.shape[1]]
    return totals.sum(), (d_weights, d_x)


def _backward(term: Term, chunks: int, gradients: Tree, cotangent: Array) -> tuple[Tree, ...]:
    return *jax.tree.map(lambda d: (d * cotangent).astype(d.dtype), gradients), None


sum_in_chunks.defvjp(_forward, _backward)


def _split(tree: Tree, chunks: int) -> Tree:
    """Along time, so that the batch stays split over the devices as it is."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)
