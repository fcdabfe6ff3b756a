"""Quantized matrices as a CPU decodes with them: each product is a sum of integers.

A compiler may reorder such a sum, and so it vectorises the loop, unpacks the codes in registers and
shares the outputs among the cores. No float matrix is made. These products have no gradient.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from lm.layers.device import pinned
from lm.models.quantization import GROUP, Int4, Int8

_FEWEST_WEIGHTS = 2**15  # A smaller matrix does not repay scaling its input.
_MOST_ROWS = 16  # With more, a product of floats is quicker.
_ROWS_AT_ONCE = 4  # Their sums stay in registers.


def in_fixed_point(weight: Int8) -> Int8:
    """The same matrix. It shares the arrays of `weight`."""
    if weight.scale.shape[-1] * weight.centre.shape[-1] < _FEWEST_WEIGHTS:
        return weight
    return _Words.beside(weight) if isinstance(weight, Int4) else _Bytes(**vars(weight))


class _Bytes(Int8):
    """Rounds the input to 16 bits, which is 256 times as fine as the weights."""

    @jax.jit  # So that it is traced once for each shape.
    def _product(self, x: Array) -> Array:
        if len(x) > _MOST_ROWS:
            return super()._product(x)
        units, scale, offset = _in_units(self, x, largest=2**15 - 1)
        return _rounded_product(units, self.codes) * scale + offset


class _Words(Int4):
    """Has a copy of the codes, with 8 levels of one group in each word.

    For a single row, a level is masked out where it lies, and its input is scaled down to match.
    """

    words: Array  # int32 [out, 2 * groups]
    lows: Array  # int8, for each word.
    highs: Array

    @classmethod
    def beside(cls, weight: Int4) -> Self:
        return cls(**vars(weight), **_in_words(weight.codes, weight.low, weight.high))

    @jax.jit  # So that it is traced once for each shape.
    def _product(self, x: Array) -> Array:
        if len(x) > 1:
            return super()._product(x)
        units, scale, offset = _in_units(self, x, largest=2**24)
        inputs = _by_level(units)[0]
        places = np.array([16.0**k for k in range(7)] + [1], np.float32)[:, None]
        ones = np.ones((1, inputs.shape[1]), np.int32)
        words, lows, highs, scaled, total, ones = optimization_barrier(
            (self.words, self.lows, self.highs, inputs / (15 * places), inputs.sum(0), ones)
        )
        levels = [words & 15 << 4 * k for k in range(7)] + [words >> 28 & 15]  # The last is signed.
        first, *rest = (level * scaled[k] for k, level in enumerate(levels))
        lows = lows.astype(jnp.float32)
        terms = lows * total + (highs - lows) * sum(rest, first)
        return ones @ terms.astype(jnp.int32).T * scale + offset

    def _steps_times(self, x: Array) -> Array:
        """A few rows share one unpacking, to integers that are 15 times the steps."""
        if len(x) > _MOST_ROWS:
            return super()._steps_times(x)
        *parts, x = optimization_barrier((self.words, self.lows, self.highs, x.astype(jnp.float32)))
        words, lows, highs = (part[:, None].astype(jnp.int32) for part in parts)
        levels = words >> 4 * jnp.arange(8)[:, None] & 15
        steps = pinned((15 * lows + levels * (highs - lows)).astype(jnp.int16))
        sizes = abs(x).max(1) / (2**15 - 1), abs(x).sum(1) / 2**20
        unit = jnp.maximum(*sizes).clip(min=1e-30)[:, None]
        units = _by_level(x / unit).reshape(len(x), -1)
        return _rounded_product(units, steps.reshape(len(steps), -1)) * (unit / 15)


def _rounded_product(x: Array, codes: Array) -> Array:
    """`x @ codes.T`, with `x` rounded to an int16."""
    codes, inputs = optimization_barrier((codes, jnp.rint(x).astype(jnp.int16)))
    codes, inputs = codes.astype(jnp.int32), inputs.astype(jnp.int32)
    if len(x) == 1:
        return inputs @ codes.T
    # Several sums in one reduction share each load of the codes.
    together = next(n for n in range(_ROWS_AT_ONCE, 0, -1) if len(x) % n == 0)
    terms = [codes[:, None] * rows for rows in jnp.split(inputs, together)]
    sums = jax.lax.reduce(terms, [0] * together, lambda a, b: list(map(jnp.add, a, b)), [2])
    return jnp.concatenate(sums, 1).T


def _by_level(x: Array) -> Array:
    """`[N, in]` -> `[N, level of a word, word]`."""
    # [N, half of a byte, word of a group, byte of a word, group]
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), 2, 2, 4, -1)
    return x.transpose(0, 3, 1, 2, 4).reshape(len(x), 8, -1)


def _in_units(weight: Int8, x: Array, largest: int) -> tuple[Array, Array, Array]:
    """`units`, `scale` and `offset`, such that the product is `units @ steps.T * scale + offset`.

    Each row is as large as it can be, with no unit over `largest` and no sum past an int32.
    """

    def gather(a: list[Array], b: list[Array]) -> list[Array]:
        return [jnp.maximum(a[0], b[0]), a[1] + b[1], a[2] + b[2]]

    stretched = x * weight.spread
    parts = [abs(stretched), abs(stretched), x * weight.centre]
    peak, total, offset = (y[:, None] for y in jax.lax.reduce(parts, [0.0] * 3, gather, [1]))
    unit = jnp.maximum(peak / largest, total / 2**24).clip(min=1e-30)
    return stretched / unit, unit * weight.scale, offset


@jax.jit
def _in_words(codes: Array, low: Array, high: Array) -> dict[str, Array]:
    outer = codes.shape[:-2]
    quads = codes.reshape(*outer, 2, 4, -1).astype(jnp.int32)
    words = sum(quads[..., byte, :] << 8 * byte for byte in range(4))
    parts = {"words": words, "lows": low.repeat(2, -2), "highs": high.repeat(2, -2)}
    return {name: jnp.reshape(part, (*outer, -1)) for name, part in parts.items()}
