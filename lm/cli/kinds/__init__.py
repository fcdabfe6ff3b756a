"""What `lm eval` and `lm predict` do with each kind of model.

A module here is named for a model's `kind`. For each of the two commands that it serves, it has
`define_eval(flags)` and `run_eval(model, flags)`, or the same for `predict`. None imports jax.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from absl.flags import FlagValues

from lm.cli.flags import refuse_flags
from lm.errors import require


def define(command: str, flags: FlagValues) -> None:
    for module in _serving(command).values():
        own = _own_flags(module, command)
        for name in own:
            if name not in flags:
                flags[name] = own[name]
            flags.register_flag_by_module(module.__name__, own[name])


def run(command: str, model: Any, flags: FlagValues) -> None:
    """A flag of another kind is refused, not ignored."""
    modules, described = _serving(command), model.kind.replace("_", " ")
    require(
        model.kind in modules,
        f"{model.name} is a {described}, which `lm {command}` does not take. See `lm --help`.",
    )
    own = _own_flags(modules[model.kind], command)
    for name in {name for module in modules.values() for name in _own_flags(module, command)}:
        if name not in own:
            refuse_flags(model, flags, [name])
        elif not flags[name].present:
            flags[name].value = own[name].default
    getattr(modules[model.kind], f"run_{command}")(model, flags)


def _serving(command: str) -> dict[str, ModuleType]:
    kinds = (module.name for module in pkgutil.iter_modules(__path__))
    modules = {kind: importlib.import_module(f"{__name__}.{kind}") for kind in kinds}
    return {kind: module for kind, module in modules.items() if hasattr(module, f"run_{command}")}


def _own_flags(module: ModuleType, command: str) -> FlagValues:
    flags = FlagValues()
    getattr(module, f"define_{command}")(flags)
    return flags
