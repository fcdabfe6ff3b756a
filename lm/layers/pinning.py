"""Steers XLA's CPU compiler, which would rather compute a value again than store it.

A pin holds only in a program compiled with `lm.xla.compiler_options`. It changes no value.
"""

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
