"""How well a model's confidence in its next token matches its accuracy, and tempering it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.data import Corpus
from lm.data.batches.buckets import pad
from lm.data.formats.files import Source
from lm.errors import require
from lm.inference.protocol import Array, LanguageModel, State, extensible, for_generation, walk
from lm.inference.sliding import longest_prompt, unlimited
from lm.inference.text_model import TextModel
from lm.metrics import fit_temperature, reliability
from lm.metrics.calibration import Reliability, temper

STRETCH = 128  # Tokens that are predicted in a row.
HISTORY = 256  # Tokens read before a stretch, or the model's context if that is more.
_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Tempered(LanguageModel):
    """`model` with its log-probabilities divided by `temperature`, and normalised again."""

    model: LanguageModel
    temperature: float

    def __post_init__(self) -> None:
        require(
            0 < self.temperature < math.inf,
            f"The temperature must be above 0, not {self.temperature}.",
        )

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def context(self) -> int | None:
        return self.model.context

    @property
    def window(self) -> int | None:
        return longest_prompt(self.model)

    def strided(self, stride: int) -> "Tempered":
        return Tempered(unlimited(self.model, stride), self.temperature)

    def for_generation(self) -> "Tempered":
        return Tempered(for_generation(self.model), self.temperature)

    def score(self, tokens: Array, mask: Array) -> np.ndarray:
        """Slower than the model's own, since each token needs its whole distribution."""
        tokens, mask = np.where(mask, tokens, 0), np.asarray(mask)
        scores, used = np.zeros(mask[:, 1:].shape), np.flatnonzero(mask[:, 1:].any(1))
        if len(used):
            longest = mask.sum(1).max()
            steps = walk(self, tokens[used, :longest], 1, max(tokens.shape[1] - 1, 1))
            for position, logprobs in steps:
                scores[used, position - 1] = logprobs[np.arange(len(used)), tokens[used, position]]
        return np.where(mask[:, 1:], scores, 0)

    def empty(self, rows: int, capacity: int) -> State:
        return extensible(self.model).empty(rows, capacity)

    def extend(
        self, state: State, tokens: Array, mask: Array, each: bool = False
    ) -> tuple[np.ndarray, State]:
        logprobs, state = extensible(self.model).extend(state, tokens, mask, each)
        return temper(np.asarray(logprobs), self.temperature), state


@dataclasses.dataclass(frozen=True)
class Measured:
    loss: float  # In nats per token.
    reliability: Reliability


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A temperature fitted on `fit_tokens` tokens, and what it does to `tokens` others."""

    temperature: float
    fit_tokens: int
    tokens: int
    before: Measured
    after: Measured


class _Stretch(NamedTuple):
    given: int  # How many of `tokens` are only history.
    tokens: np.ndarray

    @property
    def targets(self) -> int:
        return len(self.tokens) - self.given


def tempered(model: TextModel, temperature: float) -> TextModel:
    return dataclasses.replace(model, model=Tempered(model.model, temperature))


def calibrate(
    model: TextModel,
    data: Corpus | Source,
    fit_on: Corpus | Source | None = None,
    max_tokens: int = 20_000,
    bins: int = 15,
    stride: int = 0,
    seed: int = 0,
) -> Calibration:
    """Fits a temperature on `fit_on`, and measures the model on `data` without it and with it.

    With no `fit_on`, the first half of `data` is for the fit and the second for the figures.
    Each of the two is a random sample of stretches of text, with at most `max_tokens` in all.
    """
    require(max_tokens >= 1, f"max_tokens must be 1 or more, not {max_tokens}.")
    require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
    corpus = model.corpus(data)
    testing = _stretches(model, corpus)
    if fit_on is None:
        fitting, testing = testing[: len(testing) // 2], testing[len(testing) // 2 :]
    else:
        other = model.corpus(fit_on)
        require(
            other.summary.digest != corpus.summary.digest,
            f"{other} and {corpus} hold the same text, which would flatter the temperature. Fit "
            "it on other text, or name none and half is held out.",
        )
        fitting = _stretches(model, other)
    require(
        fitting and testing,
        f"{corpus} is too short both to fit a temperature and to test it. Give more text, or "
        "another text to fit it on.",
    )
    rng, reader = np.random.default_rng(seed), unlimited(model.model, stride)
    testing, fitting = _sample(testing, max_tokens, rng), _sample(fitting, max_tokens, rng)
    temperature = fit_temperature(lambda: _predictions(reader, fitting))
    before, after = [], []
    for logprobs, targets in _predictions(reader, testing):
        before.append(_outcomes(logprobs, targets))
        after.append(_outcomes(temper(logprobs, temperature), targets))
    return Calibration(
        temperature,
        fit_tokens=sum(stretch.targets for stretch in fitting),
        tokens=sum(stretch.targets for stretch in testing),
        before=_measure(before, bins),
        after=_measure(after, bins),
    )


def _stretches(model: TextModel, corpus: Corpus) -> list[_Stretch]:
    """Each token once. Cut up like this, one long document can be read in many rows at a time."""
    history = max(HISTORY, model.model.context or 0)
    return [
        _Stretch(min(read, history) + 1, ids[max(read - history, 0) : read + 1 + STRETCH])
        for ids in model.documents(corpus)
        for read in range(0, len(ids) - 1, STRETCH)
    ]


def _sample(stretches: list[_Stretch], budget: int, rng: np.random.Generator) -> list[_Stretch]:
    chosen = []
    for index in rng.permutation(len(stretches)):
        given, tokens = stretches[index]
        chosen.append(_Stretch(given, tokens[: given + budget]))
        budget -= chosen[-1].targets
        if not budget:
            break
    return chosen


def _predictions(
    model: LanguageModel, stretches: Sequence[_Stretch]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of log-probabilities `[B, V]` and true tokens `[B]`, in no particular order."""
    # Rows with as much history as each other fill a sliding window at the same step.
    ordered = sorted(stretches, key=lambda stretch: (stretch.given, stretch.targets))
    for given, group in itertools.groupby(ordered, key=lambda stretch: stretch.given):
        rows = [stretch.tokens for stretch in group]
        for first in range(0, len(rows), _ROWS):
            tokens, mask = pad(rows[first : first + _ROWS])
            for position, logprobs in walk(model, tokens, given, given + STRETCH):
                real = mask[:, position]
                yield logprobs[real], tokens[real, position]


def _outcomes(logprobs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`[3, B]`: the loss, the probability of the likeliest token, and whether that was right."""
    loss = -logprobs[np.arange(len(targets)), targets]
    return np.array([loss, np.exp(logprobs.max(1)), logprobs.argmax(1) == targets], np.float64)


def _measure(outcomes: list[np.ndarray], bins: int) -> Measured:
    loss, confidence, correct = np.concatenate(outcomes, axis=1)
    return Measured(float(loss.mean()), reliability(confidence, correct, bins))
