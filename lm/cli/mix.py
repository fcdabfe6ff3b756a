"""Fit a mixture of models that share a vocabulary, and write it as a model of its own.

usage: lm mix M1 M2 ... --data=VALID --output=DIR
"""

import dataclasses

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.experiment.mixing import mix
from lm.ui.flags import define_model_list, placement, positional
from lm.ui.output import print_json, print_table

TAKES_ARGUMENTS = True


def define(flags: FlagValues) -> None:
    define_model_list(flags)
    text = "A new or empty directory. The models are copied into it."
    absl_flags.DEFINE_string("output", None, text, required=True, flag_values=flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    models = positional(flags, arguments)
    reading = flags.split, flags.text_field
    mixed = mix(models, flags.data, flags.output, *reading, flags.trust_code, **placement(flags))
    if flags.json:
        print_json({"output": flags.output, **dataclasses.asdict(mixed)})
        return
    rows = [*map(dataclasses.astuple, mixed.components), (flags.output, None, mixed.perplexity)]
    print_table(rows, ("model", "weight", "perplexity"))
    print(f"\nThe weights were fitted on these {mixed.tokens:,} tokens. Evaluate on other text.")
