"""What scores a completion: a check against an answer, the user's function, or a model."""

import asyncio
import collections
import contextlib
import copy
import decimal
import functools
import inspect
import math
import re
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lm import storage
from lm.config.names import resolve
from lm.config.rewards import CHECKS, Term, terms_of
from lm.config.trust import StoredName
from lm.data.preferences import Response
from lm.data.prompts import Prompt, Prompts
from lm.errors import Unavailable, UserError, require, require_choice
from lm.readable import excerpt
from lm.saved.directory import RunDirectory
from lm.saved.loading import load

# A minus is a sign only where it cannot be a subtraction or a dash.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)")
_ANSWERS = ("answer", "solution", "target", "response", "completion")
_GOOD_LABELS = ("positive", "pos", "good", "1")


class Sample(NamedTuple):
    prompt: Prompt
    text: str
    ids: list[int]

    @property
    def completion(self) -> Any:
        """In the prompt's form: a text, or a list of one message."""
        is_text = isinstance(self.prompt.content, str)
        return self.text if is_text else [{"role": "assistant", "content": self.text}]

    def __str__(self) -> str:
        return (
            f"{self.prompt.file}, line {self.prompt.line} (the prompt {excerpt(self.prompt.text)!r}"
            f", with the completion {excerpt(self.text)!r})"
        )


class Scored(NamedTuple):
    rewards: list[float]  # The weighted sums. NaN where every function gave None.
    metrics: dict[str, list[float]]  # Each term of several, and what functions logged.
    columns: dict[str, list[str]]  # What functions logged of each sample.


def exact_match(completion: str, answer: Any) -> bool:
    """But for the white space round each. A table's 12.0 is 12."""
    is_whole = isinstance(answer, float) and answer.is_integer()
    return completion.strip() == str(int(answer) if is_whole else answer).strip()


def last_number(completion: str, answer: Any) -> bool:
    """Whether the last numbers of the two have the same value."""
    return _last_number(completion) == _last_number(answer)


def _last_number(text: Any) -> decimal.Decimal | None:
    if type(text) in (int, float):
        return decimal.Decimal(str(text))
    found = _NUMBER.findall(str(text).replace("\u2212", "-").replace("$", ""))
    return decimal.Decimal(found[-1].replace(",", "")) if found else None


class Reward:
    """`task.reward`, for these prompts. What can be checked before any sampling is checked here."""

    def __init__(
        self, reward: str, parts: Sequence[Prompts], trust_code: bool = False, answer: str = ""
    ):
        self._terms = terms_of(reward)
        require(self._terms, "There is no reward. Add --config.task.reward=FILE.py:FUNCTION.")
        self._fields = list(dict.fromkeys(name for part in parts for name in part.fields))
        self._functions = functions_of(reward)
        self._scorers = [
            self._function(term)
            if term.is_function
            else (_model(term, trust_code) if term.model else _check(term.name, parts, answer))
            for term in self._terms
        ]

    def __call__(self, samples: Sequence[Sample], step: int = 0, steps: int = 0) -> Scored:
        scored = Scored([], collections.defaultdict(list), {})
        extras = {  # As TRL gives them.
            "trainer_state": types.SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, x: scored.metrics[f"logged/{name}"].append(float(x)),
            "log_extra": lambda name, values: scored.columns.update({name: list(map(str, values))}),
        }
        each = np.array(
            [
                _checked(term.name, functools.partial(score, extras=extras), samples)
                for term, score in zip(self._terms, self._scorers, strict=True)
            ]
        )
        if len(self._terms) > 1:
            for term, values in zip(self._terms, each, strict=True):
                scored.metrics[f"reward/{term.name}"] = values.tolist()
        total = np.array([term.weight for term in self._terms]) @ np.nan_to_num(each)
        return scored._replace(rewards=np.where(np.isnan(each).all(0), np.nan, total).tolist())

    def _function(self, term: Term) -> Callable[..., Any]:
        function = self._functions[term.name]
        signature = inspect.signature(function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        # So that `**fields` holds only lists, the others go to a function that names them.
        code = getattr(inspect.unwrap(function), "__code__", None)
        named = {*signature.parameters, *(_constants(code) if takes_all else ())}

        def arguments(samples: Sequence[Sample], extras: dict[str, Any]) -> dict[str, Any]:
            lists = {name: [s.prompt.fields.get(name) for s in samples] for name in self._fields}
            lists["prompts"] = [sample.prompt.content for sample in samples]
            lists["completions"] = [sample.completion for sample in samples]
            lists["completion_ids"] = [sample.ids for sample in samples]
            given = {name: x for name, x in lists.items() if takes_all or name in named}
            copies = {name: list(map(copy.deepcopy, x)) for name, x in given.items()}
            return copies | {name: x for name, x in extras.items() if name in named}

        try:
            signature.bind(
                **arguments([], dict.fromkeys(("trainer_state", "log_metric", "log_extra")))
            )
        except TypeError as error:
            raise UserError(
                f"The reward {term.name} cannot be called: {error}. It is given, by keyword: "
                f"{', '.join(['prompts', 'completions', 'completion_ids', *self._fields])}."
            ) from None

        def score(samples: Sequence[Sample], extras: dict[str, Any]) -> Any:
            result = function(**arguments(samples, extras))
            if not inspect.isawaitable(result):
                return result
            with ThreadPoolExecutor(1) as thread:  # This one may have a loop running already.
                return thread.submit(_event_loop().run_until_complete, result).result()

        return score


def _constants(code: Any) -> Iterator[Any]:
    for constant in getattr(code, "co_consts", ()):
        yield from _constants(constant) if inspect.iscode(constant) else [constant]


def functions_of(reward: str) -> dict[str, Callable[..., Any]]:
    """Runs the user's files. Those that a stored config names need trust, and are its copies."""
    functions = {}
    for name in (term.name for term in terms_of(reward) if term.is_function):
        target = name
        if isinstance(reward, StoredName):
            target = StoredName(name.rpartition("/")[2])
            vars(target).update(vars(reward))
        try:
            functions[name] = resolve(target)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"The reward {name} cannot be loaded: {_cause(error)}.") from error
        require(callable(functions[name]), f"The reward {name} is not a function.")
    return functions


def _checked(name: str, score: Callable[..., Any], samples: Sequence[Sample]) -> list[float]:
    """A finite number for each sample, or NaN for a None, which means that it does not apply."""
    kept = "The run is saved. Mend the reward, and run the same command again."
    try:
        values = score(samples)
        values = list(values) if isinstance(values, Iterator) else values
    except Unavailable:
        raise
    except Exception as error:
        where = _culprit(score, samples, error)
        raise UserError(f"The reward {name} raised {_cause(error)}, on {where}. {kept}") from error
    values = values.tolist() if hasattr(values, "tolist") else values
    is_list = isinstance(values, list | tuple)
    require(
        is_list and len(values) == len(samples),
        f"The reward {name} returned {f'{len(values)} values' if is_list else repr(values)[:60]} "
        f"for {len(samples)} completions, the first of which is for {samples[0]}. It must return "
        f"a list of that length. {kept}",
    )
    numbers = list(map(_number, values))
    for sample, value, number in zip(samples, values, numbers, strict=True):
        if value is not None and not abs(number) < 1e30:
            raise UserError(
                f"The reward {name} returned {'NaN' if value != value else repr(value)[:60]} for "
                f"{sample}. It must be a finite number, or None if it does not apply. {kept}"
            )
    return numbers


def _number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return math.nan if isinstance(value, str) else float(value)
    return math.nan


def _culprit(score: Callable[..., Any], samples: Sequence[Sample], error: Exception) -> str:
    """The first sample that, by itself, raises the same."""
    for sample in samples:
        try:
            list(score([sample]))
        except Exception as again:
            if (type(again), str(again)) == (type(error), str(error)):
                return str(sample)
    return f"the batch that begins with {samples[0]}"


def _cause(error: Exception) -> str:
    """With the line at which the user's code began to fail."""
    frames = [
        frame
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(("lm_file_", "__main__"))
    ]
    place = f" ({frames[-1].f_code.co_filename}, line {frames[-1].f_lineno})" if frames else ""
    return " ".join(f"{type(error).__name__}: {error}".split()) + place


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client's connections belong to the loop that made them."""
    return asyncio.new_event_loop()


def _check(name: str, parts: Sequence[Prompts], field: str) -> Callable[..., Any]:
    """An answer may be a list, of which any will do."""
    check, spelt = (
        {"exact_match": exact_match, "last_number": last_number}[name],
        {field.casefold(): field for field in parts[0].fields},
    )
    field = field or next((spelt[usual] for usual in _ANSWERS if usual in spelt), "answer")

    def answers(prompt: Prompt) -> list[Any]:
        given = prompt.fields.get(field)
        found = given if isinstance(given, list) else [given]
        return [a for a in found if isinstance(a, str | int | float) and a == a and str(a).strip()]

    for prompt in (prompt for part in parts for prompt in part.rows):
        place = f"{prompt.file}, line {prompt.line}: the reward {name} needs"
        require(
            answers(prompt),
            f"{place} an answer in the field {field!r}. Set data.label_field or task.reward.",
        )
        require(
            name != "last_number" or None not in map(_last_number, answers(prompt)),
            f"{place} a number in the field {field!r}. Mend the record, or set task.reward.",
        )
    return lambda samples, extras: [
        any(check(sample.text, answer) for answer in answers(sample.prompt)) for sample in samples
    ]


def _model(term: Term, trust_code: bool) -> Callable[..., Any]:
    """Its score for the whole text if it has `score_responses`, or its probability of a label."""
    place = RunDirectory.of_model(term.model).path
    exists = term.model.startswith(storage.HUB) or storage.exists(place)
    require(
        exists and not term.model.endswith(".py"),
        f"task.reward has {term.name!r}, which is neither a model nor one of {', '.join(CHECKS)}. "
        "A function is named as FILE.py:FUNCTION.",
    )
    model, label = load(term.model, trust_code), term.name.partition("#")[2]
    if hasattr(model, "score_responses"):
        require(not label, f"{term.model} gives a score, and has no labels. Leave out #{label}.")
        return lambda samples, extras: model.score_responses(
            [Response.of(sample.prompt.content, sample.completion) for sample in samples]
        )
    require(
        hasattr(model, "labels") and hasattr(model, "logprobs"),
        f"{term.model} is a {model.kind.replace('_', ' ')}, and a reward needs a reward model or a "
        "classifier.",
    )
    usual = [own for own in model.labels if own.casefold() in _GOOD_LABELS]
    require(
        label or (len(usual) == 1 and (usual != ["1"] or len(model.labels) == 2)),
        f"Say which label of {term.model} is to be rewarded, as in task.reward={term.model}#"
        f"{model.labels[-1]}. It has: {', '.join(model.labels[:20])}.",
    )
    require_choice(f"label of {term.model}", label or usual[0], model.labels)
    column = list(model.labels).index(label or usual[0])
    return lambda samples, extras: np.exp(model.logprobs(list(map(_whole, samples)))[:, column])


def _whole(sample: Sample) -> str:
    is_text = isinstance(sample.prompt.content, str)
    return sample.prompt.text + ("" if is_text else "\n") + sample.text
