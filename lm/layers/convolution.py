"""Mixers that read a fixed window of tokens: the past, or both sides if not causal."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import require
from lm.layers import timeline
from lm.layers.context import Context
from lm.layers.pointwise import activate, dense
from lm.layers.weights import accepts_weights


class History(NamedTuple):
    inputs: Array  # [B, C, D]
    positions: Array  # [B, C]


@accepts_weights
class Convolution(nn.Module):
    """A gated convolution (Dauphin et al., 2017), or a plain linear one."""

    size: int = 4
    dilation: int = 1
    gated: bool = True

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> History:
        return _no_history(batch, width, self.size, self.dilation, dtype)

    @nn.compact
    def __call__(self, x: Array, state: History, ctx: Context) -> tuple[Array, History]:
        window, state = _windows(x, state, ctx, self.size, self.dilation)
        y = dense(window, x.shape[-1], "filter")
        return y * nn.sigmoid(dense(window, x.shape[-1], "gate")) if self.gated else y, state


@accepts_weights
class Window(nn.Module):
    """One hidden layer over the last `size` tokens, side by side (Bengio et al., 2003)."""

    size: int = 4
    hidden: int = 0  # 0: the width of the input.
    activation: str = "tanh"

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> History:
        require(self.hidden >= 0, f"The hidden size cannot be negative, and is {self.hidden}.")
        return _no_history(batch, width, self.size, 1, dtype)

    @nn.compact
    def __call__(self, x: Array, state: History, ctx: Context) -> tuple[Array, History]:
        window, state = _windows(x, state, ctx, self.size, 1)
        return activate(self.activation, dense(window, self.hidden or x.shape[-1], "hidden")), state


def _no_history(batch: int, width: int, size: int, dilation: int, dtype: DTypeLike) -> History:
    require(size > 0, f"A window's size must be at least 1, not {size}.")
    require(dilation > 0, f"The dilation must be at least 1, not {dilation}.")
    shape = (batch, (size - 1) * dilation)
    return History(jnp.zeros((*shape, width), dtype), jnp.full(shape, -1, jnp.int32))


def _windows(
    x: Array, history: History, ctx: Context, size: int, dilation: int
) -> tuple[Array, History]:
    """`[B, T, D]` -> `[B, T, size * D]`, earliest first, with zeros outside the document."""
    length = x.shape[1]
    chunk, restore = timeline.close_gaps(History(x, ctx.positions), ctx.real)
    line, history = timeline.extend(history, chunk, ctx.real)
    ahead = 0 if ctx.causal else size // 2 * dilation
    inputs = jnp.pad(line.inputs, ((0, 0), (0, ahead), (0, 0)))
    positions = jnp.pad(line.positions, ((0, 0), (0, ahead)), constant_values=-1)
    taps = []
    for tap in range(size):
        span = slice(ahead + tap * dilation, ahead + tap * dilation + length)
        expected = chunk.positions + ahead - (size - 1 - tap) * dilation
        inside = (positions[:, span] == expected) & (expected >= 0)
        taps.append(jnp.where(inside[..., None], inputs[:, span], 0))
    return restore(jnp.concatenate(taps, -1)), history
