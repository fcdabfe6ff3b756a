"""Word vectors by negative sampling (Mikolov et al., 2013)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm.data.batches.word2vec import WordBatch
from lm.errors import require, require_choice
from lm.layers.device import look_up
from lm.metrics.mean import Mean

METHODS = ("skipgram", "cbow")


@dataclasses.dataclass(frozen=True)
class Word2Vec:
    """Tells a word from noise, given one neighbour (`skipgram`) or the mean of them all (`cbow`).

    The loss is per predicted word. It is word2vec's in expectation, but a row's words share their
    noise, so that both terms are matrix products (Ji et al., 2016).
    """

    vocab_size: int
    method: str = "skipgram"
    width: int = 100
    negatives: int = 5  # For each true word. The shared noise is weighted to count as this many.

    def __post_init__(self) -> None:
        require_choice("model.method", self.method, METHODS)
        for name in ("width", "negatives"):
            value = getattr(self, name)
            require(value >= 1, f"model.{name} must be at least 1, not {value}.")

    def init(self, key: Array, batch: WordBatch) -> tuple[Any, None]:
        shape, bound = (self.vocab_size, self.width), 1 / self.width
        table = jax.random.uniform(key, shape, minval=-bound, maxval=bound)
        return {"embedding": table, "output_embedding": jnp.zeros(shape)}, None

    def loss(
        self, params: Any, carry: None, batch: WordBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        near = _neighbours(batch)  # [B, T, T]
        count = near.sum(-1)  # [B, T]
        inputs = look_up(params["embedding"], batch.words)  # [B, T, D]
        both = look_up(params["output_embedding"], jnp.concatenate([batch.words, batch.noise], 1))
        outputs, noise = jnp.split(both, [inputs.shape[1]], 1)  # One lookup has one gradient.
        if self.method == "cbow":
            inputs = (near / jnp.maximum(count, 1)[..., None]) @ inputs
            count = jnp.minimum(count, 1)
            true = count * jax.nn.softplus(-jnp.sum(inputs * outputs, -1))
        else:
            true = near * jax.nn.softplus(-inputs @ outputs.mT)
        false = self.negatives * count * jax.nn.softplus(inputs @ noise.mT).mean(-1)
        return {"loss": Mean(true.sum() + false.sum(), count.sum())}, None


def _neighbours(batch: WordBatch) -> Array:
    """`[B, T, T]`: 1 where word `j` is in the window of word `i`."""
    index = jnp.arange(batch.words.shape[1])
    distance = jnp.abs(index[:, None] - index)
    own, other = batch.documents[:, :, None], batch.documents[:, None, :]
    within = (distance > 0) & (distance <= batch.reach[..., None])
    return (within & (own == other) & (own >= 0)).astype(jnp.float32)
