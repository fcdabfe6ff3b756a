"""What turns a network's vectors into an answer about a text, or about each of its tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.errors import require_choice
from lm.layers import timeline
from lm.layers.device import look_up_in_rows
from lm.layers.pointwise import activate, dense, drop, normalize
from lm.layers.weights import Matrix, accepts_weights, times_transposed

POOLINGS = ("sum", "mean", "max", "attention", "first", "last")
IMPOSSIBLE = -1e9  # Not -inf, whose gradients are NaN.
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

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix | None) -> Array:
        x = self._pool(x.astype(jnp.float32), real)
        if self.activation:
            x = activate(self.activation, dense(x, x.shape[-1], "hidden"))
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

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix | None) -> Array:
        x = drop(x, self.dropout, train).astype(jnp.float32)
        # Not zeros: a body that is being tuned would collapse while the head grows from them.
        return dense(x, self.outputs, "output")


@accepts_weights
class VocabularyHead(nn.Module):
    """`[B, T, D]` -> float32 `[B, T, V]`, through the body's own table (Devlin et al., 2019)."""

    activation: str = "gelu"
    norm_epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, real: Array, train: bool, table: Matrix) -> Array:
        x = activate(self.activation, dense(x, x.shape[-1], "hidden"))
        x = normalize("layer", x, "norm", epsilon=self.norm_epsilon)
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


class Chain(NamedTuple):
    """A path gives each word a tag, and scores the sum of its emissions and transitions.

    There are no scores for a first or last tag: the network sees both ends, and can emit them.
    """

    emissions: Array  # [B, T, K]
    transitions: Array  # [K, K], from a tag to the next.
    words: Array  # [B, T]. The chain passes over what is False: padding, and a word's other pieces.
    firsts: Array  # [B, T], the first word of each sentence. No transition leads to it.

    def log_partition(self) -> Array:
        """The log of the summed exponentials of all paths' scores, `[B]`."""
        top = jax.lax.stop_gradient(self.transitions.max())
        weights = jnp.exp(self.transitions - top)

        # `belief` is normalised, so the sum over the previous tag is a plain matrix product.
        def step(belief: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            emission, is_word, is_first = inputs
            entering = jnp.log(jnp.matmul(belief, weights, precision="highest")) + top
            scores = emission + jnp.where(is_first, 0, entering)
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            return jnp.where(is_word, jnp.exp(scores - total), belief), jnp.where(is_word, total, 0)

        uniform = jnp.full_like(self.emissions[:, 0], 1 / len(weights))
        return jax.lax.scan(step, uniform, self._by_time())[1].sum((0, 2))

    def log_likelihood(self, tags: Array) -> Array:
        """Of `tags`, `[B, T]` -> `[B]`. Where a tag is negative it is unknown, and summed over."""
        fits = (tags[..., None] < 0) | (tags[..., None] == jnp.arange(len(self.transitions)))
        given = self._replace(emissions=jnp.where(fits, self.emissions, IMPOSSIBLE))
        return given.log_partition() - self.log_partition()

    def marginals(self) -> Array:
        """Each tag's probability at each word, `[B, T, K]`: the gradient of the log-partition."""
        return jax.grad(lambda e: self._replace(emissions=e).log_partition().sum())(self.emissions)

    def viterbi(self) -> Array:
        """The best path, `[B, T]`."""

        def forward(best: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            emission, is_word, is_first = inputs
            scores = best[:, :, None] + jnp.where(is_first[..., None], 0, self.transitions)
            came_from = jnp.where(is_word, scores.argmax(1), jnp.arange(best.shape[1]))
            return jnp.where(is_word, scores.max(1) + emission, best), came_from

        def backward(tag: Array, came_from: Array) -> tuple[Array, Array]:
            return came_from[jnp.arange(len(tag)), tag], tag

        best, pointers = jax.lax.scan(
            forward, jnp.zeros_like(self.emissions[:, 0]), self._by_time()
        )
        return jax.lax.scan(backward, best.argmax(1), pointers, reverse=True)[1].T

    def _by_time(self) -> tuple[Array, Array, Array]:
        return self.emissions.swapaxes(0, 1), self.words.T[..., None], self.firsts.T[..., None]
