"""Predicting the label of a text, or the tag of each word."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lm.data.batches.texts import LabelBatch
from lm.errors import require
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import CRFHead, Headed
from lm.models.crf import Chain
from lm.models.likelihood import Predictions, target_logprobs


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


class TagBatch(NamedTuple):
    """Each is `[B, T]`. A row holds several sentences."""

    tokens: np.ndarray
    positions: np.ndarray
    words: np.ndarray  # Whether a word's tag is read off here.
    tags: np.ndarray  # -1 where none is, or where the word has none.


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Tag:
    """Negative log-likelihood per word, under a softmax or, with a `CRFHead`, a CRF."""

    model: Headed
    better: ClassVar = {"loss": "lower", "error": "lower"}

    def init(self, key: Array, batch: TagBatch) -> tuple[Any, None]:
        scores, variables = self.model.init_with_output(key, batch.tokens, batch.positions)
        require(
            jax.tree.leaves(scores)[0].shape[:2] == batch.tags.shape,
            "A tagger needs a vector for each token. Take the Downsample out of the model.",
        )
        return variables["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: TagBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        scores = forward(self.model, params, key, batch.tokens, batch.positions)
        known = batch.tags >= 0
        count = jnp.sum(known, dtype=jnp.float32)
        if isinstance(self.model.head, CRFHead):
            chain = Chain(scores[0], scores[1], jnp.asarray(batch.words), _firsts(batch))
            logprob = chain.log_likelihood(jnp.asarray(batch.tags)).sum()
            predicted = chain.viterbi() if key is None else None
        else:
            logprob = jnp.sum(target_logprobs(scores, jnp.maximum(batch.tags, 0)), where=known)
            predicted = scores.argmax(-1) if key is None else None
        metrics = {"loss": Mean(-logprob, count)}
        if predicted is not None:
            metrics["error"] = Mean(jnp.sum(predicted != batch.tags, where=known), count)
        return metrics, None


def _firsts(batch: TagBatch) -> Array:
    """Whether a token is that of its sentence's first word."""
    sentences = jnp.where(batch.words, jnp.cumsum(batch.positions == 0, 1), 0)
    return sentences > jnp.pad(jax.lax.cummax(sentences, 1), ((0, 0), (1, 0)))[:, :-1]
