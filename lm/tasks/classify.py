"""Predicting the label of a text."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from lm.data.batches.texts import LabelBatch
from lm.metrics.mean import Mean
from lm.models import Headed
from lm.tasks.forward import forward
from lm.tasks.guesses import Guesses


@dataclasses.dataclass(frozen=True)
class Classify:
    """Cross-entropy per row, and the share of rows that are labelled wrongly."""

    model: Headed

    def init(self, key: Array, batch: LabelBatch) -> tuple[Any, None]:
        return self.model.init(key, batch.tokens, batch.positions)["params"], None

    def guess(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[Guesses, None]:
        logits = forward(self.model, params, key, batch.tokens, batch.positions)
        real = jnp.asarray(batch.positions)[:, 0] >= 0
        return Guesses(logits, jnp.asarray(batch.labels), real), None

    def loss(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        guesses, _ = self.guess(params, carry, batch, key)
        wrong = guesses.logits.argmax(1) != guesses.targets
        return {"loss": guesses.cross_entropy(), "error": guesses.mean(1.0 * wrong)}, None
