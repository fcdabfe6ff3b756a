"""Recurrent mixers. Their state stays in float32, whatever the precision of the products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import UserError, require, require_choice
from lm.layers.context import Context, State, fresh
from lm.layers.device import kernel_tangent
from lm.layers.pointwise import dense, drop
from lm.layers.weights import accepts_weights, full, matrix, times

ATTENTIONS = ("additive", "dot", "none")

Cells = tuple[Array, ...]  # Each [B, H]. The first is the output.
Cell = Callable[[Array, Cells], Cells]  # The gates' inputs and the old cells -> the new ones.


def _steps(
    cell: Cell, drive: Array, kernel: Array, state: Cells, marks: tuple[Array, Array]
) -> tuple[Cells, Array]:
    """`drive` is `[T, B, G]`, and `marks` say which tokens start a document and which are real.

    Gives the last state, and the first cell after each token, `[T, B, H]`.
    """

    @jax.checkpoint  # Recomputing the gates is quicker than stacking a dozen arrays of them.
    def update(total: Array, old: Cells, starts: Array, real: Array) -> Cells:
        new = cell(total, tuple(jnp.where(starts, 0.0, part) for part in old))
        return tuple(jnp.where(real, *pair) for pair in zip(new, old, strict=True))

    def step(old: Cells, inputs: tuple[Array, ...]) -> tuple[Cells, Array]:
        drive_t, starts, real = inputs
        fed = jnp.where(starts, 0.0, old[0]).astype(kernel.dtype) @ kernel
        new = update((drive_t + fed).astype(jnp.float32), old, starts, real)
        return new, new[0]

    return jax.lax.scan(step, state, (drive, *marks))


_recur = jax.custom_jvp(_steps, nondiff_argnums=(0,))


@_recur.defjvp
def _recur_tangent(cell: Cell, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A change of the kernel acts as one of the drive, so its gradient is one product, not T."""
    drive, kernel, state, marks = primals
    d_drive, d_kernel, d_state, _ = tangents
    result, tangent = jax.linearize(lambda x, s: _steps(cell, x, kernel, s, marks), drive, state)
    fed = jnp.where(marks[0], 0.0, jnp.concatenate([state[0][None], result[1][:-1]]))
    d_fed = kernel_tangent(fed.reshape(-1, len(kernel)).astype(kernel.dtype), d_kernel)
    return result, tangent(d_drive + d_fed.reshape(drive.shape), d_state)


class _Recurrent(nn.Module):
    hidden: int = 0  # 0: the width of the input.
    weight_dropout: float = 0.0  # Of the recurrent weights, once per batch (Merity et al., 2018).

    def _zeros(self, batch: int, width: int) -> Array:
        require(self.hidden >= 0, f"The hidden size cannot be negative, and is {self.hidden}.")
        return jnp.zeros((batch, self.hidden or width))

    def _scan(
        self,
        x: Array,
        state: Cells,
        ctx: Context,
        gates: int,
        cell: Cell,
    ) -> tuple[Array, Cells]:
        hidden = state[0].shape[-1]
        # One large matmul here is faster than T small ones inside the scan.
        drive = dense(x.swapaxes(0, 1), gates * hidden, "input")
        kernel = matrix(self, "recurrent", nn.initializers.orthogonal(), (hidden, gates * hidden))
        kernel = drop(full(kernel), self.weight_dropout, ctx.train).astype(x.dtype)
        marks = ctx.starts.T[..., None], ctx.real.T[..., None]
        state, h = _recur(cell, drive, kernel, state, marks)
        return h.swapaxes(0, 1).astype(x.dtype), state


@accepts_weights
class RNN(_Recurrent):
    """Elman (1990). State: `(h,)`."""

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Cells:
        return (self._zeros(batch, width),)

    @nn.compact
    def __call__(self, x: Array, state: Cells, ctx: Context) -> tuple[Array, Cells]:
        return self._scan(x, state, ctx, 1, lambda total, _: (jnp.tanh(total),))


@accepts_weights
class LSTM(_Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). State: `(h, c)`."""

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Cells:
        return self._zeros(batch, width), self._zeros(batch, width)

    @nn.compact
    def __call__(self, x: Array, state: Cells, ctx: Context) -> tuple[Array, Cells]:
        return self._scan(x, state, ctx, 4, lstm_cell)


def lstm_cell(total: Array, old: Cells) -> Cells:
    """The four gates' inputs, `[B, 4H]`, and `(h, c)` -> the next `(h, c)`."""
    i, f, g, o = jnp.split(total, 4, -1)
    c = nn.sigmoid(f) * old[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


@accepts_weights
class Bidirectional(nn.Module):
    """Two copies of a causal mixer, one reading each way, with their outputs side by side."""

    mixer: nn.Module = LSTM()

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        return ()

    @nn.compact
    def __call__(self, x: Array, state: State, ctx: Context) -> tuple[Array, State]:
        require(not ctx.causal, "A bidirectional mixer sees later tokens. Use it in an Encoder.")

        def read(name: str, x: Array, positions: Array) -> Array:
            mixer = fresh(self.mixer).clone(parent=self, name=name)
            empty = mixer.init_state(len(x), x.shape[-1], 0, x.dtype)
            return mixer(x, empty, ctx.replace(positions=positions, causal=True))[0]

        backward = read("backward", x[:, ::-1], from_the_end(ctx)[:, ::-1])[:, ::-1]
        return jnp.concatenate([read("forward", x, ctx.positions), backward], -1), state


def from_the_end(ctx: Context) -> Array:
    """Positions that count back from each document's last token."""
    documents = jnp.cumsum(ctx.starts, 1)
    rows = jnp.arange(len(documents))[:, None]
    last = jnp.zeros((len(documents), documents.shape[1] + 1), int)
    last = last.at[rows, documents].max(ctx.positions)[rows, documents]
    return jnp.where(ctx.real, last - ctx.positions, -1)


class _Source(NamedTuple):
    keys: Array | None  # [B, S, D]
    values: Array  # [B, S, D]
    mask: Array  # [B, S]

    def weights(self, scores: Array | float) -> Array:
        """`[B, S]`. The floor is not -inf: a row of padding sees nothing, and would be NaN."""
        return nn.softmax(jnp.where(self.mask, scores, jnp.finfo(jnp.float32).min))

    def read(self, weights: Array) -> Array:
        return jnp.sum(weights[..., None] * self.values, 1)


@accepts_weights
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
