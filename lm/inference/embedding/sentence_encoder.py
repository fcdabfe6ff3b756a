"""A network that gives each text one vector."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from lm.data.batches.buckets import buckets
from lm.data.batches.texts import frame_texts
from lm.data.formats.files import Source
from lm.inference.embedding.similarity import Agreement, evaluate_similarity
from lm.models import Headed
from lm.models.running import apply
from lm.readable import brief
from lm.text import Tokenizer

BATCH_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceEncoder:
    kind: ClassVar[str] = "sentence_encoder"
    metrics: ClassVar = {"spearman": "higher", "pearson": "higher"}
    __repr__ = brief

    network: Headed  # With a `SentenceHead`.
    params: Any
    tokenizer: Tokenizer
    context: int  # The most tokens that it reads of a text.
    parameters: int
    name: str = "model"
    stored_params: Any = None  # Before any rounding, so that `digest` is alike in any precision.
    commit: str = ""  # Of a model on the Hub.

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """float32 `[N, D]`."""
        distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        sequences = frame_texts(self.tokenizer, distinct, self.context)
        vectors: dict[int, np.ndarray] = {}
        for rows, batch in buckets(sequences, BATCH_TOKENS, self.context):
            found = self._apply(self.params, batch.tokens, batch.positions)
            vectors |= zip(rows, np.asarray(found), strict=False)
        return np.array([vectors[distinct[text]] for text in texts], np.float32)

    def evaluate(self, data: Source, text_field: str = "") -> Agreement:
        """Correlates its cosines with the scores of pairs."""
        return evaluate_similarity(self, data, text_field)

    @functools.cached_property
    def digest(self) -> str:
        reading = self.tokenizer.digest, self.context, self.network.head.pooling
        digest = hashlib.sha256(repr(reading).encode())
        for leaf in jax.tree.leaves(self.stored_params or self.params):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def _apply(self) -> Any:
        return jax.jit(functools.partial(apply, self.network))
