"""From sources and targets to an encoder-decoder's batches."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import SHORTEST_BUCKET, Padded, bucket_rows
from lm.data.batches.examples import ExampleBatches, bucket_boundaries, padded_rows
from lm.data.batches.windows import TokenBatch
from lm.text import Tokenizer
from lm.text.wrappers import sides

_BATCHES_PER_SHAPE = 8  # Compiling a search takes about as long as running it on so many.
_MOST_SHAPES = 6


class ParallelBatch(NamedTuple):
    """One pair to a row. Positions are -1 on padding."""

    source: np.ndarray  # [B, S]
    source_positions: np.ndarray  # [B, S]
    inputs: np.ndarray  # [B, T]
    targets: np.ndarray  # [B, T]
    positions: np.ndarray  # [B, T]

    @classmethod
    def of(cls, sources: Padded, targets: Padded) -> "ParallelBatch":
        """Each of the `targets` begins with the decoder's start token."""
        return cls(sources.tokens, sources.positions, *TokenBatch.of(targets))


@dataclasses.dataclass(frozen=True)
class PairFormat:
    """How a model reads its two sides, in training and ever after."""

    tokenizer: Tokenizer
    decoder_prompt: Sequence[int]  # The start token, and any that every target begins with.
    prefix: str = ""  # Put before each source, as in "summarize: ".

    @functools.cached_property
    def sides(self) -> tuple[Tokenizer, Tokenizer]:
        return sides(self.tokenizer)

    def source(self, text: str) -> np.ndarray:
        return self.sides[0].framed(self.prefix + text)

    def target(self, text: str) -> np.ndarray:
        ids = self.sides[1].encode(text)
        return np.array([*self.decoder_prompt, *ids, self.tokenizer.eos_id], np.int32)


def parallel_batches(
    sources: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    batch_size: int,
    tokens: int,
    seed: int = 0,
    shapes: int = 4,
) -> ExampleBatches:
    """Pairs grouped by their longer side, which has about `tokens` in a batch, padding included."""
    sizes = np.array([list(map(len, sources)), [len(target) - 1 for target in targets]])
    lengths = sizes.max(0)

    @functools.cache
    def widths(length: int) -> list[int]:
        """A summary is not padded to the length of its article."""
        return list(sizes[:, lengths <= length].max(1).tolist())

    def collate(indices: np.ndarray, length: int) -> ParallelBatch:
        source, target = widths(length)
        return ParallelBatch.of(
            padded_rows(sources, indices, source), padded_rows(targets, indices, target + 1)
        )

    return ExampleBatches(lengths, collate, batch_size, tokens, seed, shapes)


def bucket_by_length(
    lengths: Mapping[int, int], budget: int, longest: int
) -> Iterator[tuple[list[int], int, int]]:
    """The keys of each batch, and the rows and width to pad it to, of about `budget` tokens.

    Neighbours in length go together. A shape is added only if it saves more than it costs.
    """
    if not lengths:
        return
    keys = np.array(sorted(lengths, key=lengths.__getitem__))
    sizes = np.array([lengths[key] for key in keys])
    sizes = np.minimum(-(-sizes // SHORTEST_BUCKET) * SHORTEST_BUCKET, longest)

    def padded(count: int) -> np.ndarray:
        edges = np.array(bucket_boundaries(sizes, count))
        return edges[np.searchsorted(edges, sizes)]

    choices = map(padded, range(1, _MOST_SHAPES + 1))
    widths = min(choices, key=lambda w: w.sum() + len(set(w)) * _BATCHES_PER_SHAPE * budget)
    for width in np.unique(widths).tolist():
        members = keys[widths == width].tolist()
        rows = bucket_rows(len(members), budget // width)
        for first in range(0, len(members), rows):
            yield members[first : first + rows], rows, width
