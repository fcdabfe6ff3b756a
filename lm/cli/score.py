"""Give the log-probability, in nats, of each line or record: one line out for each that goes in.

usage: lm score --model=M --input=FILE [--tokens] [--words]

A translator scores each target given its source: give it records, or add --targets=FILE.
On a terminal, --tokens and --words draw a table of each word's and token's surprisal, in bits.
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import by_kind
from lm.ui.flags import (
    define_json,
    define_model,
    define_text_field,
)


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file, folder or glob of lines or records, or - for standard input."
    absl_flags.DEFINE_string("input", None, text, required=True, flag_values=flags)
    define_text_field(flags)
    text = "Give each token's too and, on a terminal or in JSON, each word's."
    absl_flags.DEFINE_bool("tokens", False, text, flag_values=flags)
    text = "As --tokens, but a plain line lists the words."
    absl_flags.DEFINE_bool("words", False, text, flag_values=flags)
    define_json(flags)
    by_kind.define("score", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    by_kind.run("score", flags)
