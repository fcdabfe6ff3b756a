"""Give one label, tag sequence or translation for each input, in order.

usage: lm predict --model=M --input=FILE
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import by_kind
from lm.ui.flags import define_json, define_model, define_text_field


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file of lines or records, or - for standard input."
    absl_flags.DEFINE_string("input", None, text, required=True, flag_values=flags)
    define_text_field(flags)
    define_json(flags)
    by_kind.define("predict", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    by_kind.run("predict", flags)
