"""The sums and the best path of a linear-chain conditional random field."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

IMPOSSIBLE = -1e9  # Not -inf, whose gradients are NaN.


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
