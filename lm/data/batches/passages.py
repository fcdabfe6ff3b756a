"""Texts as a network reads them. One that is too long comes in several passages."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.errors import require
from lm.text import Tokenizer

_log = logging.getLogger(__name__)


class Passages(NamedTuple):
    tokens: list[np.ndarray]  # Each within the tokenizer's frame.
    owners: np.ndarray  # The index of each one's text.

    @property
    def lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.tokens)))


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
