"""Picks the few replacements that are worth scoring, from one walk along each sentence."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import bucket_length, pad
from lm.inference.choosing.spellings import Speller, Spelling
from lm.inference.sliding import unlimited
from lm.inference.text_model import TextModel
from lm.inference.walk import walk
from lm.text.tokenizer import common_prefix

_ROWS = 32
_GUESSES = 3  # The model's own at each word.
_MOST_PER_WORD, _FEWEST = 8, 12
_NATS_PER_LETTER = 2.0  # The unknown token stands for any word, so its spelling is yet to pay.
_DOUBT = 5.0  # Nats off the guess for a string that is no known word, as most are junk.
_STRAY_EDITS = 0.7  # How many edits are as likely as a word that has nothing to do with the text.


class Sentence(NamedTuple):
    text: str
    ids: np.ndarray  # With the start token, and any end token.
    logprobs: np.ndarray  # Of each of `ids`. The first is 0.


class Candidate(NamedTuple):
    start: int
    old: str
    new: str
    edits: int
    cost: float  # Minus the log-probability that `old` is written for `new`.
    bonus: float  # What the model does not charge for `old`, if that is unknown to it.


class _Guess(NamedTuple):
    slot: int
    spelling: tuple[str, int]  # The word, and its edits.
    token: int  # The first that is new.
    rest: float  # The gain, less that token's log-probability.


def shortlist(
    model: TextModel,
    speller: Speller,
    sentences: Sequence[Sentence],
    edit_cost: float,
    tries: float,
) -> list[list[Candidate]]:
    """For each sentence, its most promising candidates: `tries` for each word that it has."""
    order = sorted(range(len(sentences)), key=lambda index: len(sentences[index].ids))
    found: dict[int, list[Candidate]] = {}
    for first in range(0, len(order), _ROWS):
        rows = {i: _Search(speller, sentences[i]) for i in order[first : first + _ROWS]}
        tokens, _ = pad([sentences[i].ids for i in rows], 1 << (len(rows) - 1).bit_length())
        # A sliding window would carry a cache as long as the whole context.
        length, context = tokens.shape[1], model.model.context
        reader = unlimited(model.model) if context and length > context else model.model
        for position, predictions in walk(reader, tokens, 1, bucket_length(length)):
            for search, logprobs in zip(rows.values(), predictions, strict=False):
                search.see(position, logprobs)
        found |= {i: s.best(edit_cost, tries, model.tokenizer.unk_id) for i, s in rows.items()}
    return [found[index] for index in range(len(sentences))]


class _Search:
    """Guesses what each replacement in one sentence would gain.

    The walk gives the log-probability of its first new token. Any others are taken to be typical.
    """

    def __init__(self, speller: Speller, sentence: Sentence):
        self._speller, (text, self._ids, self._logprobs) = speller, sentence
        self._slots = list(speller.slots(text))
        self._firsts = self._ids[[slot.tokens.start for slot in self._slots]]
        self._anywhere = np.full(len(self._slots), -np.inf)  # Sums over the places of all words.
        self._gains: list[dict[tuple[str, int], float]] = [{} for _ in self._slots]
        self._waiting: dict[int, list[_Guess]] = collections.defaultdict(list)  # By position.
        for index, slot in enumerate(self._slots):
            self._add(index, speller.near(slot))

    def see(self, position: int, logprobs: np.ndarray) -> None:
        """Takes the prediction `[V]` of the token at `position`."""
        for index, slot in enumerate(self._slots):
            if slot.tokens.start == position:
                self._anywhere = np.logaddexp(self._anywhere, logprobs[self._firsts])
                self._add(index, self._speller.likeliest(slot, logprobs, _GUESSES))
        for index, key, token, rest in self._waiting.pop(position, ()):
            self._gains[index][key] = float(logprobs[token]) + rest

    def best(self, edit_cost: float, tries: float, unknown: int | None) -> list[Candidate]:
        hopes: list[tuple[float, Candidate]] = []
        for slot, anywhere, gains in zip(self._slots, self._anywhere, self._gains, strict=True):
            bonus = (
                _NATS_PER_LETTER * len(slot.word) * (self._ids[slot.tokens].tolist() == [unknown])
            )
            # A rare word is unlikely anywhere, and is no likelier to have strayed in for that.
            rarity = np.log(len(self._slots)) - anywhere - self._logprobs[slot.tokens][1:].sum()
            stray = float(_STRAY_EDITS * edit_cost + rarity + bonus)
            own = []
            for (word, edits), gain in gains.items():
                cost = min(edit_cost * edits, max(stray, edit_cost))
                own.append(
                    (
                        gain + bonus - cost,
                        Candidate(slot.start, slot.word, word, edits, cost, bonus),
                    )
                )
            hopes += sorted(own, reverse=True)[:_MOST_PER_WORD]
        count = max(round(tries * len(self._slots)), _FEWEST)
        return [candidate for _, candidate in sorted(hopes, reverse=True)[:count]]

    def _add(self, index: int, spellings: Iterable[Spelling]) -> None:
        span, typical = self._slots[index].tokens, self._logprobs[1:].mean()
        # A wrong word also makes those after it unlikely.
        echo = np.maximum(typical - self._logprobs[span.stop : span.stop + 2], 0).sum()
        for word, edits, ids, known in spellings:
            # If the word only loses its last tokens, the last that it keeps will stand for it.
            same = min(
                common_prefix(self._ids[span], ids), len(ids) - 1, span.stop - span.start - 1
            )
            old = self._logprobs[span.start + same : span.stop].sum()
            rest = echo - old + typical * (len(ids) - same - 1) - _DOUBT * (not known)
            self._waiting[span.start + same].append(_Guess(index, (word, edits), ids[same], rest))
