"""Choosing with a model of entailment: a text is the premise, and each choice a hypothesis.

This is the zero-shot classification of Yin, Hay and Roth (2019).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.data import Question
from lm.errors import require
from lm.inference.choosing import HYPOTHESIS, Asking
from lm.inference.continuations import Likelihood
from lm.metrics.calibration import temper
from lm.text.tokenizer import TwoTexts


def entailed(model: Any, questions: Sequence[Question], asking: Asking) -> list[Likelihood]:
    """A softmax over each question's choices, of their logits of entailment."""
    named = [i for i, label in enumerate(model.labels) if label.casefold().startswith("entail")]
    require(
        len(named) == 1 and model.paired is not False,
        f"{model.name} is a classifier of {', '.join(model.labels[:5])}. To choose, it must label "
        "pairs of texts, and have the label 'entailment'. For its own labels, use lm predict.",
    )
    pairs = []
    for question in questions:
        require(
            question.context and not question.ending,
            f"{question.place} has no premise for {model.name}. Give a context or a template.",
        )
        form = asking.hypothesis or (HYPOTHESIS if question.labels else "{}")
        premise = question.text or question.context
        pairs += [TwoTexts(premise, form.replace("{}", choice)) for choice in question.choices]
    rows = {pair: row for row, pair in enumerate(dict.fromkeys(pairs))}  # So that equal ones tie.
    logits = model.model.logits(list(rows))[[rows[pair] for pair in pairs], named[0]]
    ends = np.cumsum([len(question.choices) for question in questions], dtype=int)
    shares = (temper(own[None], model.temperature)[0] for own in np.split(logits, ends)[:-1])
    return [Likelihood(float(logprob), 1) for own in shares for logprob in own]
