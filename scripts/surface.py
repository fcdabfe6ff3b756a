"""What users can name, read from the code: for the reference, and for the tests of the docs."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import typing
from types import ModuleType
from typing import Any

from absl import flags as absl_flags
from flax import linen as nn

import lm
import lm.launch
from lm.cli.main import command
from lm.config.specs import plain
from lm.errors import UserError
from lm.kinds import KINDS

PARTS = ("problem", "model", "head", "task")  # A config replaces these, keys and all.

# Methods that other parts of lm call, and that are no promise to users.
INTERNAL = {
    "Attention": "attend mix views",
    "CheckpointFiles": "clear_unfinished delete none_left set_aside to_average verify_files warn",
    "Checkpoints": "restore save wait",
    "Classifier": "read score_choices scores",
    "Labelled": "folds require_classes targets trials with_unlabelled",
    "MaskFiller": "score_choices",
    "MeshShape": "sizes",
    "Tagged": "require_classes",
    "Tagger": "emissions",
    "TextModel": "documents framed pairs",
    "Tokenizer": "encode_chunk",
    "Translator": "bind read score_choices scores",
    "WordVectors": "find of_tokens rows solves",
}


def public_modules() -> list[ModuleType]:
    """All with an `__all__`, but for `lm.harness`, whose interface is lm-eval's."""
    found = pkgutil.walk_packages(lm.__path__, "lm.")
    names = [m.name for m in found if m.ispkg] + ["lm", "lm.errors", "lm.launch", "lm.testing"]
    modules = map(importlib.import_module, sorted(set(names)))
    return [module for module in modules if hasattr(module, "__all__")]


def loaded_kinds() -> dict[str, type]:
    """The classes of what `lm.load` gives, by their `kind` and name."""
    modules = [importlib.import_module(f"lm.kinds.{kind}") for kind in KINDS]
    problems = (getattr(module, name) for module in modules for name in module.__all__)
    models = (result_of(problem.load) or problem.model_class for problem in problems)
    return {f"{model.kind}: {model.__name__}": model for model in models}


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("lm.")


def result_of(function: Any) -> Any:
    """The class of lm's that `function` returns, perhaps in a list or an iterator, or None."""
    pending = [getattr(function, "__annotations__", {}).get("return")]
    for annotation in pending:
        if inspect.isclass(annotation) and is_ours(annotation):
            return annotation
        pending += typing.get_args(annotation)
    return None


def members(cls: type) -> dict[str, Any]:
    """Its public methods, and None for each field or property."""
    found: dict[str, Any] = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found |= dict.fromkeys(inspect.get_annotations(base))
        for name, value in vars(base).items():
            if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                found[name] = getattr(cls, name)
            elif isinstance(value, property | functools.cached_property):
                found[name] = None
    hidden = [name for base in cls.__mro__ for name in INTERNAL.get(base.__name__, "").split()]
    hidden += ["parent", "name", "scope", "setup"] if issubclass(cls, nn.Module) else []
    public = (name for name in found if name == "__call__" or not name.startswith("_"))
    return {n: found[n] for n in public if n not in hidden and (not found[n] or is_ours(found[n]))}


def parameters(target: Any) -> list[inspect.Parameter]:
    """Without `self`, and without those that Linen gives every module."""
    hidden = {"self"}
    if inspect.isclass(target):
        if issubclass(target, Exception) or getattr(target, "_is_protocol", False):
            return []
        hidden |= {"parent", "name"} if issubclass(target, nn.Module) else set()
    return [p for p in inspect.signature(target).parameters.values() if p.name not in hidden]


def result_fields(function: Any) -> list[str]:
    """The fields of what it returns, if that is a record, and not a model with methods."""
    result = result_of(function)
    if hasattr(result, "save") or hasattr(result, "kind"):
        return []
    if dataclasses.is_dataclass(result):
        return [field.name for field in dataclasses.fields(result) if field.name[0] != "_"]
    return list(getattr(result, "_fields", ()))


def command_flags(name: str) -> absl_flags.FlagValues:
    return command(name)[1]


def variants(name: str) -> dict[str, dict[str, Any]]:
    """A built-in config as plain values, by `NAME` and each `NAME:VARIANT`. No `init` is read."""
    get_config = importlib.import_module(f"lm.configs.{name}").get_config
    found = {name: get_config()}
    if inspect.signature(get_config).parameters:
        try:
            get_config("?")
        except UserError as error:  # It lists them, as it would to a user.
            listed = str(error).rpartition("Choose from: ")[2].rstrip(".").split(", ")
            found |= {f"{name}:{variant}": get_config(variant) for variant in listed}
    return {full: plain(config) for full, config in found.items()}
