"""A question beside each of the overlapping windows of its context (Devlin et al., 2019)."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import pad
from lm.errors import require
from lm.text import Tokenizer
from lm.text.offsets import Locator

_NOTHING = np.zeros(0, np.int32)


class SpanBatch(NamedTuple):
    tokens: np.ndarray  # [B, T]
    positions: np.ndarray  # [B, T], -1 on padding.
    allowed: np.ndarray  # [B, T]: the context's tokens, and the first, which stands for no answer.
    inputs: Mapping[str, np.ndarray]  # For the network too, by keyword.
    targets: np.ndarray  # [B, 2]: the answer's first and last token. -1 in a row of padding.


class Window(NamedTuple):
    tokens: np.ndarray  # [T]
    first: int  # Where the context's part begins.
    spans: np.ndarray  # [C, 2]: the characters of each token of that part.
    skipped: int  # The context's tokens before it.

    @property
    def filled(self) -> np.ndarray:
        """`[C]`: whether an answer may begin or end with each."""
        return self.spans[:, 1] > self.spans[:, 0]


class Windowing:
    """`segments` is how many an encoder tells apart: the question, the context, and those of the
    context's tokens that the question has too.
    """

    def __init__(self, tokenizer: Tokenizer, segments: int):
        self._frame, self._segments = tokenizer.pair_frame, segments
        self.locate = functools.lru_cache(256)(Locator(tokenizer))
        self._unknown = tokenizer.unk_id

    def least_size(self, question: str) -> int:
        """Of a window that leaves a quarter of itself to the context."""
        return (len(self.locate(question).ids) + sum(map(len, self._frame[:3]))) * 4 // 3 + 2

    def windows(self, question: str, context: str, size: int, place: str) -> list[Window]:
        """Neighbours share a third of `size` tokens. The question is never cut."""
        require(
            size >= (least := self.least_size(question)),
            f"{place} is too long: it needs a window of {least:,} tokens, and the model's has "
            f"{size:,}. Shorten the question or, in training, raise data.context.",
        )
        before, between, after, _ = self._frame
        lead = np.array([*before, *self.locate(question).ids, *between], np.int32)
        (ids, spans), room = self.locate(context), size - len(lead) - len(after)
        overlap = min(size // 3, room // 2)
        return [
            Window(np.r_[lead, ids[part], after].astype(np.int32), len(lead), spans[part], start)
            for start in range(0, max(len(ids) - overlap, min(len(ids), 1)), room - overlap)
            for part in [slice(start, start + room)]
        ]

    def batch(self, windows: Sequence[Window | None], length: int) -> SpanBatch:
        """With no answers. None is a row of padding."""
        rows = pad([window.tokens if window else _NOTHING for window in windows], length=length)
        allowed, marks = np.zeros_like(rows.mask), np.zeros_like(rows.tokens)
        for row, window in enumerate(windows):
            if window:
                tokens, first, spans, _ = window
                allowed[row, first : first + len(spans)] = window.filled
                marks[row, first : len(tokens)] = 1
                if self._segments > 2:
                    matches = np.isin(tokens, tokens[:first]) & (tokens != self._unknown)
                    marks[row, : len(tokens)] += matches & allowed[row, : len(tokens)]
        allowed[:, 0] = True
        inputs = {"segments": marks} if self._segments > 1 else {}
        targets = np.full((len(windows), 2), -1, np.int32)
        return SpanBatch(rows.tokens, rows.positions, allowed, inputs, targets)
