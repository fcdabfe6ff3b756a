"""A config that knows which of its keys the user set, and which hold a built-in default."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from ml_collections import ConfigDict

from lm.config.names import resolve
from lm.config.trust import CALL


class Section(ConfigDict):
    """Setting a key, even to the value that it has, takes it out of `_at_default`."""

    _at_default: frozenset[str] = frozenset()
    _builtin: str = ""

    def __setitem__(self, key: str, value: Any) -> None:
        is_new_part = self.is_locked and key not in self and is_optional_part(self, key)
        with self.unlocked() if is_new_part else contextlib.nullcontext():
            super().__setitem__(key, value)
        self.__dict__["_at_default"] = self._at_default - {key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # A copy is made of the fields alone.
        marks = {"_at_default", "_builtin", "_original"} & set(state)
        self.__dict__.update({key: state[key] for key in marks})


def is_optional_part(part: ConfigDict, name: str) -> bool:
    """An argument whose default is None, such as a network's `block`, is a key once it is set."""
    arguments = inspect.signature(resolve(part[CALL])).parameters if CALL in part else {}
    return name in arguments and arguments[name].default is None


def section(**values: Any) -> ConfigDict:
    """A config to which a typo cannot add a key, but in which a value may change its type."""
    return Section(values, type_safe=False).lock()


def given_keys(config: ConfigDict, prefix: str = "") -> Iterator[str]:
    """The dotted keys of the values that are not marked as defaults."""
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            yield from given_keys(value, f"{prefix}{key}.")
        elif key not in vars(config).get("_at_default", ()):
            yield prefix + key


def mark_defaults(config: ConfigDict, given: Collection[str] = (), prefix: str = "") -> ConfigDict:
    """Marks all values as defaults, but for those of the dotted keys that are `given`."""
    vars(config)["_at_default"] = frozenset(key for key in config if prefix + key not in given)
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            mark_defaults(value, given, f"{prefix}{key}.")
    return config


def mark_builtin(config: ConfigDict, name: str) -> ConfigDict:
    """Says that `config` is the built-in one of this name, as it is shipped."""
    vars(config)["_builtin"] = name
    return mark_defaults(config)


def builtin_of(config: ConfigDict) -> str:
    """The built-in config that it began as, such as `text:lstm`, if any."""
    return str(vars(config).get("_builtin", ""))
