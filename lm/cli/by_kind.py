"""Hands a command over to the `show.py` of the model's kind."""

from types import ModuleType
from typing import Any

from absl.flags import FlagValues

from lm.errors import require
from lm.kinds import KINDS, show_for
from lm.saved.loading import load
from lm.ui.flags import placement, refuse_flags


def define(command: str, flags: FlagValues) -> None:
    """The flags of every kind, since the model is not known until they are parsed."""
    for module in _serving(command):
        own = own_flags(module, command)
        for name in own:
            if name not in flags:
                flags[name] = own[name]
            flags.register_flag_by_module(module.__name__, own[name])


def run(command: str, flags: FlagValues) -> None:
    model = load(flags.model, flags.trust_code, **placement(flags))
    module = show_for(model.kind)
    takers = " or a ".join(kind for kind in KINDS if show_for(kind) in _serving(command))
    require(
        hasattr(module, f"run_{command}"),
        f"{model.name} is a {model.kind.replace('_', ' ')}, and `lm {command}` needs a "
        f"{takers.replace('_', ' ')}. See `lm --help`.",
    )
    own = settle_flags(command, model, flags)
    for name in own:
        if not flags[name].present:
            flags[name].value = own[name].default
    getattr(module, f"run_{command}")(model, flags)


def settle_flags(command: str, model: Any, flags: FlagValues) -> FlagValues:
    """Gives the flags of the model's kind. One of another kind is refused, not ignored."""
    own = own_flags(show_for(model.kind), command)
    every = {name for module in _serving(command) for name in own_flags(module, command)}
    refuse_flags(model, flags, sorted(every - set(own)))
    return own


def own_flags(module: ModuleType, command: str) -> FlagValues:
    flags = FlagValues()
    getattr(module, f"define_{command}")(flags)
    return flags


def _serving(command: str) -> list[ModuleType]:
    return [module for module in map(show_for, KINDS) if hasattr(module, f"define_{command}")]
