"""Span corruption (Raffel et al., 2020): pairs for an encoder-decoder, made from plain text."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lm.data.batches.buckets import pad
from lm.data.batches.parallel import ParallelBatch
from lm.data.batches.windows import TrainingWindows, ValidationWindows
from lm.errors import require

_STREAM = 1  # Keeps these draws apart from those that order the windows.


def span_counts(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """How many of `length` tokens are hidden, and in how many spans."""
    require(0 < rate < 1, f"The corruption rate must be above 0 and below 1, not {rate}.")
    require(mean_span >= 1, f"The mean span must be at least 1 token, not {mean_span}.")
    require(length >= 2, "data.context is too short to hide a span and keep some text.")
    hidden = min(max(round(length * rate), 1), length - 1)
    return hidden, min(max(round(hidden / mean_span), 1), length - hidden)


def corrupt(
    tokens: np.ndarray, hidden: int, sentinels: Sequence[int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`tokens` with a span replaced by each sentinel; and each sentinel followed by its span."""

    def shares(total: int, parts: int) -> np.ndarray:
        cuts = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
        return np.diff([0, *cuts, total])

    # Text and spans take turns. T5's own rule always hides the end; here either end may be hidden.
    kept = shares(len(tokens) - hidden + 2, len(sentinels) + 1)
    kept[[0, -1]] -= 1
    sizes = np.column_stack([kept[:-1], shares(hidden, len(sentinels))])
    *runs, last = np.split(tokens, sizes.cumsum())
    source = [id for s, text in zip(sentinels, runs[0::2], strict=True) for id in (*text, s)]
    target = [id for s, span in zip(sentinels, runs[1::2], strict=True) for id in (s, *span)]
    return np.array([*source, *last], np.int32), np.array(target, np.int32)


@dataclasses.dataclass(frozen=True)
class SpanBatches:
    """Each of the `windows`, corrupted afresh. The counts are fixed, so there is one shape."""

    windows: TrainingWindows | ValidationWindows
    hidden: int
    sentinels: Sequence[int]  # One for each span.
    source_frame: tuple[Sequence[int], Sequence[int]]
    target_frame: tuple[Sequence[int], Sequence[int]]
    seed: int = 0

    @property
    def batch_size(self) -> int:
        return self.windows.batch_size

    def __len__(self) -> int:
        return len(ValidationWindows(self.windows.store, 0, self.batch_size, self.windows.context))

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self.batch_size

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> ParallelBatch:
        _, windows, positions = self.windows.batch(cursor, shuffle, rows)
        sources, targets = [], []
        for row, tokens in zip(rows, windows, strict=True):
            rng = np.random.default_rng([self.seed, shuffle, cursor, row, _STREAM])
            source, target = corrupt(tokens, self.hidden, self.sentinels, rng)
            sources.append(np.array([*self.source_frame[0], *source, *self.source_frame[1]]))
            targets.append(np.array([*self.target_frame[0], *target, *self.target_frame[1]]))
        batch = ParallelBatch.of(pad(sources), pad(targets))
        batch.positions[positions[:, 0] < 0] = -1  # A window beyond the validation text.
        return batch
