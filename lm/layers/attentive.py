"""A recurrent decoder that looks at an encoder's output."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import UserError, require, require_choice
from lm.layers.context import Context, State
from lm.layers.pointwise import dense
from lm.layers.recurrent import lstm_cell
from lm.layers.weights import matrix, times

ATTENTIONS = ("additive", "dot", "none")


class _Source(NamedTuple):
    keys: Array | None  # [B, S, D]
    values: Array  # [B, S, D]
    mask: Array  # [B, S]

    def weights(self, scores: Array | float) -> Array:
        """`[B, S]`. The floor is not -inf: a row of padding sees nothing, and would be NaN."""
        return nn.softmax(jnp.where(self.mask, scores, jnp.finfo(jnp.float32).min))

    def read(self, weights: Array) -> Array:
        return jnp.sum(weights[..., None] * self.values, 1)


class AttentiveLSTM(nn.Module):
    """An LSTM whose state picks a glimpse of `ctx.memory`, which is fed into its next step.

    `attention` is "additive" (Bahdanau et al., 2015) or "dot" (Luong et al., 2015, whose order of
    steps this follows). With "none" each glimpse is the memory's mean: one vector for the whole
    source, as in Cho et al. (2014). The output is `h` beside the glimpse. The state is
    `(h, c, glimpse)` and the source, whose keys the first call projects.
    """

    hidden: int = 0  # 0: the width of the input.
    attention: str = "additive"

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        require(self.hidden >= 0, f"The hidden size cannot be negative, and is {self.hidden}.")
        require_choice("attention", self.attention, ATTENTIONS)
        cell = jnp.zeros((batch, self.hidden or width))
        return (cell, cell, jnp.zeros((batch, width))), ()

    @nn.compact
    def __call__(self, x: Array, state: State, ctx: Context) -> tuple[Array, State]:
        cells, source = state[0], state[1] or self._source(ctx, x.dtype)
        hidden, width = cells[0].shape[-1], x.shape[-1]
        drive = dense(x.swapaxes(0, 1), 4 * hidden, "input")
        shape = hidden + width, 4 * hidden
        kernel = matrix(self, "recurrent", nn.initializers.orthogonal(), shape)
        if self.attention != "none":
            to_query = matrix(self, "query", nn.initializers.normal(hidden**-0.5), (hidden, width))
        if self.attention == "additive":
            energy = self.param("energy", nn.initializers.normal(width**-0.5), (width,))
        even = source.weights(0.0)
        first = 0.0, 0.0, source.read(even)

        def look(h: Array) -> tuple[Array, Array]:
            if source.keys is None:
                return even, first[2]
            query = times(h.astype(x.dtype), to_query)[:, None].astype(jnp.float32)
            if self.attention == "additive":
                weights = source.weights(jnp.sum(jnp.tanh(query + source.keys) * energy, -1))
            else:
                weights = source.weights(jnp.sum(query * source.keys, -1) * width**-0.5)
            return weights, source.read(weights)

        def step(old: State, inputs: tuple[Array, ...]) -> tuple[State, tuple[Array, Array]]:
            drive_t, starts, real = inputs
            h, c, glimpse = (jnp.where(starts, *pair) for pair in zip(first, old, strict=True))
            fed = times(jnp.concatenate([h, glimpse], -1).astype(x.dtype), kernel)
            h, c = lstm_cell((drive_t + fed).astype(jnp.float32), (h, c))
            weights, glimpse = look(h)
            new = tuple(jnp.where(real, *pair) for pair in zip((h, c, glimpse), old, strict=True))
            return new, (jnp.concatenate([h, glimpse], -1), weights)

        inputs: tuple[Array, ...] = drive, ctx.starts.T[..., None], ctx.real.T[..., None]
        cells, outputs = jax.lax.scan(step, cells, inputs)
        y, weights = outputs
        self.sow("intermediates", "glimpses", weights.swapaxes(0, 1)[:, None])
        return y.swapaxes(0, 1).astype(x.dtype), (cells, source)

    @nn.nowrap
    def _source(self, ctx: Context, dtype: DTypeLike) -> _Source:
        if ctx.memory is None or ctx.memory_mask is None:
            raise UserError("AttentiveLSTM needs an encoder's output. Use it in an EncoderDecoder.")
        values = ctx.memory.astype(dtype)
        keys = None if self.attention == "none" else dense(values, values.shape[-1], "key")
        return _Source(keys, values, ctx.memory_mask)
