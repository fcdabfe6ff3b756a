"""Flags that several commands share."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.errors import UserError, did_you_mean, require
from lm.saved.placement import DTYPES, with_devices

_PREFIX = "--config."


def define_json(flags: FlagValues) -> None:
    absl_flags.DEFINE_bool("json", False, "Print JSON.", flag_values=flags)


def define_trust(flags: FlagValues) -> None:
    text = "Let a run import the code that its config names from outside lm."
    absl_flags.DEFINE_bool("trust_code", False, text, flag_values=flags)


def define_placement(flags: FlagValues) -> None:
    text = "A network's precision. auto is float32, but generates in bfloat16 on an accelerator."
    absl_flags.DEFINE_enum("dtype", "auto", DTYPES, text, flag_values=flags)
    text = "Spread a network over the devices, as in fsdp=2,tensor=4. Default: one device."
    absl_flags.DEFINE_string("mesh", None, text, flag_values=flags)


def placement(flags: FlagValues) -> dict[str, Any]:
    """`dtype` and `mesh`, as `lm.load` takes them."""
    return {"dtype": flags.dtype, "mesh": with_devices(flags.mesh)}


def define_model(flags: FlagValues, is_run: bool = True) -> None:
    text = "A run directory, an ARPA file, a folder in Hugging Face's layout, or hf:ORG/NAME."
    absl_flags.DEFINE_string("model", None, text, required=True, flag_values=flags)
    define_trust(flags)
    if is_run:
        define_placement(flags)


def define_model_list(flags: FlagValues) -> None:
    """For a command that takes several models and one text."""
    flags.set_gnu_getopt()  # Go on reading flags after the models.
    define_trust(flags)
    define_placement(flags)
    define_json(flags)
    text = "A file, folder or glob of text."
    absl_flags.DEFINE_string("data", None, text, required=True, flag_values=flags)
    define_split(flags)
    define_text_field(flags)


def define_split(flags: FlagValues) -> None:
    text = "Whether a document is a whole file or one line. Default: as in training."
    absl_flags.DEFINE_enum("split", None, ["file", "lines"], text, flag_values=flags)


def define_text_field(flags: FlagValues) -> None:
    text = "The field of each record that holds its text. Default: as in training."
    absl_flags.DEFINE_string("text_field", None, text, flag_values=flags)


def define_label_field(flags: FlagValues) -> None:
    text = "The field or column that holds the right answers. Default: as in training."
    absl_flags.DEFINE_string("label_field", None, text, flag_values=flags)


def define_too_long(flags: FlagValues) -> None:
    text = (
        "cut: read only the beginning of a text that the context cannot hold. Otherwise a "
        "classifier or an encoder reads it in passages (split), and a translator stops (refuse)."
    )
    absl_flags.DEFINE_string("too_long", None, text, flag_values=flags)


def given(flags: FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """Those of the flags that are on the command line."""
    return {name: flags[name].value for name in names if flags[name].present}


def text_field(flags: FlagValues, usual: str) -> str:
    """The flag's, or else the model's `usual` one."""
    return usual if flags.text_field is None else str(flags.text_field)


def require_needed(flags: FlagValues, needs: Mapping[str, str]) -> None:
    """Refuses a flag that would do nothing without another."""
    for name, needed in needs.items():
        require(flags[needed].value or not flags[name].present, f"--{name} needs --{needed}.")


def refuse_flags(model: Any, flags: FlagValues, names: Iterable[str]) -> None:
    """For a command that serves several kinds of model, each with flags of their own."""
    for name in names:
        kind = model.kind.replace("_", " ")
        require(not flags[name].present, f"{model.name} is a {kind}. Leave out --{name}.")


def positional(flags: FlagValues, arguments: list[str]) -> list[str]:
    """`arguments`, unless one of them is a mistyped flag."""
    for argument in arguments:
        if argument.startswith("-"):
            refuse_argument(argument, flags)
    return arguments


def refuse_argument(argument: str, flags: FlagValues) -> NoReturn:
    if argument.startswith("-"):
        name = argument.partition("=")[0]
        raise UserError(f"Unknown flag {name}. {did_you_mean(name, (f'--{f}' for f in flags))}")
    raise UserError(
        f"Unexpected argument {argument!r}. Write flags as --name=value, and quote a glob or a "
        "value with spaces."
    )


def define_config(flags: FlagValues, default: str) -> None:
    text = (
        "A built-in config or a .py file, with an optional :variant. --config.KEY=VALUE sets a key."
    )
    absl_flags.DEFINE_string("config", default, text, flag_values=flags)


def config_overrides(flags: FlagValues | None, arguments: Iterable[str]) -> dict[str, str]:
    """Reads `--config.k=v`, `--config.k v`, and for a Boolean `--config.k` and `--noconfig.k`.

    ml_collections' own flag would insist on their order, and could not suggest a key from another
    section or swap one mixer for another. Given the command's `flags`, other words are refused.
    """
    found, rest = {}, list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument.startswith("--noconfig."):
            argument = f"--{argument.removeprefix('--no')}=False"
        if not argument.startswith(_PREFIX):
            if flags is None:
                continue
            refuse_argument(argument, flags)
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "True"
        found[key] = value
    return found
