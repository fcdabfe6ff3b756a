"""Picks among candidates by their likelihood."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.data import Question
from lm.errors import require, require_choice
from lm.inference.choosing.continuations import fit_context
from lm.inference.choosing.endings import Ending, score_endings
from lm.inference.decoding.settings import Decoding
from lm.inference.text_model import TextModel
from lm.text.tokenizer import separated

MEASURES = ("logprob", "per_token", "per_character")


@dataclasses.dataclass(frozen=True)
class Choice:
    """Each candidate's scores, by the name of the measure. The highest `by` one of them wins."""

    scores: dict[str, list[float]]
    by: str
    answer: int | None = None
    tokens: Sequence[int] = ()  # How many of each candidate's were scored.
    reasonings: Sequence[str] = ()  # The chains of thought that voted.

    @property
    def index(self) -> int:
        return self.best(self.by)[0]

    def best(self, measure: str) -> list[int]:
        """The indices of the candidates that share the highest score."""
        scores = self.scores[measure]
        return [index for index, score in enumerate(scores) if score == max(scores)]

    def credit(self, measure: str) -> float:
        """A tie earns what a random pick would. Otherwise the order of a file would count."""
        best = self.best(measure)
        return (self.answer in best) / len(best)


class Accuracy(NamedTuple):
    examples: int  # Those with an answer.
    accuracy: float
    standard_error: float
    ties: int
    by_measure: dict[str, float]


def choose(
    model: TextModel,
    questions: Sequence[Question],
    by: str = "logprob",
    separator: str = " ",
    long_prompt: str = Decoding.long_prompt,
) -> list[Choice]:
    """Scores every choice of each question.

    Args:
      model: Any language model.
      questions: If one has no context, its choices are whole texts, and are scored as by `score`.
      by: The one of `MEASURES` that decides. The last two divide by the choice's length.
      separator: What goes between a context and a choice, unless white space is there already.
      long_prompt: Whether to "cut" the start off a context that is too long, or "refuse" it.
    """
    require_choice("measure", by, MEASURES)
    endings = [ending for question in questions for ending in _encode(model, question, separator)]
    places = [question.place for question in questions for _ in question.choices]
    results = iter(score_endings(model.model, fit_context(model, endings, places, long_prompt)))
    choices = []
    for question in questions:
        own = [next(results) for _ in question.choices]
        logprobs, tokens = np.array([r.logprob for r in own]), [r.tokens for r in own]
        require(
            all(tokens),
            f"{question.place}: a choice has no tokens for {model.name}. Give it some text.",
        )
        require(
            not np.isnan(logprobs).any(),
            f"{question.place}: {model.name} gives NaN. Its weights are damaged; use another.",
        )
        lengths = 1, tokens, list(map(len, question.choices))
        scores = {m: (logprobs / n).tolist() for m, n in zip(MEASURES, lengths, strict=True)}
        choices.append(Choice(scores, by, question.answer, tokens))
    return choices


def choice_accuracy(choices: Sequence[Choice]) -> Accuracy:
    """Over those of `choices` that have an answer."""
    known = [choice for choice in choices if choice.answer is not None]
    require(
        known, "No question has an answer, so there is no accuracy. Set answer_field or targets."
    )
    credits = [choice.credit(choice.by) for choice in known]
    error = np.std(credits, ddof=1) / math.sqrt(len(known)) if len(known) > 1 else math.nan
    ties = sum(len(choice.best(choice.by)) > 1 for choice in known)
    by_measure = {
        m: float(np.mean([choice.credit(m) for choice in known])) for m in known[0].scores
    }
    return Accuracy(len(known), float(np.mean(credits)), float(error), ties, by_measure)


def _encode(model: TextModel, question: Question, separator: str) -> list[Ending]:
    context = question.context
    if not context:
        texts = map(model.tokenizer.encode, question.choices)
        return [Ending(model.framed(ids, model.split == "lines"), 1) for ids in texts]
    endings = [separated(context, choice, separator) for choice in question.choices]
    return model.tokenizer.continuations(context, endings)
