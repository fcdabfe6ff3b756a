"""Works out how a file names its right answers: by text, by name, by number or by letter."""

import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lm.data.labels import clean_label
from lm.errors import UserError, require_choice


class AnswerKey(NamedTuple):
    """One question's answer as written, and what it could refer to."""

    place: str
    answer: str
    choices: Sequence[str]
    names: Sequence[str]  # Of the choices' fields, or as the record lists them.


# How each reading spells a question's choices.
READINGS: dict[str, Callable[[AnswerKey], Sequence[object]]] = {
    "names": lambda key: key.names,
    "texts": lambda key: key.choices,
    "from0": lambda key: range(len(key.choices)),
    "from1": lambda key: range(1, len(key.choices) + 1),
    "letters": lambda key: string.ascii_uppercase[: len(key.choices)],
}
_WITHHELD = ("", "-1")  # As in the test parts of public data sets.


def resolve_answers(keys: Sequence[AnswerKey], reading: str = "") -> list[int | None]:
    """The index of each right choice, or None. One reading must fit the whole file."""
    if reading:
        require_choice("way to give answers", reading, READINGS)
    read = {name: [_index(key, name) for key in keys] for name in READINGS if reading in ("", name)}
    misfits = {
        name: [k for k, i in zip(keys, found, strict=True) if i is None and not _is_withheld(k)]
        for name, found in read.items()
    }
    best = min(read, key=lambda name: len(misfits[name]))
    if misfits[best]:
        key = misfits[best][0]
        spellings = ", ".join(repr(str(choice)[:30]) for choice in READINGS[best](key))
        raise UserError(
            f"{key.place}: the answer {key.answer[:60]!r} is none of the choices"
            f"{': ' if spellings else ''}{spellings}. Give all answers in one way: as the "
            "choice's text, field, number or letter."
        )
    rivals = [name for name in read if not misfits[name] and read[name] != read[best]]
    if rivals and best != "names":  # A file's own names for its choices leave no doubt.
        raise UserError(
            f"The answers, as at {keys[0].place}, can be read in more than one way. Pass "
            f"--answers_are={best} or --answers_are={rivals[0]}."
        )
    return read[best]


def _index(key: AnswerKey, reading: str) -> int | None:
    answer = clean_label(key.answer)
    spellings = [clean_label(str(choice)) for choice in READINGS[reading](key)]
    for fold in (str, str.casefold):  # Choices may differ in nothing but case.
        if answer and fold(answer) in (folded := list(map(fold, spellings))):
            return folded.index(fold(answer))
    return None


def _is_withheld(key: AnswerKey) -> bool:
    return clean_label(key.answer) in _WITHHELD
