"""Shortlists replacements for the words of a sentence, from one pass of the model over it."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.data import pad
from lm.data.buckets import bucket_length
from lm.inference.continuations import common_prefix
from lm.inference.sliding import unlimited
from lm.inference.surprisal import token_texts
from lm.inference.text_model import TextModel
from lm.inference.walk import walk
from lm.text.spelling import WORD, Lexicon, cased_like, edit_distance, single_edits

# The unknown token stands for any of about e ** 9 words, so one of them is that much less likely.
UNKNOWN_NATS = 9.0

_FLOOR = -40.0  # Under a model with no smoothing, gains stay finite and so can be ranked.
_LONGEST_WORD, _LETTERS = 30, 30
_PREDICTED = 3  # The model's own guesses at each word, however they are spelt.
_MOST_PER_WORD = 8
_RUN = re.compile(r"(\s*)\S+")


class Replacement(NamedTuple):
    start: int
    end: int
    word: str
    edits: int


class Slot(NamedTuple):
    """A word, within the characters and the tokens from one white space to the next."""

    start: int
    end: int
    before: str  # With the white space.
    after: str
    tokens: slice


class Reading(NamedTuple):
    text: str
    ids: np.ndarray  # After the start token, and with any end token.
    logprobs: np.ndarray  # Of each of `ids`. That of the first is 0.
    slots: list[Slot]


class _Option(NamedTuple):
    replacement: Replacement
    position: int  # Of the first token that changes.
    token: int  # What it changes to.
    rest: float  # A guess at the gain, less the log-probability of that token.


class Proposer:
    """Replacements are near spellings, and the words that the model expected instead."""

    def __init__(self, model: TextModel, words: Iterable[str], cost: Callable[[int], float]):
        self._model, self._cost, tokenizer = model, cost, model.tokenizer
        texts = token_texts(tokenizer, range(tokenizer.vocab_size))
        self._words = {
            i: t[1:] for i, t in enumerate(texts) if t[:1] == " " and WORD.fullmatch(t[1:])
        }
        self._word_ids = np.array(list(self._words), int)
        # A tokenizer of words keeps their punctuation, and one of subwords has parts of words.
        own = WORD.findall("".join(texts)) if tokenizer.kind == "words" else self._words.values()
        self._lexicon = Lexicon(itertools.chain(own, words))
        letters = collections.Counter(filter(str.isalpha, "".join(texts).lower()))
        self._alphabet = frozenset(letter for letter, _ in letters.most_common(_LETTERS))
        self._spellings = functools.lru_cache(4096)(self._spell)

    def read(self, text: str, ids: np.ndarray, logprobs: np.ndarray) -> Reading:
        """`logprobs` are those of `ids[1:]`."""
        encode, slots, first = self._model.tokenizer.encode, [], 1
        for run in _RUN.finditer(text):
            last = 1 + common_prefix(encode(text[: run.end()]), ids[1:])
            for word in WORD.finditer(text, run.end(1), run.end()):
                around = text[run.start() : word.start()], text[word.end() : run.end()]
                if last > first and len(word[0]) <= _LONGEST_WORD:
                    slots.append(Slot(*word.span(), *around, slice(first, last)))
            first = last
        charged = np.maximum(logprobs, _FLOOR) - UNKNOWN_NATS * self.is_unknown(ids[1:])
        return Reading(text, ids, np.append(0.0, charged), slots)

    def is_unknown(self, ids: np.ndarray) -> np.ndarray:
        return np.equal(ids, -1 if (unknown := self._model.tokenizer.unk_id) is None else unknown)

    def shortlist(self, readings: Sequence[Reading], tries: float) -> list[list[Replacement]]:
        """For each sentence, the most promising: `tries` for each word that it has."""
        tokens, _ = pad([reading.ids for reading in readings], bucket_length(len(readings)))
        options = [collections.defaultdict(list) for _ in readings]
        for reading, own in zip(readings, options, strict=True):
            for slot in reading.slots:
                for option in self._options(reading, slot, self._near(reading.text, slot)):
                    own[option.position].append(option)
        hopes: list[dict[Replacement, float]] = [{} for _ in readings]
        steps = walk(unlimited(self._model.model), tokens, 1, bucket_length(tokens.shape[1]))
        for position, predictions in steps:
            for reading, own, hope, logprobs in zip(
                readings, options, hopes, predictions, strict=False
            ):
                for option in [*own[position], *self._expected(reading, position, logprobs)]:
                    gain = logprobs[option.token] + option.rest
                    hope[option.replacement] = gain - self._cost(option.replacement.edits)
        return [
            list(itertools.islice(_spread(hope), round(tries * max(len(reading.slots), 8))))
            for reading, hope in zip(readings, hopes, strict=True)
        ]

    def _near(self, text: str, slot: Slot) -> list[tuple[str, int, np.ndarray]]:
        word = text[slot.start : slot.end]
        return self._spellings(slot.before, word, slot.after, slot.tokens.start == 1)

    def _spell(
        self, before: str, word: str, after: str, first: bool
    ) -> list[tuple[str, int, np.ndarray]]:
        """Each near spelling, its edits, and its tokens in the place of `word`."""
        encode, lower = (
            functools.partial(self._model.tokenizer.encode_chunk, first=first),
            word.lower(),
        )
        near = self._lexicon.near(lower, 1 if len(word) <= 2 else 2)
        if len(encode(before + word)) > 1:  # The model spells it, so it can spell any other.
            near |= dict.fromkeys(sorted(single_edits(lower, self._alphabet | set(lower))), 1)
        cased = ((cased_like(word, other), edits) for other, edits in near.items())
        return [(other, edits, encode(before + other + after)) for other, edits in cased]

    def _expected(self, reading: Reading, position: int, logprobs: np.ndarray) -> Iterator[_Option]:
        for slot in reading.slots:
            if slot.tokens.start == position and slot.before == " " and self._words:
                own = logprobs[self._word_ids]
                best = self._word_ids[np.argpartition(-own, min(_PREDICTED, len(own) - 1))]
                word = reading.text[slot.start : slot.end].lower()
                others = [self._words[id] for id in best[:_PREDICTED].tolist()]
                encode = functools.partial(self._model.tokenizer.encode_chunk, first=False)
                spelt = [
                    (other, edit_distance(word, other.lower()), encode(f" {other}{slot.after}"))
                    for other in others
                    if other.lower() != word
                ]
                yield from (
                    o for o in self._options(reading, slot, spelt) if o.position == position
                )

    def _options(
        self, reading: Reading, slot: Slot, spelt: Iterable[tuple[str, int, np.ndarray]]
    ) -> Iterator[_Option]:
        """Tokens after the first that changes are guessed to cost what this sentence's do."""
        ids, logprobs, span = reading.ids, reading.logprobs, slot.tokens
        typical = float(logprobs[1:].mean())
        # A wrong word also makes what follows it unlikely.
        echo = max(-logprobs[span.stop : span.stop + 2].sum() + 2 * typical, 0) / 2
        for word, edits, new in spelt:
            same = common_prefix(ids[span], new)
            position, tail = span.start + same, [*new[same:], *ids[span.stop : span.stop + 1]]
            if tail and position < len(ids) and not self.is_unknown(new).any():
                rest = echo - logprobs[position : span.stop + 1].sum() + typical * (len(tail) - 1)
                yield _Option(
                    Replacement(slot.start, slot.end, word, edits), position, tail[0], rest
                )


def _spread(hopes: dict[Replacement, float]) -> Iterator[Replacement]:
    """The best first, but only a few for each word."""
    taken: collections.Counter[int] = collections.Counter()
    for replacement in sorted(hopes, key=hopes.__getitem__, reverse=True):
        taken[replacement.start] += 1
        if taken[replacement.start] <= _MOST_PER_WORD:
            yield replacement
