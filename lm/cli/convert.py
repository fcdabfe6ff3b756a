"""The commands that write one model from others."""

import dataclasses
from typing import Any

from absl.flags import FlagValues

from lm.data.formats.vector_files import FORMATS
from lm.experiment.convert import PEFT, export, mix, quantize
from lm.ui.flags import (
    define,
    define_json,
    define_model,
    define_model_list,
    define_split,
    define_text_field,
    placement,
    positional,
)
from lm.ui.output import print_json, print_table, print_text

_READING = ("targets", "split", "text_field", "label_field", "stride")


def define_export(flags: FlagValues) -> None:
    define_model(flags, is_run=False)
    text = "A new folder for a network, or a file such as model.gguf, model.arpa or model.arpa.gz."
    define(flags, "output", str, text, required=True)
    text = "peft: a LoRA run's adapter. Or a kind of text file, for vectors or an embedding table."
    define(flags, "format", str, text, choices=[*FORMATS, PEFT])
    define_json(flags)


def run_export(flags: FlagValues) -> None:
    """Write a model for other tools: ARPA, GGUF, a folder that transformers loads, or vectors.

    usage: lm export --model=M --output=PATH [--format=peft|word2vec|glove]
    """
    format = export(flags.model, flags.output, flags.trust_code, flags.format or "")
    if flags.json:
        print_json({"output": flags.output, "format": format})
    else:
        print_text(f"Wrote {flags.output}.")


def define_quantize(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "bits", "8", "For each weight.", choices=["8", "4"])
    define(flags, "output", str, "A new or empty directory for the smaller model.", required=True)
    text = "Evaluate both models on this. Default, for a language model: text that it writes."
    define(flags, "data", str, text)
    define_split(flags)
    define_text_field(flags)
    for name in ("targets", "label_field"):
        define(flags, name, str, "As in lm eval.")
    define(flags, "stride", int, "As in lm eval.", lower_bound=0)
    define_json(flags)


def run_quantize(flags: FlagValues) -> None:
    """Make a copy of a network with 8 or 4 bits to a weight, and measure what that costs.

    usage: lm quantize --model=M --bits=8|4 --output=DIR [--data=FILE]
    """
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


def define_mix(flags: FlagValues) -> None:
    define_model_list(flags)
    text = "A new or empty directory. The models are copied into it."
    define(flags, "output", str, text, required=True)


def run_mix(flags: FlagValues, arguments: list[str]) -> None:
    """Fit a mixture of models that share a vocabulary, and write it as a model of its own.

    usage: lm mix M1 M2 ... --data=VALID --output=DIR
    """
    models = positional(flags, arguments)
    reading = flags.split, flags.text_field
    mixed = mix(models, flags.data, flags.output, *reading, flags.trust_code, **placement(flags))
    if flags.json:
        print_json({"output": flags.output, **dataclasses.asdict(mixed)})
        return
    rows = [*map(dataclasses.astuple, mixed.components), (flags.output, None, mixed.perplexity)]
    print_table(rows, ("model", "weight", "perplexity"))
    print(f"\nThe weights were fitted on these {mixed.tokens:,} tokens. Evaluate on other text.")
