"""Predicting the head of each word, and its relation to it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lm.errors import require
from lm.layers.device import masked
from lm.layers.losses import forward, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Headed
from lm.models.likelihood import target_logprobs


class TreeBatch(NamedTuple):
    """Each is `[B, T]`, and a row holds several sentences. A word is read at one of its tokens.

    All but the first two are -1 at other tokens, and where the answer is not known.
    """

    tokens: np.ndarray
    positions: np.ndarray
    words: np.ndarray  # Their numbers, which count on through a sentence.
    sentences: np.ndarray
    heads: np.ndarray  # Indices in the row. The root's is its own.
    relations: np.ndarray
    tags: np.ndarray
    features: np.ndarray


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Parse:
    """Cross-entropy per word: of its head, of its relation to its true head, and of its tags.

    `error` is the share of words whose likeliest head or relation is wrong.
    """

    model: Headed
    tagging: float = 0.5  # The weight of the part of speech, and that of the features.
    better: ClassVar = {"loss": "lower", "error": "lower", "head_error": "lower"}

    def init(self, key: Array, batch: TreeBatch) -> tuple[Any, None]:
        require(self.tagging >= 0, f"task.tagging must be 0 or more, not {self.tagging}.")
        (words, _), variables = self.model.init_with_output(key, batch.tokens, batch.positions)
        require(
            words.head.shape[:2] == batch.heads.shape,
            "A parser needs a vector for each token. Take the Downsample out of the model.",
        )
        return variables["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: TreeBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        words, kernel = forward(self.model, params, key, batch.tokens, batch.positions)
        sentences, heads = jnp.asarray(batch.sentences), jnp.asarray(batch.heads)
        together = sentences[..., None] == sentences[:, None]
        arcs = masked(words.arcs(jnp.asarray(batch.words)), together)
        relations = words.relations(heads, kernel)

        def cross_entropy(logits: Array, targets: Any) -> Array:
            logprobs = target_logprobs(logits.astype(jnp.float32), jnp.maximum(targets, 0))
            return -jnp.sum(logprobs, where=targets >= 0)

        tree = cross_entropy(arcs, heads) + cross_entropy(relations, batch.relations)
        tags = cross_entropy(words.tags, batch.tags) + cross_entropy(words.features, batch.features)
        totals = {"loss": tree + self.tagging * tags}
        if key is None:
            astray = arcs.argmax(-1) != heads
            wrong = astray | (relations.argmax(-1) != batch.relations)
            totals["error"] = jnp.sum(wrong, where=heads >= 0)
            totals["head_error"] = jnp.sum(astray, where=heads >= 0)
        count = jnp.sum(heads >= 0, dtype=jnp.float32)
        return {name: Mean(total, count) for name, total in totals.items()}, None
