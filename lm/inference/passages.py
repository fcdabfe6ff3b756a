"""A network with a head that labels texts of any length."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lm.data.batches.buckets import buckets
from lm.data.batches.texts import cut_passages
from lm.models import Headed
from lm.models.running import apply
from lm.text import Tokenizer

BATCH_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class NeuralClassifier:
    labels: Sequence[str]
    network: Headed = dataclasses.field(repr=False)
    params: Any = dataclasses.field(repr=False)
    tokenizer: Tokenizer
    context: int
    parameters: int

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`[N, K]`. Those of a text that is longer than the context are its passages' mean."""
        passages = cut_passages(texts, self.tokenizer, self.context)
        totals = np.zeros((len(texts), getattr(self.network.head, "outputs", len(self.labels))))
        for rows, batch in buckets(passages.tokens, BATCH_TOKENS, self.context):
            found = self._apply(self.params, batch.tokens, batch.positions)
            np.add.at(totals, passages.owners[rows], np.asarray(found)[: len(rows)])
        return totals / np.bincount(passages.owners)[:, None]

    @functools.cached_property
    def _apply(self) -> Any:
        return jax.jit(functools.partial(apply, self.network))
