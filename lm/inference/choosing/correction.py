"""Marks unlikely words, and ranks their replacements by the likelihood of the whole sentence.

This is a noisy channel: a replacement must gain more log-probability than the slip that it
supposes would cost.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.errors import require
from lm.inference.choosing.endings import Ending, score_endings
from lm.inference.choosing.shortlist import Candidate, Sentence, shortlist
from lm.inference.choosing.spellings import Speller
from lm.inference.scoring import score
from lm.inference.text_model import TextModel
from lm.text.tokenizer import common_prefix

_LINES_AT_ONCE = 256
_FLOOR = -100.0  # For a token of probability zero, so that gains stay finite and can be ranked.
# At most 40 words, which keeps the cost linear: all that are left, or else up to a full stop.
_SENTENCE = re.compile(
    r"""(?:\S++\s++){,39}(?:\S++(?=\s*+\Z)|\S*[.!?]["'”’)]*(?=\s))|(?:\S++\s++){,39}\S++"""
)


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
    settings, speller = settings or Correcting(), Speller(model.tokenizer, words)
    lines = iter([texts] if isinstance(texts, str) else texts)
    while group := list(itertools.islice(lines, _LINES_AT_ONCE)):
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
    endings = [Ending(ids, common_prefix(sentence.ids, ids)) for (sentence, _), ids in pairs]
    scored = score_endings(model.model, endings)
    for (sentence, _), ending, result in zip(trials, endings, scored, strict=True):
        yield result.logprob - float(sentence.logprobs[ending.given :].sum())
