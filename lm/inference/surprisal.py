"""A word's probability under a model of subwords, as Pimentel and Meister (2024) derive it.

A token carries the space before it, so a word's tokens say that a word has begun, and not that this
one has ended. The probability that a word ends is therefore moved back, to the word that it ends.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lm.inference.protocol import Array, LanguageModel, extensible
from lm.inference.scoring import score, score_words, token_texts
from lm.inference.sliding import score_sequences, unlimited
from lm.inference.text_model import TextModel

_SPACES = tuple(string.whitespace)
_TEXTS_AT_ONCE = 1024
_PREDICTIONS_AT_ONCE = 512  # Each has a number for every token of the vocabulary.


class WordSurprisal(NamedTuple):
    word: str
    tokens: int
    surprisal: float  # In bits.
    logprob: float  # In nats.
    uncorrected_logprob: float  # The sum over its tokens.


def word_surprisals(
    model: TextModel, texts: str | Iterable[str], stride: int = 0
) -> Iterator[list[WordSurprisal]]:
    """For each text, each word's probability given the words before it."""
    tokenizer, rest = model.tokenizer, iter([texts] if isinstance(texts, str) else texts)
    spelt = token_texts(tokenizer, range(tokenizer.vocab_size))
    ends = np.zeros(model.model.vocab_size, bool)  # The tokens that show a word to have ended.
    ends[: len(spelt)] = [text.startswith(_SPACES) for text in spelt]
    ends[list(tokenizer.special_ids - {tokenizer.unk_id})] = True
    inner = unlimited(model.model, stride) if model.model.context is None else model.model
    # A first word has no space, so it vies with the tokens that have none, and with the end.
    begun = np.array([[tokenizer.bos_id]], np.int32), np.ones((1, 1), bool)
    [first] = np.exp(np.asarray(extensible(inner).start(*begun, 1)[0], np.float64))
    unspaced = first[~ends].sum() + first[tokenizer.eos_id]

    ending: Any = _Mass(inner, ends)
    while group := list(itertools.islice(rest, _TEXTS_AT_ONCE)):
        sequences = [model.framed(tokenizer.encode(text), end=True) for text in group]
        masses = score_sequences(ending, sequences, stride)
        for text, scored, ids, mass in zip(
            group, score(model, group, stride), sequences, masses, strict=True
        ):
            count = len(ids) - 2
            mass[1:][[spelt[id].endswith(_SPACES) for id in ids[1:-1]]] = 0
            mass[0] = mass[0] if ends[ids[1]] else math.log(unspaced)
            body = scored._replace(tokens=scored.tokens[:count], logprobs=scored.logprobs[:count])
            found, start = [], 0
            for word in score_words(tokenizer, text, body) if text.strip(string.whitespace) else []:
                stop = start + len(word.tokens)
                logprob = word.logprob + float(mass[stop]) - float(mass[start])
                bits = -logprob / math.log(2)
                found.append(WordSurprisal(word.text, stop - start, bits, logprob, word.logprob))
                start = stop
            yield found


@dataclasses.dataclass(frozen=True, eq=False)
class _Mass:
    """Scores each token as if it were any of those `chosen`, so as to be read in windows alike."""

    model: LanguageModel
    chosen: np.ndarray  # [V]

    @property
    def context(self) -> int | None:
        return self.model.context

    def score(self, tokens: Array, mask: Array) -> np.ndarray:
        (rows, length), model = tokens.shape, extensible(self.model)
        if self.chosen.all():  # As when the tokens are words.
            return np.zeros((rows, length - 1))
        step = min(max(_PREDICTIONS_AT_ONCE // rows, 1), length - 1)
        tokens, mask = (np.pad(x, [(0, 0), (0, step)]) for x in (tokens[:, :-1], mask[:, 1:]))
        state, masses = model.empty(rows, length - 1), np.ones(mask.shape)
        for first in range(0, mask.sum(1).max(), step):
            part = slice(first, first + step)
            logprobs, state = model.extend(state, tokens[:, part], mask[:, part], each=True)
            real = np.exp(np.asarray(logprobs)[mask[:, part]])
            masses[:, part][mask[:, part]] = real @ self.chosen.astype(real.dtype)
        with np.errstate(divide="ignore"):
            return np.log(masses[:, : length - 1])
