"""What looks at the model at each validation: the files of `config.benchmarks`, and hooks."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lm.data.formats.files import find_regular
from lm.data.questions import Question, holds_questions, read_questions
from lm.errors import UserError, logging_from, require
from lm.inference import choice_accuracy, choose
from lm.metrics.scores import figures_of
from lm.problem.corpora import located
from lm.saved.loading import as_used
from lm.saved.stored import Stored, Tree

ModelHook = Callable[[int, Any], Mapping[str, float] | None]

_NAMED = re.compile(r"([\w.-]+)=(.+)")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    source: Any
    questions: Sequence[Question]  # If it has none, the model reads the file as `lm eval` does.

    def score(self, model: Any) -> dict[str, float]:
        if self.questions:
            found = choice_accuracy(choose(model, self.questions))
            figures = {"accuracy": found.accuracy}
            if self.questions[0].context and "per_character" in found.by_measure:
                figures["accuracy_per_character"] = found.by_measure["per_character"]
        else:
            scores = figures_of(model.evaluate(self.source))
            names = (name for name in (*model.metrics, "accuracy") if scores.get(name) is not None)
            figures = {name: float(scores[name]) for name in names}
        return {f"benchmark_{metric}/{self.name}": x for metric, x in figures.items()}


def files_in(benchmarks: str) -> dict[str, str]:
    """By name, from `[NAME=]FILE,...`. A name is by default the file's, less its suffixes."""
    require(isinstance(benchmarks, str), "benchmarks is one text, as in 'a.jsonl,b.jsonl'.")
    files: dict[str, str] = {}
    for entry in filter(None, map(str.strip, benchmarks.split(","))):
        if (named := _NAMED.fullmatch(entry)) and not os.path.exists(entry):
            name, file = named.groups()
        else:
            stems = (part.partition(".")[0] for part in reversed(re.split("[/:]", entry)))
            name, file = next((s for s in stems if re.fullmatch(r"[\w-]+", s)), "benchmark"), entry
        require(name not in files, f"Two benchmarks are named {name}. Write one as NAME={file}.")
        files[name] = file
    return files


def read_benchmarks(benchmarks: str) -> list[Benchmark]:
    found = []
    for name, file in files_in(benchmarks).items():
        find_regular(source := located(file))
        questions = read_questions(source) if holds_questions(source) else []
        answered = [question for question in questions if question.answer is not None]
        require(
            answered or not questions,
            f"The benchmark {file} has no answers. Give each record a field named answer.",
        )
        found.append(Benchmark(name, source, answered))
    return found


def measure(
    model: Any, step: int, benchmarks: Sequence[Benchmark], hooks: Sequence[ModelHook]
) -> dict[str, float]:
    figures: dict[str, float] = {}
    for benchmark in benchmarks:
        try:
            with logging_from(logging.ERROR):  # `check` has said it all once.
                figures |= benchmark.score(model)
        except UserError as error:  # A file that has gone is not worth a run.
            _log.warning("The benchmark %s is left out at step %d: %s", benchmark.name, step, error)
    for hook in hooks:
        try:
            figures |= {str(k): float(x) for k, x in (hook(step, model) or {}).items()}
        except Exception as error:
            raise UserError(
                f"The hook {getattr(hook, '__name__', type(hook).__name__)} failed at step {step} "
                f"({type(error).__name__}: {error}). It must return numbers by name, or None. The "
                "run is saved. Mend the hook, and train again."
            ) from error
    if figures:
        _log.info("%s", "  ".join(f"{name} {x:.4f}" for name, x in figures.items()))
    return figures


def check(model: Any, benchmarks: Sequence[Benchmark]) -> None:
    """Refuses one that this kind of model cannot be scored on."""
    for benchmark in benchmarks:
        try:
            dataclasses.replace(benchmark, questions=benchmark.questions[:1]).score(model)
        except UserError as error:
            raise UserError(f"The benchmark {benchmark.name} cannot be scored: {error}") from error


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The trainer's `Observer`. Process 0 scores a copy of the weights while the others wait."""

    stored: Stored  # The run's model, but for its weights.
    benchmarks: Sequence[Benchmark]
    hooks: Sequence[ModelHook]

    def check(self, params: Tree) -> None:
        if self.benchmarks:
            self._with_model(params, lambda model: check(model, self.benchmarks))

    def __call__(self, step: int, params: Tree) -> Any:
        return self._with_model(params, lambda m: measure(m, step, self.benchmarks, self.hooks))

    def _with_model(self, params: Tree, work: Callable[[Any], Any]) -> Any:
        import jax

        from lm.tasks.distil import without_teacher
        from lm.training import processes

        def on_copy() -> Any:
            # The next step consumes the trainer's arrays, and a hook may keep its model.
            own = as_used(jax.tree.map(np.array, without_teacher(params)), self.stored.config)
            return work(dataclasses.replace(self.stored, read_params=lambda: own).load())

        with jax.set_mesh(None):
            return processes.on_leader(on_copy)
