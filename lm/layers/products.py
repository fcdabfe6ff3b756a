"""Products that are read in float32, such as logits and attention scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


def to_float32(subscripts: str, x: Array, y: Array) -> Array:
    """An einsum in the precision of `x`, backward pass included, with a float32 result.

    With `preferred_element_type` alone the cotangent is float32, and so are both backward products.
    """
    if x.dtype == jnp.float32:
        return _einsum(subscripts, x, y.astype(x.dtype))
    return _narrow(subscripts, x, y.astype(x.dtype))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(subscripts, x, y, preferred_element_type=jnp.float32)


_narrow = jax.custom_jvp(_einsum, nondiff_argnums=(0,))


@functools.partial(_narrow.defjvp, symbolic_zeros=True)
def _tangent(subscripts: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, y), (d_x, d_y) = primals, tangents
    pairs = (p for p in ((d_x, y), (x, d_y)) if not any(isinstance(a, SymbolicZero) for a in p))
    first, *rest = (jnp.einsum(subscripts, *pair) for pair in pairs)
    return _narrow(subscripts, x, y), sum(rest, first).astype(jnp.float32)
