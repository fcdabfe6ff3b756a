"""Predicting a target's next token, given its source."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from lm.data.batches.parallel import ParallelBatch
from lm.errors import require
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import EncoderDecoder
from lm.models.likelihood import target_logprobs


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Translate:
    """Cross-entropy per target token. The metric `nll` is the same without the smoothing."""

    model: EncoderDecoder
    label_smoothing: float = 0.1  # The share of each label that is spread over the vocabulary.

    def __post_init__(self) -> None:
        require(
            0 <= self.label_smoothing < 1,
            f"label_smoothing must be at least 0 and below 1, not {self.label_smoothing}.",
        )

    def init(self, key: Array, batch: ParallelBatch) -> tuple[Any, None]:
        return self.model.init(key, *_given(batch))["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: ParallelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        output = forward(self.model, params, key, *_given(batch))
        real, targets = batch.positions.ravel() >= 0, batch.targets.ravel()
        logits = output.reshape(len(real), -1)
        nll = -target_logprobs(logits, targets)
        # An even label's loss exceeds the true one's by the target's lead over the mean logit.
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        lead = jnp.sum(logits * (is_target - 1 / logits.shape[1]), 1)
        losses = {"loss": nll + self.label_smoothing * lead, "nll": nll}
        count = jnp.sum(real, dtype=jnp.float32)
        return {name: Mean(jnp.sum(x, where=real), count) for name, x in losses.items()}, None


def _given(batch: ParallelBatch) -> tuple[Any, ...]:
    return batch.source, batch.source_positions, batch.inputs, batch.positions
