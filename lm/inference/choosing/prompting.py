"""Few-shot prompts, and a vote over sampled chains of thought."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from lm.data import Question
from lm.errors import require
from lm.inference.choosing.choice import Choice, choose
from lm.inference.decoding.generation import complete
from lm.inference.decoding.settings import Decoding
from lm.inference.text_model import TextModel
from lm.text.tokenizer import separated

_BETWEEN = "\n\n"  # Separates worked examples, and so ends a chain of thought.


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
            question.context or not shots,
            f"{question.place} has no context for examples to go before. Set a template.",
        )
        others = (
            e for e in dealt if (e.context, e.choices) != (question.context, question.choices)
        )
        drawn = list(itertools.islice(others, shots))
        require(
            len(drawn) == shots,
            f"Only {len(drawn)} examples have an answer and are not the question itself. Give "
            f"more, or fewer than {shots} shots.",
        )
        worked = [_worked(drawn[index], separator, reasoning) for index in order]
        context = _BETWEEN.join([*worked, question.context])
        prompted.append(dataclasses.replace(question, context=context))
    return prompted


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
    decoding = reasoning.decoding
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
    return context + separated(context, example.choices[example.answer or 0], separator)
