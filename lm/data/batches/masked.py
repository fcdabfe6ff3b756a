"""Batches for a masked language model, with BERT's corruption drawn afresh for each."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import pad
from lm.data.batches.examples import ExampleBatches, document_batches
from lm.data.store import TokenStore
from lm.errors import require
from lm.text import Tokenizer

MASKED, REPLACED = 0.8, 0.1  # Of the chosen tokens. The rest stay as they are.

_STREAM = 1  # Keeps these draws apart from those that order the documents.


class MaskedBatch(NamedTuple):
    tokens: np.ndarray  # [B, T] a framed text in each row, corrupted.
    positions: np.ndarray  # [B, T], -1 on padding.
    places: np.ndarray  # [B, K] the indices of the chosen tokens.
    targets: np.ndarray  # [B, K] what stood there, and -1 where a row has fewer than K.


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedBatches:
    """Endless batches, of which every `len(self)` are an epoch. A long text comes in pieces."""

    store: TokenStore
    tokenizer: Tokenizer
    batch_size: int  # Rows of `context` tokens. Shorter rows come in a multiple of it.
    context: int  # With the frame.
    rate: float = 0.15
    seed: int = 0
    shapes: int = 3  # How many lengths the rows are padded to.

    def __post_init__(self) -> None:
        require(0 < self.rate <= 1, "data.mask_rate must be above 0 and at most 1.")
        require(
            self.context > self._frame_length,
            f"data.context must be above {self._frame_length}, to leave room for some text.",
        )

    def __len__(self) -> int:
        return len(self._pieces)

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self._pieces.rows_in(cursor, shuffle)

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> MaskedBatch:
        _, ids, positions = self._pieces.batch(cursor, shuffle, rows)
        is_text = (positions >= 0) & (ids != self.tokenizer.eos_id)
        # Drawn for all rows, so that no row depends on which others a host asks for.
        rng = np.random.default_rng([self.seed, shuffle, cursor, _STREAM])
        every_row, most = self.rows_in(cursor, shuffle), math.ceil(self.rate * ids.shape[1])
        order = np.where(is_text, rng.random((every_row, ids.shape[1]))[rows], 2).argsort(1)
        # Rounding at random keeps the rate exact in short texts too.
        counts = (self.rate * is_text.sum(1) + rng.random(every_row)[rows]).astype(int)
        fates = rng.random((every_row, most))[rows]
        others = rng.choice(self._ordinary, (every_row, most))[rows]

        places, chosen = order[:, :most], np.arange(most) < counts[:, None]
        targets = np.take_along_axis(ids, places, 1)
        shown = np.where(fates < MASKED, self.tokenizer.mask_id or 0, others)
        shown = np.where(chosen & (fates < MASKED + REPLACED), shown, targets)
        np.put_along_axis(ids, places, shown, 1)

        before, after = self.tokenizer.frame
        texts = [np.concatenate([before, a[b], after]) for a, b in zip(ids, is_text, strict=True)]
        framed = pad(texts, length=ids.shape[1] + self._frame_length)
        places = (places + len(before)).astype(np.int32)
        return MaskedBatch(framed.tokens, framed.positions, places, np.where(chosen, targets, -1))

    @property
    def _frame_length(self) -> int:
        return sum(map(len, self.tokenizer.frame))

    @functools.cached_property
    def _pieces(self) -> ExampleBatches:
        room = self.context - self._frame_length
        pieces = document_batches(self.store, 0, self.batch_size, room, self.seed)
        return dataclasses.replace(pieces, shapes=self.shapes)

    @functools.cached_property
    def _ordinary(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.tokenizer.vocab_size), list(self.tokenizer.special_ids))
