"""Rank models on one text, with paired bootstrap intervals.

usage: lm compare M1 M2 ... --data=FILE [--split=file|lines] [--targets=FILE]
"""

import dataclasses
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.flags import define_model_list, placement, positional
from lm.cli.kinds import translator
from lm.cli.output import print_json, print_table, print_text
from lm.experiment.comparing.compare import compare
from lm.experiment.comparing.standings import Comparison, Standing
from lm.metrics import Interval

TAKES_ARGUMENTS = True
_BESIDE = {"accuracy": ["f1", "ece"], "bleu": ["chrf"]}  # Shown with each measure.
_TRANSLATING = ("targets", "prefix", "bleu_tokenizer", *translator.SEARCH)


def define(flags: FlagValues) -> None:
    define_model_list(flags)
    absl_flags.DEFINE_integer("stride", 0, "As for lm eval.", lower_bound=0, flag_values=flags)
    translator.define_eval(flags)
    absl_flags.DEFINE_integer("seed", 0, "Of the bootstrap.", flag_values=flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    models = positional(flags, arguments)
    translating: dict[str, Any] = {n: flags[n].value for n in _TRANSLATING if flags[n].present}
    comparison = compare(
        models,
        flags.data,
        split=flags.split,
        text_field=flags.text_field,
        stride=flags.stride,
        seed=flags.seed,
        trust_code=flags.trust_code,
        label_field=flags.label_field,
        **placement(flags),
        **translating,
    )
    if flags.json:
        result = dataclasses.asdict(comparison)
        for row in result["models"]:
            row.update(row.pop("evaluation"))
        print_json(result)
        return
    rows = [_row(standing, comparison) for standing in comparison.models]
    print_table((list(row.values()) for row in rows), list(rows[0]))
    print(
        f"\nIn brackets: {comparison.confidence:.0%} intervals from a paired bootstrap over "
        f"{comparison.units} {comparison.unit}."
    )
    for note in comparison.notes:
        print_text(note)


def _row(standing: Standing, comparison: Comparison) -> dict[str, Any]:
    digits = 2 if comparison.measure in ("perplexity", "bleu") else 4
    return {
        **({"group": standing.group} if comparison.models[-1].group > 1 else {}),
        "rank": standing.rank,
        "model": standing.model,
        "parameters": standing.evaluation.parameters,
        **{
            name: getattr(standing.evaluation, name)
            for name in _BESIDE.get(comparison.measure, ["oov"])
        },
        comparison.measure: _bracketed(standing.value, standing.interval, f".{digits}f"),
        "behind the best": _bracketed(
            standing.difference, standing.difference_interval, f"+.{digits}f"
        ),
        "verdict": standing.verdict,
    }


def _bracketed(value: float | None, interval: Interval | None, form: str) -> str | None:
    if value is None:
        return None
    bounds = f" [{interval.low:{form}}, {interval.high:{form}}]" if interval else ""
    return f"{value:{form}}{bounds}"
