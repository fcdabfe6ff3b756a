"""From sources and targets to an encoder-decoder's batches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.data.buckets import Padded
from lm.data.examples import ExampleBatches, padded_rows
from lm.text import Tokenizer
from lm.text.two_sided import sides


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
        inputs = Padded(targets.tokens[:, :-1], targets.mask[:, 1:])
        predicted = targets.tokens[:, 1:]
        return cls(sources.tokens, sources.positions, inputs.tokens, predicted, inputs.positions)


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

    def collate(indices: np.ndarray, length: int, _: tuple[int, ...]) -> ParallelBatch:
        source, target = widths(length)
        return ParallelBatch.of(
            padded_rows(sources, indices, source), padded_rows(targets, indices, target + 1)
        )

    return ExampleBatches(lengths, collate, batch_size, tokens, seed, shapes)
