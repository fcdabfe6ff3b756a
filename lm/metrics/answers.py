"""Exact match and F1 of short answers, as SQuAD's official script defines them."""

import collections
import dataclasses
import re
import string
from collections.abc import Sequence

import numpy as np

from lm.errors import require
from lm.metrics.scores import PerExample, Scores

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


@dataclasses.dataclass(frozen=True)
class AnswerScores(Scores):
    examples: int
    exact_match: float
    f1: float
    unanswerable: int  # The questions that have no right answer.
    unanswered: int  # Those that were given none.


def score_answers(
    answers: Sequence[str], references: Sequence[Sequence[str]], digest: str = ""
) -> AnswerScores:
    """From 0 to 1, each against its best reference. With no reference, only "" is right."""
    require(
        len(answers) == len(references) > 0 and not any(isinstance(r, str) for r in references),
        "Give a list of answers, and a list of references for each.",
    )
    values = np.array(list(map(match, answers, references)))
    exact, f1 = (PerExample.mean(x, digest=digest, unit="questions") for x in values.T)
    empty = sum(not own for own in references), sum(not answer for answer in answers)
    means = values.mean(0).tolist()
    scores = AnswerScores(len(values), means[0], means[1], *empty)
    return scores.with_examples(exact_match=exact, f1=f1)


def match(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """One answer's exact match and F1."""
    found = answer_words(answer)
    wanted = list(filter(None, map(answer_words, references))) or [[]]
    return float(found in wanted), max(_f1(found, words) for words in wanted)


def answer_words(text: str) -> list[str]:
    """In lower case, without ASCII's punctuation or English articles."""
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(found: list[str], wanted: list[str]) -> float:
    shared = (collections.Counter(found) & collections.Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if found or wanted else 1.0
