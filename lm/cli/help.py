"""A command's help: all its flags, in groups by the module that defines them."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable

from absl.flags import Flag, FlagValues

_WIDTH, _INDENT = 100, 24


def help_text(run: Callable[..., object], flags: FlagValues) -> str:
    groups = (
        "\n".join([f"{title}:", *map(_entry, members)])
        for title, members in flag_groups(flags).items()
    )
    return "\n\n".join([str(inspect.getdoc(run)), *groups])


def flag_groups(flags: FlagValues) -> dict[str, list[Flag]]:
    """A module that defines flags for other commands names their group in `FLAG_GROUP`."""
    groups: dict[str, list[Flag]] = {"Options": []}
    for name, members in flags.flags_by_module_dict().items():
        title = getattr(importlib.import_module(name), "FLAG_GROUP", "Options")
        groups.setdefault(title, []).extend(members)
    return groups


def meaning(flag: Flag) -> str:
    """Its help, without what absl adds to it."""
    text = re.sub(r"^<\S+>: ", "", " ".join(flag.help.split()))
    return re.sub(r";? repeat this option.*", " Repeatable.", text)


def _entry(flag: Flag) -> str:
    choices = "|".join(getattr(flag.parser, "enum_values", ()))
    name = f"  --{flag.name}={choices}" if choices else f"  --{flag.name}"
    shown = flag.default is not False and flag.default not in (None, "", [])
    text = meaning(flag) + (f" Default: {flag.default}." if shown else "")
    lines = textwrap.wrap(text, _WIDTH - _INDENT, break_on_hyphens=False)
    first = name.ljust(_INDENT) if len(name) < _INDENT else f"{name}\n{'':{_INDENT}}"
    return first + f"\n{'':{_INDENT}}".join(lines)
