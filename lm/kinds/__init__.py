"""One folder for each kind of model, named as its `kind`. Nothing else tells them apart.

A folder has the kind's problems, its `model.py` unless other kinds share that class, and a
`show.py` of the form that `lm.problem.show` describes. Kinds do not import each other.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from lm.errors import require

KINDS = tuple(module.name for module in pkgutil.iter_modules(__path__))


def kind_of(problem: str) -> str:
    """By the name of a problem's class, or "" for a user's own."""
    return next((kind for kind in KINDS if problem.startswith(f"{__name__}.{kind}.")), "")


def show_for(kind: str) -> ModuleType:
    """A user's own kind is shown through the `Model` protocol alone."""
    return importlib.import_module(
        f"{__name__}.{kind}.show" if kind in KINDS else "lm.problem.show"
    )


def contents_of(model: Any) -> Any:
    """The `Contents` of a model that is in memory."""
    require(
        getattr(model, "kind", "") in KINDS,
        f"A {type(model).__name__} is not one of the models that lm.load gives. Put a language "
        "model in an lm.inference.TextModel. A kind of your own is stored by its run.",
    )
    return importlib.import_module(f"{__name__}.{model.kind}.problem").contents(model)
