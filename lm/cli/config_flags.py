"""`--config` and its `--config.KEY=VALUE` overrides.

ml_collections' own flag would insist on their order, and could not suggest a key from another
section or swap one mixer for another.
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.ui.flags import refuse_argument

_PREFIX = "--config."


def define_config(flags: FlagValues, default: str) -> None:
    text = (
        "A built-in config or a .py file, with an optional :variant. --config.KEY=VALUE sets a key."
    )
    absl_flags.DEFINE_string("config", default, text, flag_values=flags)


def overrides(flags: FlagValues, arguments: list[str]) -> dict[str, str]:
    """Reads `--config.k=v`, `--config.k v`, and for a Boolean `--config.k` and `--noconfig.k`."""
    found, rest = {}, list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument.startswith("--noconfig."):
            argument = f"--{argument.removeprefix('--no')}=False"
        if not argument.startswith(_PREFIX):
            refuse_argument(argument, flags)
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "True"
        found[key] = value
    return found
