"""Sets a config's keys from text, as `--config.a.b=v` does."""

import ast
import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lm.config.names import name_of, resolve
from lm.config.sections import is_optional_part
from lm.config.specs import CALL, flatten, spec
from lm.errors import UserError, did_you_mean

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def override(config: ConfigDict, key: str, value: Any) -> None:
    """Text is read as the type of the value that it replaces.

    In place of a `spec` it names another callable, such as `LSTM` or `my.py:Mixer`, or is `None`.
    The callable that is there already keeps its settings.
    """
    parent, last = _place(config, key)
    if callable(value) and isinstance(parent[last], str):  # Such as a reward.
        value = name_of(value)
    parent[last] = _parse(key, value, parent[last]) if isinstance(value, str) else value


def with_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config`, with these values by dotted key. Text from data never names code."""
    config = copy.deepcopy(config)
    for key, value in settings.items():
        parent, last = _place(config, key)
        parent[last] = value
    return config


def _place(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    *path, last = key.split(".")
    parent: Any = config
    for part in path:
        parent = parent.get(part) if isinstance(parent, ConfigDict) else None
    if isinstance(parent, ConfigDict) and last not in parent and is_optional_part(parent, last):
        parent[last] = None
    if not isinstance(parent, ConfigDict) or last not in parent.keys():  # noqa: SIM118
        keys = list(flatten(config))
        same_ending = [known for known in keys if known.rpartition(".")[2] == last]
        hint = f"Did you mean {same_ending[0]}?" if same_ending else did_you_mean(key, keys)
        raise UserError(f"The config has no key {key}. {hint}")
    return parent, last


def _parse(key: str, text: str, old: Any) -> Any:
    if isinstance(old, str):
        return text
    if isinstance(old, ConfigDict) and CALL not in old:
        raise UserError(f"{key} is a section. Set one of its keys: {', '.join(old)}.")
    if old is None or isinstance(old, ConfigDict):
        qualified = text if "." in text else f"lm.layers.{text}"
        if text.lower() == "none":
            return None
        new = spec(resolve(qualified))
        if old is None or old[CALL] != new[CALL]:
            return new
        old[CALL] = new[CALL]  # It now counts as given, while its settings count as they did.
        return old
    with contextlib.suppress(ValueError, KeyError, SyntaxError, TypeError):
        if isinstance(old, bool):
            return _BOOLEANS[text.lower()]
        if isinstance(old, tuple):
            return tuple(ast.literal_eval(f"[{text.strip('()[]')}]"))
        if isinstance(old, int) and text.lstrip("+-").replace("_", "").isdecimal():
            return int(text)
        if math.isfinite(number := float(text)) and (isinstance(old, float) or number.is_integer()):
            return type(old)(number)
    kinds = {bool: "True or False", int: "a whole number", float: "a finite number"}
    raise UserError(f"{key} must be {kinds.get(type(old), 'a list such as 1,2')}, not {text!r}.")
