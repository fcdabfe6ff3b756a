"""A config names a callable and holds its arguments. There is no registry."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from lm.config.names import name_of, resolve
from lm.config.sections import given_keys, mark_defaults, section
from lm.config.trust import CALL, is_part
from lm.errors import UserError, require_choice


def defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """The defaults of `target` that a flag can set, so that each is written only once."""
    parameters = inspect.signature(target).parameters.values()
    supplied = getattr(target, "SUPPLIED", ())  # By the part that holds it.
    return {
        p.name: p.default for p in parameters if _is_plain(p.default) and p.name not in supplied
    }


def spec(target: Callable[..., Any], /, **arguments: Any) -> ConfigDict:
    """A config for calling `target`. An argument may be another `spec`, or a dict of them."""
    _require_settings(target, arguments)
    config = section(**{CALL: name_of(target)}, **defaults(target) | arguments)
    if target.__module__.startswith("lm."):  # The defaults of the user's own class are the user's.
        mark_defaults(config, {*given_keys(config)} - (defaults(target).keys() - arguments.keys()))
    return config


def spec_of(part: Any) -> Any:
    """The plain `spec` that builds `part` again, if that is a dataclass such as a Linen module."""
    if isinstance(part, Mapping):
        return {key: spec_of(value) for key, value in part.items()}
    if not dataclasses.is_dataclass(part):
        return plain(part)
    names = (
        field.name for field in dataclasses.fields(part) if field.name not in ("parent", "name")
    )
    return {CALL: name_of(type(part))} | {name: spec_of(vars(part)[name]) for name in names}


def build(config: ConfigDict | Mapping[str, Any], /, **more: Any) -> Any:
    """Calls what `config` names, after building its arguments."""

    def built(value: Any) -> Any:
        if isinstance(value, ConfigDict | Mapping):
            return build(value)
        return tuple(map(built, value)) if isinstance(value, list | tuple) else value

    arguments = {key: built(value) for key, value in config.items() if key != CALL}
    if CALL not in config:
        return arguments
    target = resolve(config[CALL])
    _require_settings(target, arguments)
    return target(**arguments | more)


def wanted(config: ConfigDict | Mapping[str, Any], /, **offered: Any) -> dict[str, Any]:
    """Those of the `offered` arguments that the callable takes, and that `config` does not set."""
    signature = inspect.signature(resolve(config[CALL]))
    return {k: v for k, v in offered.items() if k not in config and _takes(signature, k)}


def plain(config: Any) -> Any:
    """`config` as it would come back from JSON."""
    if isinstance(config, ConfigDict | Mapping):
        return {key: plain(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [plain(value) for value in config]
    if config is None or _is_plain(config):
        return config
    if hasattr(config, "__fspath__"):
        return str(config)
    raise UserError(
        f"A config cannot store {config!r}. Write it as spec(Class, ...), or as a number or text."
    )


def from_plain(saved: Mapping[str, Any]) -> ConfigDict:
    def restored(value: Any) -> Any:
        if isinstance(value, Mapping):
            return from_plain(value)
        return tuple(map(restored, value)) if isinstance(value, list) else value

    return section(**{key: restored(value) for key, value in saved.items()})


def completed(saved: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, a plain config, with the keys that later releases added, at their defaults.

    Those of a `spec` are its callable's, if that is lm's own, and any others are in `usual`.
    """
    if CALL in saved:
        usual = plain(defaults(resolve(saved[CALL]))) if is_part(saved[CALL]) else {}
    return dict(usual) | {
        key: completed(value, usual.get(key) or {}) if isinstance(value, Mapping) else value
        for key, value in saved.items()
    }


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves by their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        leaves |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return leaves


def called(config: Any) -> list[str]:
    """Every name that building `config` would call."""
    if isinstance(config, ConfigDict | Mapping):
        own = [config[CALL]] if CALL in config else []
        return own + called(list(config.values()))
    return (
        [n for value in config for n in called(value)] if isinstance(config, list | tuple) else []
    )


def foreign_calls(config: Any) -> list[str]:
    """Those of `called` that are not lm's own parts."""
    return [name for name in called(config) if not is_part(name)]


def _require_settings(target: Callable[..., Any], names: Iterable[str]) -> None:
    signature = inspect.signature(target)
    for name in names:
        if not _takes(signature, name):
            require_choice(f"setting of {target.__name__}", name, signature.parameters)


def _takes(signature: inspect.Signature, name: str) -> bool:
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)
