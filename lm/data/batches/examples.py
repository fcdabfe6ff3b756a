"""Batches of separate examples or documents, padded and grouped by length into a few shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lm.data.batches.buckets import Padded, bucket_length, pad
from lm.data.batches.windows import TokenBatch, permute
from lm.data.store import TokenStore
from lm.errors import require

# From the examples' indices, with -1 for a row of padding, and the length to pad to.
Collate = Callable[[np.ndarray, int], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleBatches:
    """Each epoch, of `len(self)` batches, holds every example once. It serves validation too."""

    lengths: np.ndarray  # [N]
    collate: Collate
    batch_size: int
    tokens: int = 0  # A budget: short examples come in the multiple of `batch_size` that fits it.
    seed: int = 0
    shapes: int | Sequence[int] = 3  # The lengths to pad to, or how many. Each is a compilation.
    # If not 0, longer examples have a shape of their own for each doubling, and so few rows that
    # a batch is no larger than a full one of this length, or else just one.
    common: int = 0

    def __post_init__(self) -> None:
        require(len(self.lengths), "There are no examples to make batches of.")
        require(self.batch_size >= 1, f"A batch needs at least 1 row, not {self.batch_size}.")

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self._rows(self._locate(cursor, shuffle)[0])

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> Any:
        length, number, seed = self._locate(cursor, shuffle)
        members = self._members[length]
        # Dealt out like cards, so that no batch is left with just a few examples.
        wanted = number + rows * self._batches(length)
        present, indices = wanted < len(members), np.full(len(rows), -1)
        rng = np.random.default_rng([*seed, length])
        indices[present] = members[permute(wanted[present], len(members), rng)]
        return self.collate(indices, length)

    def _rows(self, length: int) -> int:
        if 0 < self.common < length:
            return max(self.batch_size * self.common // length, 1)
        return self.batch_size * max(self.tokens // (self.batch_size * length), 1)

    def _batches(self, length: int) -> int:
        return -(-len(self._members[length]) // self._rows(length))

    def _locate(self, cursor: int, shuffle: int) -> tuple[int, int, tuple[int, ...]]:
        """A batch's length, its number among those of that length, and its epoch's seed."""
        epoch, index = divmod(cursor, len(self))
        seed = self.seed, shuffle, epoch
        (index,) = permute(np.array([index]), len(self), np.random.default_rng(seed))
        bucket = np.searchsorted(self._firsts, index, "right") - 1
        return list(self._members)[bucket], int(index - self._firsts[bucket]), seed

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *map(self._batches, self._members)])

    @functools.cached_property
    def _members(self) -> dict[int, np.ndarray]:
        lengths, shapes, rare = self.lengths, self.shapes, list[int]()
        while 0 < self.common < (longest := int(lengths.max(initial=0))):
            rare.append(longest)
            lengths = lengths[lengths <= max(longest // 2, self.common)]
        if isinstance(shapes, int):
            shapes = bucket_boundaries(lengths, shapes) if len(lengths) else []
        edges = sorted([*shapes, *rare])
        bucket = np.searchsorted(edges, self.lengths)
        return {edges[i]: np.flatnonzero(bucket == i) for i in np.unique(bucket)}


def bucket_boundaries(lengths: np.ndarray, count: int) -> list[int]:
    """At most `count` lengths to pad to, ascending, that leave the least padding."""
    require(count >= 1, f"Batches need at least 1 shape, not {count}.")
    sizes, counts = np.unique(np.maximum(lengths, 1), return_counts=True)
    within = counts.cumsum()
    # For each size, the cheapest way to hold the examples up to it.
    costs, edges = sizes * within, [[int(size)] for size in sizes]
    for _ in range(count - 1):
        for last in range(len(sizes) - 1, 0, -1):
            split = costs[:last] + sizes[last] * (within[last] - within[:last])
            before = split.argmin()
            costs[last], edges[last] = split[before], [*edges[before], int(sizes[last])]
    return edges[-1]


def padded_rows(sequences: Sequence[np.ndarray], indices: np.ndarray, length: int) -> Padded:
    """For a `Collate`: those of `sequences`, with an empty row for an index of -1."""
    nothing = np.zeros(0, np.int32)
    return pad([sequences[index] if index >= 0 else nothing for index in indices], length=length)


def document_batches(
    store: TokenStore, bos_id: int, batch_size: int, context: int, seed: int = 0
) -> ExampleBatches:
    """Documents of similar length, with at most `batch_size * context` tokens to a batch.

    There is one shape for each power of two up to `context`. A longer document comes in pieces.
    """
    bounds = np.append(store.starts, len(store))
    counts = -(-np.diff(bounds) // context)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(bounds[:-1], counts) + within * context
    stops = np.append(starts[1:], len(store))

    def piece(index: int) -> np.ndarray:
        if index < 0:
            return np.zeros(0, np.int32)
        if within[index]:
            return store.read(starts[index] - 1, stops[index])
        return np.append(bos_id, store.read(starts[index], stops[index]))

    def collate(indices: np.ndarray, length: int) -> TokenBatch:
        return TokenBatch.of(pad(list(map(piece, indices)), length=length + 1))

    shapes = list({bucket_length(size, context) for size in range(1, context + 1)})
    return ExampleBatches(stops - starts, collate, batch_size, batch_size * context, seed, shapes)
