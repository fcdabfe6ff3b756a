"""Pointing at the first and the last token of an answer."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from lm.data.batches.answers import SpanBatch
from lm.errors import require
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Headed
from lm.models.likelihood import Predictions


@accepts_weights
@dataclasses.dataclass(frozen=True)
class ExtractSpan:
    """Cross-entropy over a window's tokens, and the share of wrong guesses, for both ends."""

    model: Headed
    better: ClassVar = {"loss": "lower", "error": "lower"}

    def init(self, key: Array, batch: SpanBatch) -> tuple[Any, None]:
        logits, variables = self.model.init_with_output(key, batch.tokens, batch.positions)
        require(
            logits.shape[:2] == batch.tokens.shape,
            "A span extractor needs a vector for each token. Take the Downsample out of the model.",
        )
        return variables["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: SpanBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        logits = forward(self.model, params, key, batch.tokens, batch.positions, **batch.inputs)
        logits = jnp.where(batch.allowed[:, None], logits.swapaxes(1, 2), -1e9)  # [B, 2, T]
        targets = jnp.asarray(batch.targets)
        ends = Predictions(logits, jnp.maximum(targets, 0), targets >= 0)
        wrong = logits.argmax(-1) != targets
        return {"loss": ends.cross_entropy(), "error": ends.mean(1.0 * wrong)}, None
