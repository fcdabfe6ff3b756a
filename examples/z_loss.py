"""A task of your own: next-token prediction with PaLM's z-loss, which keeps the logits small.

lm train --config=examples/z_loss.py --config.data.train=book.txt --config.task.weight=0.001
"""

import dataclasses
from typing import Any

import jax
from jax import Array
from ml_collections import ConfigDict

import lm
from lm.config import spec
from lm.data import TokenBatch
from lm.metrics import Mean
from lm.tasks import NextToken


@dataclasses.dataclass(frozen=True)
class ZLoss(NextToken):
    weight: float = 1e-4

    def loss(
        self, params: Any, carry: Any, batch: TokenBatch, key: Array | None
    ) -> tuple[dict[str, Mean], Any]:
        predictions, carry = self.guess(params, carry, batch, key)
        penalty = jax.nn.logsumexp(predictions.logits, -1) ** 2  # [N]
        loss = predictions.mean(predictions.losses() + self.weight * penalty)
        return {"loss": loss, "nll": predictions.cross_entropy()}, carry


def get_config() -> ConfigDict:
    config = lm.load_config("text")
    config.task = spec(ZLoss)
    config.train.best_by = "nll"
    return config
