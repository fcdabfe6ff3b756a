"""Gathers the log-probabilities of tokens into those of words."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.inference.scoring import Scored
from lm.text import Tokenizer

_SPACE = " \t\n\r\f\v"  # What separates the words that `evaluate` counts.
_WORD = re.compile(f"[^{_SPACE}]+")


class Word(NamedTuple):
    text: str
    tokens: np.ndarray
    logprobs: np.ndarray  # Of each token, in nats.

    @property
    def logprob(self) -> float:
        return float(self.logprobs.sum())

    @property
    def surprisal(self) -> float:
        """In bits."""
        return -self.logprob / math.log(2)


def score_words(tokenizer: Tokenizer, text: str, scored: Scored) -> list[Word]:
    """The words of `text`, which share out all the tokens of `scored`.

    White space counts towards the word after it, or else the last. An end token is a word too.
    """
    tokens, logprobs = scored
    body = len(tokens) - int(len(tokens) > 0 and tokens[-1] == tokenizer.eos_id)
    bounds = _word_starts(token_texts(tokenizer, tokens[:body].tolist()))
    spans = [slice(*span) for span in zip(bounds, [*bounds[1:], body], strict=False)]
    # As typed, and not as decoded, which loses case and unknown words.
    names = _WORD.findall(text)
    if len(names) != len(spans):  # One token holds parts of two words, or there is only space.
        names = [tokenizer.decode(tokens[span]).strip(_SPACE) for span in spans]
    if body < len(tokens):
        names.append(tokenizer.piece(tokenizer.eos_id))
        spans.append(slice(body, None))
    return [Word(n, tokens[s], logprobs[s]) for n, s in zip(names, spans, strict=True)]


def token_texts(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """What each token adds to a text, with any space before it."""
    # Decoded alone, a token may lose that space.
    anchor = tokenizer.encode("a").tolist()
    skip = len(tokenizer.decode(anchor))
    texts = {id: tokenizer.decode([*anchor, id])[skip:] for id in set(ids)}
    return [texts[id] for id in ids]


def _word_starts(texts: Sequence[str]) -> list[int]:
    starts, after_last_word, in_gap = [0] if texts else [], 0, False
    for index, text in enumerate(texts):
        if text.strip(_SPACE):
            if after_last_word and (in_gap or text[0] in _SPACE):
                starts.append(after_last_word)
            after_last_word = index + 1
        if text:
            in_gap = text[-1] in _SPACE
    return starts
