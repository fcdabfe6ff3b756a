"""Matrices in 8 or 4 bits to a weight, which the layers use without unpacking them first."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from lm.errors import require
from lm.layers.device import pinned, to_float32
from lm.layers.weights import Weight
from lm.roles import Role, Roles, role_of

GROUP = 16  # Weights that share a range, in 4 bits.
_NARROWEST = 1e-3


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
        zero = ((x[0, 0] < 0) & (x[0, 0] > 0)).astype(self.codes.dtype)
        steps = self.replace(codes=self.codes + zero)._decode(slice(None), x.dtype)
        stretched = pinned(x * self.spread.astype(x.dtype))  # Or each output would make it again.
        if len(x) == 1:  # In just this spelling, the CPU fuses the unpacking into the product.
            y = jnp.matmul(stretched, steps.T, preferred_element_type=jnp.float32)
        else:  # With the matrix on the left, it is not transposed as well as unpacked.
            y = pinned(to_float32("oi,in->on", steps, pinned(stretched.T))).T
        return y * self.scale + jnp.sum(x * self.centre, -1, keepdims=True)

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
        # Shifting by both amounts at once is quicker than joining two halves.
        halves = codes[..., None, :, :] >> np.array([[[0]], [[4]]], np.uint8) & 15
        levels = halves.reshape(*codes.shape[:-2], GROUP, -1)
        steps = low + levels * ((high.astype(jnp.float32) - low) / 15)
        return steps.reshape(*steps.shape[:-2], -1)[..., : len(self.centre)].astype(dtype)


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
