"""Predicting the label of a text."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from lm.data.batches.texts import LabelBatch
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Headed
from lm.models.likelihood import Predictions


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Classify:
    """Cross-entropy per row, and the share of rows that are labelled wrongly."""

    model: Headed
    better: ClassVar = {"loss": "lower", "error": "lower"}

    def init(self, key: Array, batch: LabelBatch) -> tuple[Any, None]:
        return self.model.init(key, batch.tokens, batch.positions)["params"], None

    def guess(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[Predictions, None]:
        logits = forward(self.model, params, key, batch.tokens, batch.positions, **batch.inputs)
        real = jnp.asarray(batch.positions)[:, 0] >= 0
        return Predictions(logits, jnp.asarray(batch.labels), real), None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        predictions, _ = self.guess(params, carry, batch, key)
        wrong = predictions.logits.argmax(1) != predictions.targets
        return {"loss": predictions.cross_entropy(), "error": predictions.mean(1.0 * wrong)}, None
