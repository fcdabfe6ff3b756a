"""Batches for word2vec: thinned stretches of text, each with its own noise words."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from lm.data.batches.windows import TrainingWindows, ValidationWindows
from lm.data.store import TokenStore
from lm.text import Tokenizer

NOISE_POWER = 0.75

_BLOCK = 1 << 22
_STREAM = 1  # Keeps these draws apart from those that order the windows.


class WordBatch(NamedTuple):
    words: np.ndarray  # [B, T] those that subsampling kept, moved to the front.
    documents: np.ndarray  # [B, T] the document's number within the row, and -1 on padding.
    reach: np.ndarray  # [B, T] how far a word's window goes to either side.
    noise: np.ndarray  # [B, K] the negative samples, which a row's words share.


def count_words(store: TokenStore, tokenizer: Tokenizer) -> np.ndarray:
    """How often each token occurs, with 0 for the special ones, such as the unknown word."""
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for start in range(0, len(store), _BLOCK):
        counts += np.bincount(store.read(start, start + _BLOCK), minlength=len(counts))
    counts[list(tokenizer.special_ids)] = 0
    return counts


@dataclasses.dataclass(frozen=True, eq=False)
class WordWindows:
    """The sampling of Mikolov et al. (2013), drawn afresh for each batch of `windows`."""

    windows: TrainingWindows | ValidationWindows
    counts: np.ndarray  # [V]. A token with none is dropped before the windows are measured.
    window: int
    subsample: float  # A word is thinned if its share of the text is well above this. 0: none is.
    noise: int
    seed: int = 0

    @property
    def batch_size(self) -> int:
        return self.windows.batch_size

    def __len__(self) -> int:
        return len(self.windows)  # type: ignore[arg-type]

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self.batch_size

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> WordBatch:
        _, words, positions = self.windows.batch(cursor, shuffle, rows)
        # Drawn for all rows, so that no row depends on which others a host asks for.
        rng = np.random.default_rng([self.seed, shuffle, cursor, _STREAM])
        shape = self.batch_size, words.shape[1]
        kept = (positions >= 0) & (rng.random(shape)[rows] < self._keep[words])
        reach = rng.integers(1, self.window + 1, shape, np.int32)[rows]
        noise = self._noise_below.searchsorted(rng.random((shape[0], self.noise))[rows], "right")

        documents = np.where(kept, np.cumsum(positions == 0, 1, np.int32), -1)
        order = np.argsort(~kept, 1, kind="stable")
        words, documents = (np.take_along_axis(x, order, 1) for x in (words, documents))
        return WordBatch(words, documents, reach, noise.astype(np.int32))

    @functools.cached_property
    def _keep(self) -> np.ndarray:
        """The chance of each word, by the formula of word2vec's code and not of its paper."""
        ratio = (self.subsample or 1.0) * self.counts.sum() / np.maximum(self.counts, 1)
        return np.where(self.counts > 0, np.sqrt(ratio) + ratio, 0)

    @functools.cached_property
    def _noise_below(self) -> np.ndarray:
        cumulative: np.ndarray = np.cumsum(self.counts**NOISE_POWER)
        return cumulative / cumulative[-1]
