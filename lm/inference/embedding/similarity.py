"""How well the cosines of a model's vectors agree with people's judgements."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from lm.data.formats.files import Source, shown
from lm.data.text_pairs import TextPair, read_text_pairs
from lm.errors import require
from lm.metrics.scores import PerExample, Scores

_log = logging.getLogger(__name__)


class Embedder(Protocol):
    """Gives each text a vector."""

    @property
    def name(self) -> str: ...

    @property
    def parameters(self) -> int: ...

    @property
    def digest(self) -> str:
        """A hash of all that the vectors depend on."""

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """float32 `[N, D]`. A text of which the model knows nothing gets zeros."""


@dataclasses.dataclass(frozen=True)
class Agreement(Scores):
    spearman: float
    pearson: float
    examples: int  # The pairs that were scored.
    skipped: int  # Those with a word or a text that has no vector.
    parameters: int
    oov: int = 0  # The tokens that a network's tokenizer does not know.


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays so, and has a cosine of 0 with all."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def cosines(model: Embedder, pairs: Sequence[TextPair]) -> np.ndarray:
    """`[N]`, with NaN for a pair in which a text has no vector."""
    texts = [pair.first for pair in pairs] + [pair.second for pair in pairs]
    first, second = np.split(unit_length(model.embed(texts)), 2)
    return np.where(first.any(1) & second.any(1), np.sum(first * second, 1), np.nan)


def evaluate_similarity(model: Embedder, data: Source, text_field: str = "") -> Agreement:
    """Correlates cosines with the scores of pairs, such as STS-B's or WordSim-353's."""
    from scipy import stats  # Slow to import.

    pairs = read_text_pairs(data, text_field, scored=True)
    tokenizer, texts = getattr(model, "tokenizer", None), (t for pair in pairs for t in pair[:2])
    oov = tokenizer.count_unknown(texts, shown(data)) if tokenizer else 0
    ours = cosines(model, pairs)
    known = ~np.isnan(ours)
    ours, theirs = ours[known], np.array([pair.score for pair in pairs])[known]
    require(
        len(set(theirs)) > 1,
        f"{model.name} has vectors for {len(ours)} of the {len(pairs)} pair(s) in {data}, and a "
        "correlation needs two with different scores. Give more pairs.",
    )
    if not known.all():
        _log.warning("Leaving out %d pair(s) with a word that has no vector.", np.sum(~known))
    spearman, pearson = (float(r(ours, theirs)[0]) for r in (stats.spearmanr, stats.pearsonr))
    scores = Agreement(spearman, pearson, len(ours), len(pairs) - len(ours), model.parameters, oov)
    ranks, scored = map(stats.rankdata, (ours, theirs)), np.packbits(known).tobytes().hex()
    return scores.with_examples(
        spearman=PerExample.correlation(*ranks, digest=scored, unit="pairs"),
        pearson=PerExample.correlation(ours, theirs, digest=scored, unit="pairs"),
    )
