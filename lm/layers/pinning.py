"""Steers XLA's CPU compiler, which would rather compute a value again than store it.

A pin holds only in a program compiled with `lm.xla.compiler_options`. It changes no value.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from lm import xla

Tree = TypeVar("Tree")


def pinned(x: Tree) -> Tree:
    """On a CPU, `x` and its gradient are each computed once, and not inside every use of them."""
    return jax.lax.optimization_barrier(x) if xla.platform() == "cpu" else x


def masked(scores: Array, visible: Array) -> Array:
    """Hidden scores become the lowest float. With -inf, a row that sees nothing would give NaN."""
    # A CPU reads a mask of floats several times as fast as one of booleans.
    return jnp.where(pinned(visible.astype(jnp.float32)) > 0, scores, jnp.finfo(jnp.float32).min)


def softmax(scores: Array) -> Array:
    """`jax.nn.softmax` over the last axis, with each stage stored."""
    scores = pinned(scores)
    peak = pinned(jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    powers = pinned(jnp.exp(scores - peak))
    return powers * pinned(1 / powers.sum(-1, keepdims=True))


def in_halves(work: Callable[..., Array], *arrays: Array, allowed: bool) -> Array:
    """`work(*arrays)`. If it is `allowed` to part the rows, one CPU device takes them in halves.

    XLA gives a batch of small products to one core, but runs independent operations at once.
    """
    rows, devices = len(arrays[0]), jax.sharding.get_abstract_mesh().size
    if not allowed or xla.platform() != "cpu" or devices > 1 or rows < 2:
        return work(*arrays)
    halves = zip(*(jnp.split(x, [rows // 2]) for x in arrays), strict=True)
    return jnp.concatenate([work(*half) for half in halves])


def product(x: Array, kernel: Array) -> Array:
    """`[N, in]` and `[in, out]` -> `[N, out]`."""
    return _cpu_product(x, kernel) if xla.platform() == "cpu" else x @ kernel


def kernel_tangent(x: Array, d_kernel: Array) -> Array:
    """`x @ d_kernel`, spelled so that the kernel's gradient reads a stored transpose of `x`.

    The CPU's quick product cannot transpose its left side, and the other takes up to twice as long.
    """
    return jnp.einsum("in,io->no", pinned(x.T), pinned(d_kernel))


@jax.custom_jvp
def _cpu_product(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _tangent(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    x, kernel = pinned(primals[0]), primals[1]
    d_x, d_kernel = tangents
    terms = [] if isinstance(d_x, SymbolicZero) else [d_x @ kernel]
    if not isinstance(d_kernel, SymbolicZero):
        terms.append(kernel_tangent(x, d_kernel))
    return x @ kernel, pinned(sum(terms[1:], terms[0]))


_cpu_product.defjvp(_tangent, symbolic_zeros=True)
