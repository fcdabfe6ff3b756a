"""Marks unlikely words, and ranks replacements by the likelihood of the whole sentence.

This is a noisy channel (Mays, Damerau and Mercer, 1991): a replacement must gain more
log-probability than the slip of the hand that it assumes would cost.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lm.errors import require
from lm.inference.continuations import common_prefix
from lm.inference.endings import Ending, score_endings
from lm.inference.replacements import UNKNOWN_NATS, Proposer, Reading, Replacement
from lm.inference.sliding import score_sequences
from lm.inference.text_model import TextModel

_LINES_AT_ONCE, _ROWS = 256, 32
# Up to 40 words, so that the cost is linear in a line's length: all, or else up to a full stop.
_SENTENCE = re.compile(
    r"(?:\S++\s++){,39}(?:\S++(?=\s*\Z)|\S*[.!?][\"'”’)]*(?=\s))|(?:\S++\s++){,39}\S++"
)


@dataclasses.dataclass(frozen=True)
class Correcting:
    edit_cost: float = 7.0  # The nats that a word one edit away must gain. Lower marks more.
    tries: float = 1.5  # For each word of a sentence, how many other sentences are scored.
    suggestions: int = 3

    def __post_init__(self) -> None:
        require(
            0 <= self.edit_cost < math.inf, f"edit_cost must be 0 or more, not {self.edit_cost}."
        )
        require(0.1 <= self.tries < math.inf, f"tries must be 0.1 or more, not {self.tries}.")
        require(self.suggestions >= 1, f"suggestions must be 1 or more, not {self.suggestions}.")

    def cost(self, edits: int) -> float:
        """Less than linear, since a wrong word that is far off is one mistake, and not many."""
        return self.edit_cost * math.sqrt(edits)


class Suggestion(NamedTuple):
    word: str
    gain: float  # In the sentence's log-probability, in nats.
    edits: int


class Mark(NamedTuple):
    word: str
    start: int  # `text[start:end]` is the word.
    end: int
    suggestions: list[Suggestion]  # The likeliest first.


class Correction(NamedTuple):
    text: str
    marks: list[Mark]

    @property
    def corrected(self) -> str:
        """The text with each mark's first suggestion."""
        return _replaced(self.text, [_first(mark) for mark in self.marks])


def correct(
    model: TextModel,
    texts: str | Iterable[str],
    settings: Correcting = Correcting(),
    words: Iterable[str] = (),
) -> Iterator[Correction]:
    """One result for each text. `words` adds to those that the tokenizer knows, as replacements."""
    proposer = Proposer(model, words, settings.cost)
    lines = iter([texts] if isinstance(texts, str) else texts)
    while group := list(itertools.islice(lines, _LINES_AT_ONCE)):
        sentences = [list(_SENTENCE.finditer(text)) for text in group]
        found = iter(_correct(model, proposer, [s[0] for own in sentences for s in own], settings))
        for text, own in zip(group, sentences, strict=True):
            marks = [
                mark._replace(start=mark.start + sentence.start(), end=mark.end + sentence.start())
                for sentence in own
                for mark in next(found)
            ]
            yield Correction(text, sorted(marks, key=lambda mark: mark.start))


def _correct(
    model: TextModel, proposer: Proposer, texts: Sequence[str], settings: Correcting
) -> list[list[Mark]]:
    """Mends each sentence's worst word, and then judges the rest again: one error taints others."""
    readings = _read(model, proposer, texts)
    pending: dict[int, list[Replacement]] = {}
    order = sorted(range(len(texts)), key=lambda index: len(readings[index].ids))
    order = [index for index in order if readings[index].slots]
    for first in range(0, len(order), _ROWS):
        rows = order[first : first + _ROWS]
        pending |= zip(
            rows, proposer.shortlist([readings[i] for i in rows], settings.tries), strict=True
        )
    marks: list[list[Mark]] = [[] for _ in texts]
    while pending := {index: own for index, own in pending.items() if own}:
        done = {index: [_first(mark) for mark in marks[index]] for index in pending}
        current = [_replaced(texts[index], own) for index, own in done.items()]
        bases = _read(model, proposer, current) if any(marks) else [readings[i] for i in pending]
        trials = [
            (base, _replaced(texts[index], [*done[index], replacement]))
            for base, (index, own) in zip(bases, pending.items(), strict=True)
            for replacement in own
        ]
        gains = iter(_gains(model, proposer, trials))
        for index, own in pending.items():
            scored = {replacement: next(gains) for replacement in own}
            margins = {r: gain - settings.cost(r.edits) for r, gain in scored.items()}
            ranked = sorted(own, key=margins.__getitem__, reverse=True)
            best, pending[index] = ranked[0], []
            if margins[best] > 0:
                rivals = [
                    r for r in ranked if r.start == best.start and 0 < scored[r] <= scored[best]
                ]
                found = [
                    Suggestion(r.word, scored[r], r.edits) for r in rivals[: settings.suggestions]
                ]
                found.sort(key=lambda suggestion: -suggestion.gain)
                marks[index].append(
                    Mark(texts[index][best.start : best.end], best.start, best.end, found)
                )
                open_words = {r.start for r in own if margins[r] > 0} - {best.start}
                pending[index] = [r for r in own if r.start in open_words]
    return marks


def _read(model: TextModel, proposer: Proposer, texts: Sequence[str]) -> list[Reading]:
    ids = [model.framed(model.tokenizer.encode(text), model.split == "lines") for text in texts]
    return list(map(proposer.read, texts, ids, score_sequences(model.model, ids)))


def _gains(
    model: TextModel, proposer: Proposer, trials: Sequence[tuple[Reading, str]]
) -> list[float]:
    endings, offsets = [], []
    for base, text in trials:
        ids = model.framed(model.tokenizer.encode(text), model.split == "lines")
        same = common_prefix(base.ids, ids)
        endings.append(Ending(ids, same))
        offsets.append(
            base.logprobs[same:].sum() + UNKNOWN_NATS * proposer.is_unknown(ids[same:]).sum()
        )
    scored = score_endings(model.model, endings)
    return [float(result.logprob - offset) for result, offset in zip(scored, offsets, strict=True)]


def _first(mark: Mark) -> Replacement:
    return Replacement(mark.start, mark.end, mark.suggestions[0].word, mark.suggestions[0].edits)


def _replaced(text: str, replacements: Iterable[Replacement]) -> str:
    for start, end, word, _ in sorted(replacements, reverse=True):
        text = text[:start] + word + text[end:]
    return text
