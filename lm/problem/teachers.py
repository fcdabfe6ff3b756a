"""Finds the teacher that `config.distil` names, and sets it before a student."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.data.labels import unify
from lm.errors import require
from lm.problem.protocol import Plan, Problem, Setup
from lm.saved.loading import open_stored, require_kind
from lm.saved.placement import Placement
from lm.saved.stored import Stored
from lm.tasks import Distil, NextToken
from lm.tasks.distil import TEACHER
from lm.text import Tokenizer
from lm.text.tokenizer import pieces


def distilled(setup: Setup, plan: Plan, teacher: NextToken | None = None) -> Plan:
    student: Any = plan.task
    require(
        hasattr(student, "guess"),
        f"{type(student).__name__} has no method `guess`, so it cannot be distilled. Add one, as "
        "lm.tasks.NextToken has.",
    )
    task = Distil(student, teacher, setup.distil.temperature, setup.distil.weight)
    return plan._replace(task=task)


def open_teacher(setup: Setup) -> Stored:
    """It computes in the precision that it was trained in."""
    teacher = open_stored(setup.distil.teacher, setup.distil.trust_code)
    dtype = teacher.config["model"].get("dtype", "auto")
    return dataclasses.replace(teacher, placement=Placement(dtype))


def language_teacher(setup: Setup, problem: Problem, tokenizer: Tokenizer | None) -> Stored:
    """`tokenizer` is the student's, if it has one already. Otherwise it takes the teacher's."""
    teacher = open_teacher(setup)
    require(
        teacher.made_by(problem) and not teacher.fitted,
        f"{teacher.name} is not a neural language model, so it cannot teach one. Change "
        "distil.teacher.",
    )
    assert teacher.tokenizer is not None, "a network has a tokenizer"
    require(
        tokenizer is None or pieces(tokenizer) == pieces(teacher.tokenizer),
        f"The teacher, {teacher.name}, has another vocabulary than the student. Choose one that "
        "has the same, or leave out init, so that the student takes the teacher's.",
    )
    return teacher


def taught_by(setup: Setup, plan: Plan, teacher: Stored) -> Plan:
    """A language model's `plan`, with `teacher` reading each batch beside it."""
    network, streams = teacher.network(), teacher.config["data"]["carry"]
    require(
        streams or setup.data.context <= network.context,
        f"The teacher, {teacher.name}, reads at most {network.context} tokens. Lower data.context.",
    )
    plan = plan._replace(params={**(plan.params or {}), TEACHER: teacher.params})
    return distilled(setup, plan, NextToken(network, streams and setup.data.carry))


def soft_labels(teacher: Any, texts: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """The teacher's log-probabilities, `[N, K]`. It may be a classifier of any kind."""
    require_kind(teacher, ["classifier"])
    require(hasattr(teacher, "logprobs"), f"The teacher, {teacher.name}, must give one label.")
    theirs = unify(teacher.labels, labels, teacher.name)
    require(
        sorted(theirs) == sorted(labels),
        f"The teacher, {teacher.name}, has the labels {', '.join(theirs[:20])}, and the data has "
        f"{', '.join(labels[:20])}. They must be the same.",
    )
    return np.asarray(teacher.logprobs(texts), np.float32)[:, list(map(theirs.index, labels))]
