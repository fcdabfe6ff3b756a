"""Give one label, tag sequence or translation for each input, in order.

usage: lm predict --model=M --input=FILE
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import kinds
from lm.cli.flags import define_json, define_model, define_text_field, placement
from lm.experiment.loading import load


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file of lines or records, or - for standard input."
    absl_flags.DEFINE_string("input", None, text, required=True, flag_values=flags)
    define_text_field(flags)
    define_json(flags)
    kinds.define("predict", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    kinds.run("predict", load(flags.model, flags.trust_code, **placement(flags)), flags)
