"""Marks unlikely words, and ranks their replacements by the likelihood of the whole sentence.

This is a noisy channel: a replacement must gain more log-probability than the slip that it
supposes would cost. `Speller` proposes replacements, `shortlist` picks the few that are worth
scoring from one walk along each sentence, and `correct` scores them.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import bucket_length, bucket_rows, pad
from lm.errors import require
from lm.inference.continuations import score_endings
from lm.inference.protocol import walk
from lm.inference.scoring import score, token_texts
from lm.inference.sliding import unlimited
from lm.inference.text_model import TextModel
from lm.text import Tokenizer
from lm.text.spelling import WORD, Lexicon, cased_like, edit_distance, single_edits
from lm.text.tokenizer import Continuation, common_prefix

_LONGEST_WORD, _LETTERS = 30, 30
_RUN = re.compile(r"(\s*)\S+")
_ROWS = 32
_GUESSES = 3  # The model's own at each word.
_MOST_PER_WORD, _FEWEST = 8, 12
_NATS_PER_LETTER = 2.0  # The unknown token stands for any word, so its spelling is yet to pay.
_DOUBT = 5.0  # Nats off the guess for a string that is no known word, as most are junk.
_STRAY_EDITS = 0.7  # How many edits are as likely as a word that has nothing to do with the text.
LINES_AT_ONCE = 256
_FLOOR = -100.0  # For a token of probability zero, so that gains stay finite and can be ranked.
# At most 40 words, which keeps the cost linear: all that are left, or else up to a full stop.
_SENTENCE = re.compile(
    r"""(?:\S++\s++){,39}(?:\S++(?=\s*+\Z)|\S*[.!?]["'”’)]*(?=\s))|(?:\S++\s++){,39}\S++"""
)


class Slot(NamedTuple):
    """A word, within the run of characters from one white space to the next."""

    word: str
    start: int
    before: str  # With the white space.
    after: str
    tokens: slice  # The run's, counting the start token.


class Spelling(NamedTuple):
    word: str
    edits: int
    ids: np.ndarray  # Of the slot's whole run, with this word in it.
    known: bool


class Speller:
    """Knows the whole words of a tokenizer's vocabulary, and any further `words`."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str] = ()):
        self._tokenizer = tokenizer
        texts = token_texts(tokenizer, range(tokenizer.vocab_size))
        self._whole = {
            id: text[1:]
            for id, text in enumerate(texts)
            if text[:1] == " " and WORD.fullmatch(text[1:])
        }
        self._whole_ids = np.array(list(self._whole), int)
        # The tokens of a tokenizer of words keep their punctuation.
        own = WORD.findall("".join(texts)) if tokenizer.kind == "words" else self._whole.values()
        self._lexicon = Lexicon(itertools.chain(own, words))
        letters = collections.Counter(filter(str.isalpha, "".join(texts).lower()))
        self._alphabet = {letter for letter, _ in letters.most_common(_LETTERS)}
        self._cached = functools.lru_cache(1024)(self._near)

    def slots(self, text: str) -> Iterator[Slot]:
        ids, first = self._tokenizer.encode(text), 1
        for run in _RUN.finditer(text):
            last = 1 + common_prefix(self._tokenizer.encode(text[: run.end()]), ids)
            for word in WORD.finditer(text, run.end(1), run.end()):
                around = text[run.start() : word.start()], text[word.end() : run.end()]
                if last > first and len(word[0]) <= _LONGEST_WORD:
                    yield Slot(word[0], word.start(), *around, slice(first, last))
            first = last

    def near(self, slot: Slot) -> list[Spelling]:
        """Known words within two edits and, for a word of several tokens, all within one."""
        return self._cached(slot.before, slot.word, slot.after)

    def likeliest(self, slot: Slot, logprobs: np.ndarray, count: int) -> list[Spelling]:
        """Whole words of any spelling, by the prediction `[V]` of the slot's first token."""
        if slot.before != " " or len(self._whole) <= count:
            return []
        best = self._whole_ids[np.argpartition(-logprobs[self._whole_ids], count)[:count]]
        others, own = [self._whole[id] for id in best.tolist()], slot.word.lower()
        edits = {word: edit_distance(own, word.lower()) for word in others if word.lower() != own}
        return self._spell(slot.before, edits, slot.after)

    def _near(self, before: str, word: str, after: str) -> list[Spelling]:
        own = word.lower()
        edits = self._lexicon.near(own, 1 if len(word) <= 2 else 2)
        if len(self._encode(before + word)) > 1:
            edits |= dict.fromkeys(sorted(single_edits(own, self._alphabet | set(own))), 1)
        return self._spell(before, {cased_like(word, w): n for w, n in edits.items()}, after)

    def _spell(self, before: str, edits: dict[str, int], after: str) -> list[Spelling]:
        spelt = (
            Spelling(
                word, n, self._encode(before + word + after), word.lower() in self._lexicon.words
            )
            for word, n in edits.items()
        )
        return [s for s in spelt if self._tokenizer.unk_id not in s.ids.tolist()]

    def _encode(self, run: str) -> np.ndarray:
        return self._tokenizer.encode_chunk(run, first=not run[:1].isspace())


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
        tokens, _ = pad([sentences[i].ids for i in rows], bucket_rows(len(rows), _ROWS))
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


@dataclasses.dataclass(frozen=True)
class Correcting:
    edit_cost: float = 6.0  # The nats that a replacement must gain for each edit.
    tries: float = 1.5  # For each word of a sentence, how many other sentences are scored.
    suggestions: int = 3

    def __post_init__(self) -> None:
        for name, least in {"edit_cost": 0, "tries": 0, "suggestions": 1}.items():
            value = getattr(self, name)
            require(least <= value < math.inf, f"{name} must be {least} or more, not {value}.")


class Suggestion(NamedTuple):
    word: str
    gain: float  # In the sentence's log-probability, in nats.
    edits: int


class Mark(NamedTuple):
    start: int  # `text[start:end]` is the word.
    end: int
    word: str
    suggestions: list[Suggestion]  # The likeliest first.


class Correction(NamedTuple):
    text: str
    marks: list[Mark]

    @property
    def corrected(self) -> str:
        """The text with each mark's first suggestion."""
        text = self.text
        for start, end, _, suggestions in sorted(self.marks, reverse=True):
            text = text[:start] + suggestions[0].word + text[end:]
        return text


def correct(
    model: TextModel,
    texts: str | Iterable[str],
    settings: Correcting | None = None,
    words: Iterable[str] = (),
) -> Iterator[Correction]:
    """One result for each text. `words` join the tokenizer's own as possible replacements."""
    lines = iter([texts] if isinstance(texts, str) else texts)
    groups = iter(lambda: list(itertools.islice(lines, LINES_AT_ONCE)), [])
    return correct_batches(model, groups, settings or Correcting(), words)


def correct_batches(
    model: TextModel, batches: Iterable[Sequence[str]], settings: Correcting, words: Iterable[str]
) -> Iterator[Correction]:
    """`correct`, which answers each batch before it asks for the next."""
    speller = Speller(model.tokenizer, words)
    for group in batches:
        parts = [list(_SENTENCE.finditer(text)) for text in group]
        found = iter(_mend(model, speller, [part[0] for own in parts for part in own], settings))
        for text, own in zip(group, parts, strict=True):
            marks = [
                mark._replace(start=part.start() + mark.start, end=part.start() + mark.end)
                for part in own
                for mark in next(found).marks
            ]
            yield Correction(text, sorted(marks))


def _mend(
    model: TextModel, speller: Speller, texts: Sequence[str], settings: Correcting
) -> list[Correction]:
    """Mends each sentence's worst word, and judges the rest again: one error taints others."""
    results, sentences = [Correction(text, []) for text in texts], _read(model, texts)
    pending = shortlist(model, speller, sentences, settings.edit_cost, settings.tries)
    rows = list(zip(results, sentences, pending, strict=True))
    while rows:
        trials = [(now, _tried(result, c)) for result, now, own in rows for c in own]
        gains, unsettled = _gains(model, trials), []
        for result, _, own in rows:
            gained = {candidate: next(gains) + candidate.bonus for candidate in own}
            if passing := [c for c in own if gained[c] > c.cost]:
                mark = _strongest(gained, settings.suggestions)
                result.marks.append(mark)
                if others := {c.start for c in passing} - {mark.start}:
                    unsettled.append((result, [c for c in own if c.start in others]))
        again = _read(model, [result.corrected for result, _ in unsettled])
        rows = [(result, now, own) for (result, own), now in zip(unsettled, again, strict=True)]
    return results


def _strongest(gained: dict[Candidate, float], count: int) -> Mark:
    """Leaves out a word that gains more than the best only by being further from what is there."""
    ranked = sorted(gained, key=lambda candidate: candidate.cost - gained[candidate])
    best = ranked[0]
    kept = [c for c in ranked if c.start == best.start and 0 < gained[c] <= gained[best]][:count]
    suggestions = [Suggestion(c.new, gained[c], c.edits) for c in kept]
    suggestions.sort(key=lambda suggestion: -suggestion.gain)
    return Mark(best.start, best.start + len(best.old), best.old, suggestions)


def _tried(result: Correction, candidate: Candidate) -> str:
    start, old, new, edits, *_ = candidate
    mark = Mark(start, start + len(old), old, [Suggestion(new, 0.0, edits)])
    return Correction(result.text, [*result.marks, mark]).corrected


def _read(model: TextModel, texts: Sequence[str]) -> list[Sentence]:
    return [
        Sentence(text, model.framed(ids, end=False), np.append(0, logprobs.clip(_FLOOR)))
        for text, (ids, logprobs) in zip(texts, score(model, texts), strict=True)
    ]


def _gains(model: TextModel, trials: Sequence[tuple[Sentence, str]]) -> Iterator[float]:
    """How much likelier each text is than its sentence. What they begin with in common cancels."""
    framed = [model.framed(model.tokenizer.encode(t), model.split == "lines") for _, t in trials]
    pairs = zip(trials, framed, strict=True)
    endings = [Continuation(ids, common_prefix(sentence.ids, ids)) for (sentence, _), ids in pairs]
    scored = score_endings(model.model, endings)
    for (sentence, _), ending, result in zip(trials, endings, scored, strict=True):
        yield result.logprob - float(sentence.logprobs[ending.given :].sum())
