"""Whole texts as an encoder reads them: framed, cut into passages, or in pairs."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.errors import require, warn_once
from lm.text import Tokenizer

_log = logging.getLogger(__name__)


def frame_texts(tokenizer: Tokenizer, texts: Iterable[str], longest: int) -> list[np.ndarray]:
    """Each text's framed ids. One of over `longest` loses its last words, and that is reported."""
    before, after = map(len, tokenizer.frame)
    require(longest > before + after, f"data.context must be above {before + after}.")
    framed = [tokenizer.framed(text) for text in texts]
    if cut := sum(len(ids) > longest for ids in framed):
        warn_once(
            f"{cut:,} of {len(framed):,} texts have over {longest} tokens (data.context), and the "
            "model reads only that many of each. To have all read, split them."
        )
    return [np.delete(ids, slice(longest - after, len(ids) - after)) for ids in framed]


class Passages(NamedTuple):
    tokens: list[np.ndarray]  # Each within the tokenizer's frame.
    owners: np.ndarray  # The index of each one's text.

    @property
    def lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.tokens)))

    def batches(
        self, labels: np.ndarray, batch_size: int, seed: int = 0, shapes: int = 1
    ) -> ExampleBatches:
        """Of `LabelBatch`es. Each passage is an example, with the label of its text."""

        def collate(indices: np.ndarray, length: int) -> LabelBatch:
            rows = padded_rows(self.tokens, indices, length)
            own = np.where(indices >= 0, labels[self.owners[indices]], -1)
            return LabelBatch(rows.tokens, rows.positions, own)

        return ExampleBatches(self.lengths, collate, batch_size, seed=seed, shapes=shapes)


class LabelBatch(NamedTuple):
    tokens: np.ndarray  # [B, T]
    positions: np.ndarray  # [B, T], -1 on padding.
    labels: np.ndarray  # [B], -1 for padding and for a label that the model lacks.


def cut_passages(texts: Sequence[str], tokenizer: Tokenizer, context: int) -> Passages:
    """As few passages as will hold each text, of about equal length."""
    before, after = tokenizer.frame
    room = context - len(before) - len(after)
    require(room >= 1, f"data.context must be at least {context - room + 1}, not {context}.")
    tokens, counts = [], []
    for whole in map(tokenizer.framed, texts):
        ids = whole[len(before) : len(whole) - len(after)]
        parts = np.array_split(ids, -(-len(ids) // room)) if len(ids) > room else [ids]
        tokens += [np.array([*before, *part, *after], np.int32) for part in parts]
        counts.append(len(parts))
    if long := sum(count > 1 for count in counts):
        _log.info(
            "%d of %d texts have more than the %d tokens of data.context. Each is read whole, in "
            "passages.",
            *(long, len(texts), context),
        )
    return Passages(tokens, np.repeat(np.arange(len(texts)), counts))


class PairBatch(NamedTuple):
    tokens: np.ndarray  # [B, 2, T]
    positions: np.ndarray  # [B, 2, T], -1 on padding.
    texts: np.ndarray  # [B, 2] a number that equal texts share, and -1 in a row of padding.


def pair_batches(
    pairs: Sequence[tuple[str, str]],
    tokenizer: Tokenizer,
    batch_size: int,
    context: int,
    seed: int = 0,
) -> ExampleBatches:
    numbers: dict[str, int] = {}
    texts = np.array([[numbers.setdefault(text, len(numbers)) for text in pair] for pair in pairs])
    sequences = frame_texts(tokenizer, numbers, context)

    def collate(indices: np.ndarray, length: int) -> PairBatch:
        chosen = np.where(indices[:, None] >= 0, texts[indices], -1).astype(np.int32)
        padded, shape = padded_rows(sequences, chosen.ravel(), length), (len(indices), 2, length)
        return PairBatch(padded.tokens.reshape(shape), padded.positions.reshape(shape), chosen)

    lengths = np.array(list(map(len, sequences)))[texts].max(1)
    # A pair is told apart only from those of its own shape, so a shape needs many.
    shapes = min(max(len(pairs) // (10 * batch_size), 1), 3)
    return ExampleBatches(lengths, collate, batch_size, seed=seed, shapes=shapes)
