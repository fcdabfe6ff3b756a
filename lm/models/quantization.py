"""Matrices in 8 or 4 bits to a weight, which the layers use without unpacking them first."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim, optimization_barrier

from lm.errors import require
from lm.layers.device import FEW_ROWS, on_one_cpu, on_the_left, pinned, to_float32
from lm.layers.weights import Weight
from lm.roles import Role, Roles, role_of

GROUP = 16  # Weights that share a range, in 4 bits.
_NARROWEST = 1e-3
_CACHED = 2**20  # Unpacked weights that a CPU's cache holds.
_MANY_ROWS = 128  # With more, the arithmetic outweighs a trip to memory.


class Int8(Weight):
    """`[out, in]` as `centre + scale[:, None] * codes * spread`.

    A scale for each output is not enough. GPT-2's table has inputs whose weights hardly differ, and
    whose activations are 500 times the usual size, so that rounding them swamps the logits. So each
    input's mean is taken out, and one of a narrow spread is stretched before it is rounded.
    """

    codes: Array  # int8 [out, in]
    scale: Array  # [out]
    centre: Array  # [in]
    spread: Array  # [in]
    is_kernel: bool = struct.field(pytree_node=False)  # Then it stands for the transpose.

    @classmethod
    def of(cls, matrix: np.ndarray, is_kernel: bool) -> Self:
        """Rounds a kernel `[in, out]`, a table `[V, D]` or each of a stack, on the host."""
        if matrix.ndim == 3:
            each = (cls.of(one, is_kernel) for one in matrix)
            stack: Self = jax.tree.map(lambda *parts: np.stack(parts), *each)
            return stack
        x = np.array(matrix.T if is_kernel else matrix, np.float32, order="C")
        centre = x.mean(0, dtype=np.float64).astype(np.float32)
        x -= centre
        deviation = np.abs(x).mean(0)
        spread = np.clip(deviation / (np.median(deviation) or 1), _NARROWEST, 1)
        x /= spread
        scale = np.abs(x).max(1) / 127
        x /= np.where(scale > 0, scale, 1)[:, None]
        parts = {"scale": scale, "centre": centre, "spread": spread, **cls._encode(x)}
        return cls(**parts, is_kernel=is_kernel)

    def full(self) -> Array:
        if self.scale.ndim == 2:
            return jax.vmap(type(self).full)(self)
        matrix = self._rows(slice(None))
        return matrix.T if self.is_kernel else matrix

    def times(self, x: Array) -> Array:
        return self._product(x).astype(x.dtype) if self.is_kernel else super().times(x)

    def times_transposed(self, x: Array) -> Array:
        return super().times_transposed(x) if self.is_kernel else self._product(x)

    def rows(self, ids: Array) -> Array:
        return super().rows(ids) if self.is_kernel else self._rows(ids)

    def _rows(self, index: Array | slice) -> Array:
        steps = self._decode(index, jnp.float32)
        return self.centre + jnp.asarray(self.scale)[index][..., None] * steps * self.spread

    def _product(self, x: Array) -> Array:
        # A backward pass unpacks the matrix again. To keep them all would undo the quantization.
        return jax.checkpoint(type(self)._unpacking_product)(self, x)

    def _unpacking_product(self, x: Array) -> Array:
        # XLA would unpack every matrix ahead of time, outside any decoding loop, and so hold the
        # whole model as floats. Codes that seem to depend on `x` are unpacked as they are used.
        codes, stretched = optimization_barrier((self.codes, x * self.spread.astype(x.dtype)))
        y = self.replace(codes=codes)._in_blocks(stretched)
        return y * self.scale + jnp.sum(x * self.centre, -1, keepdims=True)

    def _in_blocks(self, x: Array) -> Array:
        """`_steps_times`. A CPU unpacks only as many outputs at a time as its cache holds."""
        outputs, size = len(self.codes), max(_CACHED // len(self.centre), 1)
        if outputs <= size or len(x) > _MANY_ROWS or not on_one_cpu():
            return self._steps_times(x)
        by_output = {name: part for name, part in vars(self).items() if np.ndim(part) > 1}

        def block(index: Array, y: Array) -> Array:  # The last one is moved back until it fits.
            cut = jax.tree.map(lambda a: dynamic_slice_in_dim(a, index * size, size), by_output)
            part = self.replace(**cut)._steps_times(x)
            return dynamic_update_slice_in_dim(y, part, index * size, 1)

        zeros = jnp.zeros((len(x), outputs), jnp.float32)
        return jax.lax.fori_loop(0, -(-outputs // size), block, zeros)

    def _steps_times(self, x: Array) -> Array:
        """`[N, in]` -> float32 `[N, out]`."""
        steps = self._decode(slice(None), x.dtype)
        if len(x) == 1:  # In just this spelling, the CPU fuses the unpacking into the product.
            return jnp.matmul(x, steps.T, preferred_element_type=jnp.float32)
        if len(x) in FEW_ROWS:
            return on_the_left(steps, x)
        return to_float32("ni,oi->no", x, steps)

    @staticmethod
    def _encode(steps: np.ndarray) -> dict[str, Any]:
        return {"codes": np.rint(steps).astype(np.int8)}

    def _decode(self, index: Array | slice, dtype: Any) -> Array:
        return jnp.asarray(self.codes)[index].astype(dtype)


class Int4(Int8):
    """As `Int8`, but each group of inputs has 16 levels, evenly from its `low` to its `high`.

    `codes` is uint8 `[out, GROUP / 2, groups]`. With the ranges, a weight takes 5 bits. A group
    is every `groups`-th input, so that the CPU can unpack many groups with one instruction.
    """

    low: Array  # int8 [out, 1, groups]
    high: Array

    @staticmethod
    def _encode(steps: np.ndarray) -> dict[str, Any]:
        steps = np.pad(steps, ((0, 0), (0, -steps.shape[1] % GROUP)))
        steps = steps.reshape(len(steps), GROUP, -1)
        low, high = np.rint(steps.min(1, keepdims=True)), np.rint(steps.max(1, keepdims=True))
        levels = np.rint((steps - low) * (15 / np.maximum(high - low, 1))).clip(0, 15)
        first, second = np.split(levels.astype(np.uint8), 2, 1)
        return {"codes": first | second << 4, "low": np.int8(low), "high": np.int8(high)}

    def _decode(self, index: Array | slice, dtype: Any) -> Array:
        codes, low, high = (jnp.asarray(part)[index] for part in (self.codes, self.low, self.high))
        outer, low = codes.shape[:-2], low.astype(jnp.float32)
        # A CPU has vector instructions for each of these stages, but not for their fusion.
        low, gap = pinned((low, (high - low) / 15))
        levels = pinned(codes.reshape(*outer, 1, -1) >> np.array([[0], [4]], np.uint8) & 15)
        steps = pinned((low + levels.reshape(*outer, GROUP, -1) * gap).astype(dtype))
        return steps.reshape(*outer, -1)[..., : len(self.centre)]


BY_BITS: dict[int, type[Int8]] = {8: Int8, 4: Int4}


def quantized(params: Any, bits: int, roles: Roles | None = None) -> Any:
    """`params` on the host, with every matrix rounded that the layers can use so."""
    require(bits in BY_BITS, f"The number of bits must be 8 or 4, not {bits}.")

    def rounded(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray | Int8:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        x = np.asarray(leaf[(slice(None),) * len(leaf.shape)], np.float32)
        require(np.isfinite(x).all(), f"The weights {name} are not finite. Train the model again.")
        role = role_of(name, x.shape, roles)
        worthwhile = role.is_linear_map and min(x.shape[-2:]) >= GROUP
        return BY_BITS[bits].of(x, role is not Role.EMBEDDING) if worthwhile else x

    return jax.tree.map_with_path(rounded, params)
