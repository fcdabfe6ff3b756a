"""Make a copy of a network with 8 or 4 bits to a weight, and measure what that costs.

usage: lm quantize --model=M --bits=8|4 --output=DIR [--data=FILE]
"""

import dataclasses
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.experiment.quantize import quantize
from lm.ui.flags import define_json, define_model, define_split, define_text_field, placement
from lm.ui.output import print_json, print_table, print_text

_READING = ("targets", "split", "text_field", "label_field", "stride")


def define(flags: FlagValues) -> None:
    define_model(flags)
    absl_flags.DEFINE_enum("bits", "8", ["8", "4"], "For each weight.", flag_values=flags)
    text = "A new or empty directory for the smaller model."
    absl_flags.DEFINE_string("output", None, text, required=True, flag_values=flags)
    text = "Evaluate both models on this. Default, for a language model: text that it writes."
    absl_flags.DEFINE_string("data", None, text, flag_values=flags)
    define_split(flags)
    define_text_field(flags)
    for name in ("targets", "label_field"):
        absl_flags.DEFINE_string(name, None, "As in lm eval.", flag_values=flags)
    absl_flags.DEFINE_integer("stride", None, "As in lm eval.", lower_bound=0, flag_values=flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    reading = {name: flags[name].value for name in _READING if flags[name].present}
    settings: dict[str, Any] = placement(flags) | reading
    result = quantize(
        flags.model, flags.output, int(flags.bits), flags.data, flags.trust_code, **settings
    )
    figures = dataclasses.asdict(result)
    if flags.json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if row[0] not in ("measured_on", "before", "after"))
    if not result.before:
        print_text("\nTo see what the model has lost, compare the two with lm eval.")
        return
    print_text(f"\nOn {result.measured_on}:")
    pairs = ((name, old, result.after[name]) for name, old in result.before.items())
    print_table(
        ((name, old, new, f"{new / old - 1:+.2%}" if old else None) for name, old, new in pairs),
        ("", "original", f"int{result.bits}", "change"),
    )
