"""A layout of the weights in which a CPU is quick to multiply them by a few rows.

XLA repacks the right side of a product on every call. For a batch of 8 tokens that takes longer
than the arithmetic, unless the matrix is on the left, which needs it stored as `[out, in]`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import optimization_barrier

from lm.layers.weights import Weight
from lm.roles import Role, role_of

FEW_ROWS = range(1, 33)  # More rows repay the packing. Even a single one gains, by about 8%.


class _OnTheLeft(Weight):
    values: Array  # [out, in]
    is_kernel: bool = struct.field(pytree_node=False)  # Then it stands for the transpose.

    def full(self) -> Array:
        return self.values.T if self.is_kernel else self.values

    def times(self, x: Array) -> Array:
        return self._product(x).astype(x.dtype) if self.is_kernel else super().times(x)

    def times_transposed(self, x: Array) -> Array:
        return super().times_transposed(x) if self.is_kernel else self._product(x)

    def _product(self, x: Array) -> Array:
        # Without the barriers, XLA folds the transposes in and so swaps the sides back.
        left, right = self.values.astype(x.dtype), optimization_barrier(x.T)
        return optimization_barrier(jnp.matmul(left, right, preferred_element_type=jnp.float32)).T


def for_few_rows(params: Any) -> Any:
    """`params` with a transposed copy of each kernel. Embedding tables are shared, not copied."""

    def arranged(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if isinstance(leaf, Weight) or not (role := role_of(name, leaf.shape)).is_linear_map:
            return leaf
        is_kernel = role is not Role.EMBEDDING
        return _OnTheLeft(jnp.asarray(leaf).T if is_kernel else leaf, is_kernel)

    return jax.tree.map_with_path(arranged, params, is_leaf=lambda x: isinstance(x, Weight))
