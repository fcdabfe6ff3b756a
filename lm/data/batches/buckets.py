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
