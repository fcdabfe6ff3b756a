"""Continue a prompt, or each line of a file. With --json, `text` is the continuation alone.

usage: lm generate --model=M [--prompt=TEXT | --input=FILE] [--temperature=T | --beams=B]
       lm generate --model=M --chat [--system=TEXT] [--prompt=TEXT | --input=FILE]

--chat with neither a prompt nor a file holds a conversation, one message to a line.
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import by_kind
from lm.errors import require
from lm.ui.decoding_flags import decoding_from, define_decoding
from lm.ui.flags import (
    define_json,
    define_model,
    define_text_field,
)


def define(flags: FlagValues) -> None:
    define_model(flags)
    absl_flags.DEFINE_string("prompt", None, "The text to continue.", flag_values=flags)
    text = "A prompt for each line or record of a file, folder or glob, or of - (standard input)."
    absl_flags.DEFINE_string("input", None, text, flag_values=flags)
    define_text_field(flags)
    define_decoding(flags)
    define_json(flags)
    by_kind.define("generate", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    decoding_from(flags)  # A bad setting should not wait for the model to load.
    require(None in (flags.prompt, flags.input), "Give --prompt or --input, not both.")
    by_kind.run("generate", flags)
