"""Lets a model with a limited context read text of any length."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import bucket_length, buckets, pad
from lm.errors import require
from lm.inference.protocol import (
    Array,
    LanguageModel,
    State,
    extensible,
    for_generation,
    put_rows,
    take_rows,
    token_by_token,
)

TOKEN_BUDGET = 2048


class Composite(LanguageModel):
    """A `LanguageModel` of unlimited context that is made of others, and batches for them."""

    context = None

    @abc.abstractmethod
    def score_each(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`score` for sequences of any lengths, with no padding in or out."""

    @abc.abstractmethod
    def strided(self, stride: int) -> LanguageModel:
        """The same model, with each window inside it moving by `stride`."""

    def score(self, tokens: Array, mask: Array) -> np.ndarray:
        rows = _rows(tokens, mask)
        result = np.zeros((len(rows), np.shape(tokens)[1] - 1))
        for row, scores in zip(result, self.score_each(rows), strict=True):
            row[: len(scores)] = scores
        return result


class _Window(NamedTuple):
    inner: State
    tokens: np.ndarray  # [B, size]
    mask: np.ndarray  # [B, size]


@dataclasses.dataclass(frozen=True)
class Sliding(Composite):
    """`model` behind a window of `size` tokens, which moves on by `stride` whenever it is full.

    Each token is predicted once, from more than `size - stride` tokens or from all that there are.
    """

    model: LanguageModel
    size: int
    stride: int

    def __post_init__(self) -> None:
        require(
            1 <= self.stride <= self.size,
            f"The stride must be from 1 to the context of {self.size}, not {self.stride}.",
        )

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    def strided(self, stride: int) -> "Sliding":
        return dataclasses.replace(self, stride=stride)

    def for_generation(self) -> "Sliding":
        return dataclasses.replace(self, model=for_generation(self.model))

    def score_each(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        places = [
            (index, first)
            for index, sequence in enumerate(sequences)
            for first in range(0, self.first(len(sequence) - 1) + 1, self.stride)
        ]
        windows = [sequences[index][first : first + self.size + 1] for index, first in places]
        results = [np.zeros(max(len(sequence) - 1, 0)) for sequence in sequences]
        scored = _score_in_buckets(self.model, windows, self.size + 1)
        for (index, first), scores in zip(places, scored, strict=True):
            repeated = self.size - self.stride if first else 0
            results[index][first + repeated : first + len(scores)] = scores[repeated:]
        return results

    @property
    def window(self) -> int:
        return self.size

    def empty(self, rows: int, capacity: int) -> _Window:
        inner = extensible(self.model).empty(rows, self.size)
        return _Window(inner, *pad([np.zeros(0, np.int32)], rows, self.size))

    def extend(
        self, state: _Window, tokens: Array, mask: Array, each: bool = False
    ) -> tuple[Array, State]:
        model, tokens, mask = extensible(self.model), np.asarray(tokens), np.asarray(mask)
        rows = _rows(np.hstack([state.tokens, tokens]), np.hstack([state.mask, mask]))
        fits = max(map(len, rows)) <= self.size
        if fits and (each or state.mask.any()):
            logprobs, inner = model.extend(state.inner, tokens, mask, each)
            return logprobs, _Window(inner, *pad(rows, length=self.size))
        if each:
            return token_by_token(self, state, tokens, mask)
        # The windows are read afresh. Short ones cost little, and share a few shapes.
        window = pad([row[self.first(len(row)) :] for row in rows], length=self.size)
        idle = np.flatnonzero(~mask.any(1))
        if len(idle) == len(rows):
            return np.zeros((len(rows), self.vocab_size)), state
        used = bucket_length(int(window.mask.sum(1).max()), self.size)
        logprobs, inner = model.start(window.tokens[:, :used], window.mask[:, :used], self.size)
        if len(idle):
            idle = np.resize(idle, len(rows))  # One shape, however many there are.
            inner = put_rows(inner, idle, take_rows(state.inner, idle))
        return logprobs, _Window(inner, *window)

    def first(self, length: int) -> int:
        """Where the window begins that predicts the token after `length` others."""
        return -(-max(length - self.size, 0) // self.stride) * self.stride


def unlimited(model: LanguageModel, stride: int = 0) -> LanguageModel:
    """`model`, sliding if it must. The default stride is half its context."""
    require(stride >= 0, f"The stride must be 1 or more, or 0 for the default, not {stride}.")
    if model.context is None:
        return model.strided(stride) if stride and hasattr(model, "strided") else model
    return Sliding(model, model.context, stride or max(model.context // 2, 1))


def longest_prompt(model: LanguageModel) -> int | None:
    """The most tokens that `model` reads with none left out, by itself or by a window inside it."""
    return getattr(model, "window", model.context)


def in_view(model: LanguageModel, ids: np.ndarray) -> np.ndarray:
    """The end of `ids` from which `unlimited(model)` predicts the next token."""
    window = unlimited(model)
    return ids[window.first(len(ids)) :] if model.context and isinstance(window, Sliding) else ids


def score_sequences(
    model: LanguageModel, sequences: Sequence[np.ndarray], stride: int = 0
) -> list[np.ndarray]:
    """For each sequence, the log-probability of every token after its first, in float64."""
    model = unlimited(model, stride)
    if isinstance(model, Composite):
        return model.score_each(sequences)
    return _score_in_buckets(model, sequences, None)


def _score_in_buckets(
    model: LanguageModel, sequences: Sequence[np.ndarray], longest: int | None
) -> list[np.ndarray]:
    results = {}
    for indices, batch in buckets(sequences, TOKEN_BUDGET, longest):
        scores = np.asarray(model.score(*batch), np.float64)
        for index, row in zip(indices, scores, strict=False):
            results[index] = row[: max(len(sequences[index]) - 1, 0)]
    return [results[index] for index in range(len(sequences))]


def _rows(tokens: Array, mask: Array) -> list[np.ndarray]:
    return [row[real] for row, real in zip(np.asarray(tokens), np.asarray(mask), strict=True)]
