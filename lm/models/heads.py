"""What turns a network's vectors into an answer about a text, or about each of its tokens."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.errors import require_choice
from lm.layers import timeline
from lm.layers.device import look_up_in_rows
from lm.layers.pointwise import activate, dense, drop, normalize
from lm.layers.weights import Matrix, accepts_weights, times_transposed

POOLINGS = ("sum", "mean", "max", "attention", "first", "last")
GAIN = 10  # Transitions learn this much faster. At a fine-tuning rate they would hardly move.


@accepts_weights
class Headed(nn.Module):
    """A head on anything that can `read` tokens, such as an `Encoder` or a `Decoder`."""

    body: nn.Module
    head: nn.Module

    def __call__(
        self,
        tokens: Array,
        positions: Array,
        train: bool = False,
        only: Array | None = None,
        unpooled: Array | None = None,
        **inputs: Any,
    ) -> Array:
        """The head sees each row's vectors at the indices `only`, `[B, K]`, or else all of them.

        A head that pools several leaves out the first `unpooled`, `[B]` or `[]`.
        """
        x, positions, *_ = self.body.read(tokens, positions, train=train, **inputs)
        real = positions >= 0
        if unpooled is not None and self.head.pooling != "last":
            real = positions >= jnp.asarray(unpooled)[..., None]
        if only is not None:
            x, real = look_up_in_rows(x, only), jnp.take_along_axis(real, only, 1)
        return self.head(x, real, train, self.body.get_variable("params", "embedding"))


@accepts_weights
class SentenceHead(nn.Module):
    """`[B, T, D]`, one text to a row -> float32 `[B, outputs]`, or `[B, D]` with no outputs."""

    outputs: int = 0
    pooling: str = "mean"
    activation: str = ""  # With one, a hidden layer follows the pooling.
    dropout: float = 0.0
    unit_length: bool = False
    hidden_bias: bool = True
    hidden_norm: bool = False  # LayerNorm ends the hidden layer.
    norm_bias: bool = True
    norm_epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix | None) -> Array:
        x = _hidden(self, self._pool(x.astype(jnp.float32), real))
        if self.outputs:
            x = dense(drop(x, self.dropout, train), self.outputs, "output")
        if self.unit_length:  # The floor keeps the gradient finite in a row of padding.
            x /= jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))
        return x

    @nn.nowrap
    def _pool(self, x: Array, real: Array) -> Array:
        require_choice("pooling", self.pooling, POOLINGS)
        count, inside = real.sum(1, keepdims=True), real[..., None]
        if self.pooling == "first":
            return x[:, 0]
        if self.pooling == "last":
            return timeline.take(x, jnp.maximum(count - 1, 0), unique=True)[:, 0]
        if self.pooling == "max":
            return jnp.where(count > 0, jnp.where(inside, x, jnp.finfo(x.dtype).min).max(1), 0)
        if self.pooling == "attention":
            scores = x @ self.param("query", nn.initializers.zeros, x.shape[-1:])
            x *= nn.softmax(jnp.where(real, scores, jnp.finfo(x.dtype).min))[..., None]
        total = jnp.where(inside, x, 0).sum(1)
        return total / jnp.maximum(count, 1) if self.pooling == "mean" else total


@accepts_weights
class TokenHead(nn.Module):
    """`[B, T, D]` -> float32 `[B, T, outputs]`."""

    outputs: int = 0
    dropout: float = 0.0
    activation: str = ""  # With one, it has a hidden layer, as `SentenceHead` does.
    hidden_bias: bool = True
    hidden_norm: bool = False
    norm_bias: bool = True
    norm_epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix | None) -> Array:
        x = drop(_hidden(self, x), self.dropout, train).astype(jnp.float32)
        # Not zeros: a body that is being tuned would collapse while the head grows from them.
        return dense(x, self.outputs, "output")


@accepts_weights
class SpanHead(TokenHead):
    """For each token, the logits that an answer starts and that it ends there."""

    outputs: int = 2
    marks_matches: bool = False  # The body's third segment marks the question's tokens in a text.


@accepts_weights
class VocabularyHead(nn.Module):
    """`[B, T, D]` -> float32 `[B, T, V]`, through the body's own table (Devlin et al., 2019)."""

    activation: str = "gelu"
    norm_epsilon: float = 1e-5
    hidden_bias: bool = True
    hidden_norm: bool = True
    norm_bias: bool = True

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix) -> Array:
        x = _hidden(self, x)
        logits = times_transposed(x.reshape(-1, x.shape[-1]), table)
        logits += self.param("output_bias", nn.initializers.zeros, logits.shape[-1:])
        return logits.reshape(*x.shape[:-1], -1)


@accepts_weights
class CRFHead(TokenHead):
    """A conditional random field (Lafferty et al., 2001). `[B, T, D]` -> a `Chain`'s scores."""

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix | None) -> Any:
        transitions = self.param("transitions", nn.initializers.zeros, (self.outputs,) * 2)
        return super().__call__(x, real, train, table), GAIN * transitions


def _hidden(head: SentenceHead | TokenHead | VocabularyHead, x: Array) -> Array:
    if not head.activation:
        return x
    x = activate(head.activation, dense(x, x.shape[-1], "hidden", head.hidden_bias))
    kind = "layer" if head.hidden_norm else "none"
    return normalize(kind, x, "norm", head.norm_bias, head.norm_epsilon)
