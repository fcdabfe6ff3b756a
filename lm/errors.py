"""Errors that a user can act on, and the exit statuses that schedulers read."""

import contextlib
import difflib
import functools
import importlib
import logging
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TypeVar

__all__ = ["Diverged", "UserError"]

EXIT_USER_ERROR = 2
EXIT_DIVERGED = 3
EXIT_RESTART = 75  # sysexits' EX_TEMPFAIL: the run is saved, and the same command goes on with it.
EXIT_INTERRUPTED = 130

Array = TypeVar("Array")


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it and exit 2."""


class Diverged(RuntimeError):
    """Training blew up, and rolling back did not cure it."""


class Unavailable(RuntimeError):
    """Something that the run needs did not answer. Commands exit 1, so launchers try again."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_finite(weights: Array, name: str) -> Array:
    """`weights`. With one NaN among them, a model would still give labels, hits and an accuracy."""
    import numpy as np

    require(
        np.isfinite(weights).all(),  # type: ignore[call-overload]
        f"The array {name} holds a NaN or an infinity, so the model's results would mean nothing. "
        "Get a fresh copy of the model, or train it again.",
    )
    return weights


@functools.cache  # A corpus is read several times.
def warn_once(message: str) -> None:
    logging.getLogger("lm").warning("%s", message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them if none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def require_choice(setting: str, value: str, known: Iterable[str]) -> None:
    choices = list(known)
    if value not in choices:
        raise UserError(f"Unknown {setting} {value!r}. {did_you_mean(str(value), choices)}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {module.partition('.')[0]}, which is not installed. "
            f'In your clone of lm, run: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def logging_from(least: int) -> Iterator[None]:
    """Within it, lm logs nothing below the level `least`."""
    logger = logging.getLogger("lm")
    level = logger.level
    logger.setLevel(max(level, least))
    try:
        yield
    finally:
        logger.setLevel(level)
