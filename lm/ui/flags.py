"""How a flag is defined, and the flags that several commands share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.errors import UserError, did_you_mean, require
from lm.saved.placement import DTYPES, with_devices

_PREFIX = "--config."
_DEFINERS: dict[type, Callable[..., Any]] = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
    str: absl_flags.DEFINE_string,
    list: absl_flags.DEFINE_list,  # Values with commas between.
    tuple: absl_flags.DEFINE_multi_string,  # The flag may be repeated.
}

absl_flags.disclaim_key_flags()  # `--help` groups a flag under the module that asked for it.


def define(
    flags: FlagValues, name: str, default: Any, text: str, choices: Iterable[str] = (), **rules: Any
) -> None:
    """The flag takes values of the type of `default`. Give the type itself for a default of None.

    `rules` are absl's, such as `required` and `lower_bound`.
    """
    kind, default = (default, None) if isinstance(default, type) else (type(default), default)
    if choices:
        absl_flags.DEFINE_enum(name, default, list(choices), text, flag_values=flags, **rules)
    else:
        _DEFINERS[kind](name, default, text, flag_values=flags, **rules)


def define_json(flags: FlagValues) -> None:
    define(flags, "json", False, "Print JSON.")


def define_trust(flags: FlagValues) -> None:
    text = "Let a run import the code that its config names from outside lm."
    define(flags, "trust_code", False, text)


def define_placement(flags: FlagValues) -> None:
    text = "A network's precision. auto is float32, but generates in bfloat16 on an accelerator."
    define(flags, "dtype", "auto", text, choices=DTYPES)
    text = "Spread a network over the devices, as in fsdp=2,tensor=4. Default: one device."
    define(flags, "mesh", str, text)


def placement(flags: FlagValues) -> dict[str, Any]:
    """`dtype` and `mesh`, as `lm.load` takes them."""
    return {"dtype": flags.dtype, "mesh": with_devices(flags.mesh)}


def define_model(flags: FlagValues, is_run: bool = True) -> None:
    text = "A run directory, an ARPA file, a folder in Hugging Face's layout, or hf:ORG/NAME."
    define(flags, "model", str, text, required=True)
    define_trust(flags)
    if is_run:
        define_placement(flags)


def define_model_list(flags: FlagValues) -> None:
    """For a command that takes several models and one text."""
    flags.set_gnu_getopt()  # Go on reading flags after the models.
    define_trust(flags)
    define_placement(flags)
    define_json(flags)
    define(flags, "data", str, "A file, folder or glob of text.", required=True)
    define_split(flags)
    define_text_field(flags)


def define_split(flags: FlagValues) -> None:
    text = "Whether a document is a whole file or one line. Default: as in training."
    define(flags, "split", str, text, choices=["file", "lines"])


def define_text_field(flags: FlagValues) -> None:
    text = "The field of each record that holds its text. Default: as in training."
    define(flags, "text_field", str, text)


def define_label_field(flags: FlagValues) -> None:
    text = "The field or column that holds the right answers. Default: as in training."
    define(flags, "label_field", str, text)


def define_too_long(flags: FlagValues) -> None:
    text = (
        "cut: read only the beginning of a text that the context cannot hold or, for a reward, the "
        "end. Otherwise a classifier or an encoder reads it in passages (split), and others refuse."
    )
    define(flags, "too_long", str, text)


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
    text = "A built-in config or a .py file, and perhaps a :variant, or an earlier run. "
    text += "--config.KEY=VALUE sets a key."
    define(flags, "config", default, text)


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
