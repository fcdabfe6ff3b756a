"""Picks among candidates by their likelihood, perhaps after examples or chains of thought."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from lm.data import Question
from lm.errors import require, require_choice
from lm.inference.continuations import Likelihood, fit_context, score_endings
from lm.inference.decoding.generation import complete
from lm.inference.decoding.search import LONG_PROMPT, Decoding
from lm.inference.text_model import TextModel
from lm.metrics import score_labels
from lm.metrics.calibration import temper
from lm.metrics.classification import ClassificationScores
from lm.metrics.groups import Groups, score_groups
from lm.text.tokenizer import Continuation, Tokenizer, separated

MEASURES = ("logprob", "per_token", "per_character")
HYPOTHESIS = "This example is {}."
_NO_ANSWERS = "No question has an answer, so there is no accuracy. Set answer_field or targets."
_BETWEEN = "\n\n"  # Separates worked examples, and so ends a chain of thought.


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

    @property
    def probabilities(self) -> list[float]:
        """Of the candidates among themselves: their shares of the votes, or a softmax."""
        scores = np.array(self.scores[self.by])
        shares = scores if self.by == "votes" else np.exp(temper(np.nan_to_num(scores)[None], 1)[0])
        return list((shares / shares.sum()).tolist())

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


class Asking(NamedTuple):
    """Settings of `choose`."""

    separator: str
    long_prompt: str
    hypothesis: str


@runtime_checkable
class Chooser(Protocol):
    """A model that scores choices in a way of its own, and not as a language model does.

    If its scores are not sums over tokens, it says so by `entails = True`.
    """

    def score_choices(self, questions: Sequence[Question], asking: Asking) -> list[Likelihood]:
        """Of each choice of each question, in order."""


def choose(
    model: Any,
    questions: Sequence[Question],
    by: str = "logprob",
    separator: str = " ",
    long_prompt: str = Decoding.long_prompt,
    hypothesis: str = "",
) -> list[Choice]:
    """Scores every choice of each question.

    Args:
      model: A language model, a masked one, an encoder-decoder, or a classifier of entailment.
      questions: If one has no context, its choices are whole texts, and are scored as by `score`.
      by: The one of `MEASURES` that decides. The last two divide by the choice's length.
      separator: What goes between a context and a choice, unless white space is there already.
      long_prompt: Whether to "cut" the start off a context that is too long, or "refuse" it. "auto"
        cuts only if there are answers, as lm-eval does, so that accuracies compare.
      hypothesis: For a model of entailment, a sentence with `{}` for the choice.
    """
    require(
        isinstance(model, TextModel | Chooser),
        f"{model.name} is a {model.kind.replace('_', ' ')}. To choose, give a language model, a "
        "masked one, an encoder-decoder or a model of entailment.",
    )
    entails = getattr(model, "entails", False)
    measures = MEASURES[:1] if entails else MEASURES
    require_choice("measure", by, measures)
    require_choice("long_prompt", long_prompt, LONG_PROMPT)
    require(entails or not hypothesis, "Only a model of entailment takes --hypothesis.")
    require("{}" in (hypothesis or "{}"), f"The hypothesis needs a slot, as in {HYPOTHESIS!r}.")
    asking = Asking(separator, _long_prompt(long_prompt, questions), hypothesis)
    if isinstance(model, Chooser):
        results = iter(model.score_choices(questions, asking))
    else:
        results = iter(_score_choices(model, questions, asking))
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
        lengths = 1, tokens, [len(question.ending or choice) for choice in question.choices]
        scores = {m: (logprobs / n).tolist() for m, n in zip(measures, lengths, strict=False)}
        choices.append(Choice(scores, by, question.answer, tokens))
    return choices


def choice_accuracy(choices: Sequence[Choice]) -> Accuracy:
    """Over those of `choices` that have an answer."""
    known = [choice for choice in choices if choice.answer is not None]
    require(known, _NO_ANSWERS)
    credits = [choice.credit(choice.by) for choice in known]
    error = np.std(credits, ddof=1) / math.sqrt(len(known)) if len(known) > 1 else math.nan
    ties = sum(len(choice.best(choice.by)) > 1 for choice in known)
    by_measure = {
        m: float(np.mean([choice.credit(m) for choice in known])) for m in known[0].scores
    }
    return Accuracy(len(known), float(np.mean(credits)), float(error), ties, by_measure)


def group_accuracy(questions: Sequence[Question], choices: Sequence[Choice]) -> Groups:
    """For each `group` of the questions that have an answer, with the gaps between them."""
    known = _answered(questions, choices)
    return score_groups(
        [choice.credit(choice.by) for _, choice in known],
        [question.group for question, _ in known],
        [question.schema or index for index, (question, _) in enumerate(known)],
    )


def label_scores(questions: Sequence[Question], choices: Sequence[Choice]) -> ClassificationScores:
    """A classifier's figures, for the questions of `read_label_questions` that have an answer."""
    known = _answered(questions, choices)
    labels = known[0][0].labels
    require(labels, "These questions have no labels. Read them with read_label_questions.")
    true, predicted = zip(
        *((labels[c.answer or 0], labels[c.index]) for _, c in known), strict=True
    )
    return score_labels(true, predicted, np.array([max(c.probabilities) for _, c in known]), labels)


def _answered(
    questions: Sequence[Question], choices: Sequence[Choice]
) -> list[tuple[Question, Choice]]:
    known = [(q, c) for q, c in zip(questions, choices, strict=True) if c.answer is not None]
    require(known, _NO_ANSWERS)
    return known


def _long_prompt(asked: str, questions: Sequence[Question]) -> str:
    is_benchmark = any(question.answer is not None for question in questions)
    return "cut" if asked == "auto" and is_benchmark else asked


def encode_choices(tokenizer: Tokenizer, question: Question, separator: str) -> list[Continuation]:
    """Each choice after the context. If the question has an ending, all before that is given."""
    context = question.context
    choices = [separated(context, choice, separator) for choice in question.choices]
    if question.ending:
        return [tokenizer.continuations(context + c, [question.ending])[0] for c in choices]
    return tokenizer.continuations(context, choices)


def _score_choices(
    model: TextModel, questions: Sequence[Question], asking: Asking
) -> list[Likelihood]:
    def encoded(question: Question) -> list[Continuation]:
        if question.context or question.ending:
            return encode_choices(model.tokenizer, question, asking.separator)
        texts = map(model.tokenizer.encode, question.choices)
        return [Continuation(model.framed(ids, model.split == "lines"), 1) for ids in texts]

    endings = [ending for question in questions for ending in encoded(question)]
    places = [question.place for question in questions for _ in question.choices]
    return score_endings(model.model, fit_context(model, endings, places, asking.long_prompt))


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """Chains of thought (Kojima et al., 2022) and their vote (Wang et al., 2023)."""

    decoding: Decoding = Decoding(max_tokens=100, temperature=0.7, n=5)  # noqa: RUF009
    opening: str = "Let's think step by step."
    closing: str = "So the answer is"

    def around(self, context: str, thought: str) -> str:
        """The text that a choice follows."""
        return f"{self.prompt(context)}{thought.rstrip()} {self.closing}"

    def prompt(self, context: str) -> str:
        return context + separated(context, self.opening, " ")


def with_examples(
    questions: Sequence[Question],
    examples: Sequence[Question],
    shots: int,
    seed: int = 0,
    separator: str = " ",
    reasoning: Reasoning | None = None,
) -> list[Question]:
    """Puts the same `shots` answered examples before each question, but never that question itself.

    They are drawn at random, and evenly over the answers, since a model favours those it sees.
    """
    require(shots >= 0 and seed >= 0, f"shots and seed must be 0 or more, not {shots} and {seed}.")
    rng = np.random.default_rng(seed)
    by_answer: dict[int, list[Question]] = {}
    for index in rng.permutation(len(examples)):
        if (answer := examples[index].answer) is not None:
            by_answer.setdefault(answer, []).append(examples[index])
    dealt = [e for turn in itertools.zip_longest(*by_answer.values()) for e in turn if e]
    order, prompted = rng.permutation(shots), []
    for question in questions:
        require(
            question.context or question.ending or not shots,
            f"{question.place} has no context for examples to go before. Set a template.",
        )
        others = (e for e in dealt if _asked(e) != _asked(question))
        drawn = list(itertools.islice(others, shots))
        require(
            len(drawn) == shots,
            f"Only {len(drawn)} examples have an answer and are not the question itself. Give "
            f"more, or fewer than {shots} shots.",
        )
        worked = [_worked(drawn[index], separator, reasoning) for index in order]
        context = _BETWEEN.join([*worked, question.context])
        text = "" if shots else question.text
        prompted.append(dataclasses.replace(question, context=context, text=text))
    return prompted


def _asked(question: Question) -> tuple[object, ...]:
    return question.context, question.choices, question.ending


def choose_by_vote(
    model: TextModel,
    questions: Sequence[Question],
    reasoning: Reasoning,
    by: str = "logprob",
    separator: str = " ",
) -> list[Choice]:
    """Samples chains of thought. Each votes for the choice that is likeliest after it.

    The measure `votes` decides. The others are means over the chains.
    """
    require(isinstance(model, TextModel), f"{model.name} cannot reason. Give a language model.")
    for question in questions:
        require(
            not question.ending,
            f"{question.place} has a blank, and so no place to reason. Set a template.",
        )
    long_prompt = _long_prompt(reasoning.decoding.long_prompt, questions)
    decoding = dataclasses.replace(reasoning.decoding, long_prompt=long_prompt)
    stops = (*decoding.stop, _BETWEEN, *filter(None, [reasoning.closing]))
    prompts = [reasoning.prompt(question.context) for question in questions]
    drawn = complete(model, prompts, dataclasses.replace(decoding, stop=stops))
    thoughts = [[completion.text for completion in own] for own in drawn]
    concluded = [
        dataclasses.replace(question, context=reasoning.around(question.context, thought))
        for question, own in zip(questions, thoughts, strict=True)
        for thought in own
    ]
    ballots = iter(choose(model, concluded, by, separator, decoding.long_prompt))
    return [_count([next(ballots) for _ in own], own) for own in thoughts]


def _count(ballots: list[Choice], thoughts: list[str]) -> Choice:
    first = ballots[0]
    scores = {
        m: np.mean([ballot.scores[m] for ballot in ballots], 0).tolist() for m in first.scores
    }
    votes = np.zeros(len(first.tokens))
    for ballot in ballots:
        best = ballot.best(ballot.by)
        votes[best] += 1 / len(best)
    return Choice(scores | {"votes": votes.tolist()}, "votes", first.answer, first.tokens, thoughts)


def _worked(example: Question, separator: str, reasoning: Reasoning | None) -> str:
    context = example.context
    if reasoning:
        require(
            example.reasoning,
            f"{example.place}: an example of a chain of thought needs a field 'reasoning'.",
        )
        context = reasoning.around(context, " " + example.reasoning.strip())
    answer = separated(context, example.choices[example.answer or 0], separator)
    return context + answer + example.ending
