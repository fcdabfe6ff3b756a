"""Sentence vectors from pairs, with the rest of the batch as negatives (Henderson et al., 2017)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm.data.batches.texts import PairBatch
from lm.errors import require
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Headed


@accepts_weights
@dataclasses.dataclass(frozen=True)
class InBatchNegatives:
    """The cross-entropy of finding each text's partner, in both directions.

    The negatives are the whole global batch, on however many devices it lies. A microbatch would
    see only its own.
    """

    model: Headed  # Its vectors have unit length.
    temperature: float = 0.05

    def __post_init__(self) -> None:
        require(0 < self.temperature < math.inf, "task.temperature must be above 0.")

    def init(self, key: Array, batch: PairBatch) -> tuple[Any, None]:
        return self.model.init(key, batch.tokens[:, 0], batch.positions[:, 0])["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: PairBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        rows, _, length = batch.tokens.shape
        vectors = forward(
            self.model,
            params,
            key,
            batch.tokens.reshape(2 * rows, length),
            batch.positions.reshape(2 * rows, length),
            unpooled=batch.unpooled.ravel(),
        )
        first, second = jnp.unstack(jnp.reshape(vectors, (rows, 2, -1)), axis=1)
        real = batch.texts[:, 0] >= 0
        # A pair that shares a text with this one, such as another answer to it, is no negative.
        related = (batch.texts[:, None, :, None] == batch.texts[None, :, None, :]).any((2, 3))
        partner = jnp.eye(rows, dtype=bool)
        rivals = partner | (real[:, None] & real & ~related)
        logits = jnp.where(rivals, first @ second.T / self.temperature, -jnp.inf)
        logits = jnp.stack([logits, logits.T])
        losses = -jnp.sum(jax.nn.log_softmax(logits), -1, where=partner)
        wrong = logits.argmax(-1) != jnp.arange(rows)
        count = 2 * jnp.sum(real, dtype=jnp.float32)
        return {
            "loss": Mean(jnp.sum(losses, where=real), count),
            "error": Mean(jnp.sum(wrong & real, dtype=jnp.float32), count),
        }, None
