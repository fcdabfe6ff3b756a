"""Measure a model on held-out data, by the metrics of its task.

usage: lm eval --model=M --data=FILE [--targets=FILE] [--split=file|lines]
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import by_kind
from lm.ui.flags import define_json, define_model, define_text_field


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file, folder or glob."
    absl_flags.DEFINE_string("data", None, text, required=True, flag_values=flags)
    define_text_field(flags)
    define_json(flags)
    by_kind.define("eval", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    by_kind.run("eval", flags)
