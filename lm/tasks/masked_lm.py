"""Predicting hidden tokens from both sides (Devlin et al., 2019)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from lm.data.batches.masked import MaskedBatch
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Headed
from lm.models.likelihood import target_logprobs


@accepts_weights
@dataclasses.dataclass(frozen=True)
class MaskedTokens:
    """Cross-entropy per chosen token. The output layer is computed for those alone."""

    model: Headed

    def init(self, key: Array, batch: MaskedBatch) -> tuple[Any, None]:
        variables = self.model.init(key, batch.tokens, batch.positions, only=batch.places)
        return variables["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: MaskedBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        logits = forward(self.model, params, key, batch.tokens, batch.positions, only=batch.places)
        chosen = batch.targets >= 0
        logprobs = target_logprobs(logits, jnp.maximum(batch.targets, 0))
        loss = Mean(-jnp.sum(logprobs, where=chosen), jnp.sum(chosen, dtype=jnp.float32))
        return {"loss": loss}, None
