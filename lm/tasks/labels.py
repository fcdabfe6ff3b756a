"""Predicting a text's label, labels or number, or the tag of each word."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from lm.data.batches.texts import LabelBatch
from lm.errors import require
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.classification import f1_counts
from lm.metrics.mean import Mean
from lm.metrics.thresholds import SHIFTS, BestF1, BestShift
from lm.models import CRFHead, Headed
from lm.models.crf import Chain
from lm.models.likelihood import Predictions, target_logprobs


@dataclasses.dataclass(frozen=True)
class _OfTexts:
    model: Headed

    def init(self, key: Array, batch: LabelBatch) -> tuple[Any, None]:
        return self.model.init(key, batch.tokens, batch.positions)["params"], None

    def _predictions(self, params: Any, batch: LabelBatch, key: Array | None) -> Predictions:
        logits = forward(self.model, params, key, batch.tokens, batch.positions, **batch.inputs)
        return Predictions(
            logits, jnp.asarray(batch.labels), jnp.asarray(batch.positions)[:, 0] >= 0
        )


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Classify(_OfTexts):
    """Cross-entropy per row, and the share of rows that are labelled wrongly.

    Validation gives macro F1 too: given each label's `rarity`, at the best thresholds.
    """

    rarity: tuple[float, ...] = ()
    better: ClassVar = {"loss": "lower", "error": "lower", "f1": "higher"}

    def guess(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[Predictions, None]:
        return self._predictions(params, batch, key), None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        predictions, _ = self.guess(params, carry, batch, key)
        logits, targets, real = predictions
        wrong = logits.argmax(1) != targets
        metrics = {"loss": predictions.cross_entropy(), "error": predictions.mean(1.0 * wrong)}
        if key is None:
            labels = jnp.arange(logits.shape[1])
            guesses = _shifted(logits, self.rarity).argmax(-1, keepdims=True) == labels
            metrics |= _f1(targets[:, None] == labels, guesses, real)
        return metrics, None


@accepts_weights
@dataclasses.dataclass(frozen=True)
class MarkLabels(_OfTexts):
    """Binary cross-entropy, summed over a row's labels. Validation is as that of `Classify`."""

    rarity: tuple[float, ...] = ()
    better: ClassVar = {"loss": "lower", "f1": "higher"}

    def init(self, key: Array, batch: LabelBatch) -> tuple[Any, None]:
        params, _ = super().init(key, batch)
        output = params["head"].get("output", {})
        if self.rarity and "bias" in output:  # Or the first steps would go to learning the priors.
            output["bias"] -= jnp.asarray(self.rarity, output["bias"].dtype)
        return params, None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        logits, truth, real = predictions = self._predictions(params, batch, key)
        metrics = {
            "loss": predictions.mean(optax.sigmoid_binary_cross_entropy(logits, truth).sum(1))
        }
        if key is None:
            metrics |= _f1(truth > 0, _shifted(logits, self.rarity) > 0, real)
        return metrics, None


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Regress(_OfTexts):
    """The squared error per row, of targets that have a variance of 1."""

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: LabelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        outputs, targets, _ = predictions = self._predictions(params, batch, key)
        return {"loss": predictions.mean(jnp.square(outputs - targets).sum(1))}, None


def _shifted(logits: Array, rarity: tuple[float, ...]) -> Array:
    """`[B, K]` -> `[S, B, K]`, for each of `SHIFTS`, or for none if no label is rare."""
    return logits + np.outer(SHIFTS, rarity)[:, None] if any(rarity) else logits[None]


def _f1(truth: Array, guesses: Array, real: Array) -> dict[str, Mean]:
    counts = jnp.sum(f1_counts(truth, guesses), 1, where=real[:, None])
    rows = jnp.sum(real, dtype=jnp.float32)
    tuned = {"tuned_shift": BestShift(counts, rows)} if len(counts) > 1 else {}
    return {"f1": BestF1(counts, rows), **tuned}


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
