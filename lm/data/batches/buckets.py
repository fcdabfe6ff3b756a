"""Batches of sequences of similar length, in so few shapes that compilation is bounded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.errors import require

SHORTEST_BUCKET = 16


class Padded(NamedTuple):
    tokens: np.ndarray  # [B, T]
    mask: np.ndarray  # [B, T], False on the padding, which follows each row's tokens.

    @property
    def positions(self) -> np.ndarray:
        return np.where(self.mask, np.arange(self.mask.shape[1], dtype=np.int32), -1)


def pad(sequences: Sequence[np.ndarray], rows: int = 0, length: int = 0) -> Padded:
    """At least `rows` x `length`, and just large enough for `sequences` otherwise."""
    lengths = np.zeros(max(rows, len(sequences)), int)
    lengths[: len(sequences)] = [len(sequence) for sequence in sequences]
    mask = np.arange(max(length, lengths.max())) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(sequences)
    return Padded(tokens, mask)


def bucket_length(length: int, longest: int | None = None) -> int:
    """The next power of two, or `longest` if that is nearer than the power after."""
    size = max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())
    return longest if longest is not None and longest < 2 * size else size


def cache_length(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, ...: every step pays for an unused slot."""
    size = bucket_length(length)
    return size * 3 // 4 if size > 32 and length <= size * 3 // 4 else size


def bucket_rows(count: int, most: int) -> int:
    """The rows of a batch for `count` sequences: a power of two or `most`, and at least one."""
    return max(min(1 << (count - 1).bit_length(), most), 1)


def buckets(
    sequences: Sequence[np.ndarray], budget: int, longest: int | None = None
) -> Iterator[tuple[list[int], Padded]]:
    """Each sequence once, with its index, in batches of one shape per bucket.

    A batch holds at most `budget` tokens, padding included, or else one row.
    """
    members: dict[int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        require(
            longest is None or len(sequence) <= longest,
            f"Sequence {index} has {len(sequence)} tokens, and the limit is {longest}.",
        )
        members.setdefault(bucket_length(len(sequence), longest), []).append(index)
    for length, indices in sorted(members.items()):
        rows = max(budget // length, 1)
        for first in range(0, len(indices), rows):
            chosen = indices[first : first + rows]
            yield chosen, pad([sequences[index] for index in chosen], rows, length)


def tight_batches(lengths: Sequence[int], budget: int) -> Iterator[tuple[list[int], int, int]]:
    """The indices of each batch, longest first, and the rows and width to pad it to.

    A new shape is a new compilation, so one is kept until its padding adds up to a whole batch.
    """
    order = np.argsort(np.negative(lengths), kind="stable").tolist()
    first, width, wasted = 0, 0, budget
    while first < len(order):
        if wasted >= budget:
            longest = max(lengths[order[first]], 1)
            step = 1 << max(longest.bit_length() - 4, 0)  # Eight widths to each doubling.
            width, wasted = -(-longest // step) * step, 0
        rows = bucket_rows(len(order), budget // width)
        indices = order[first : first + rows]
        yield indices, rows, width
        first += rows
        wasted += sum(width - lengths[index] for index in indices)
