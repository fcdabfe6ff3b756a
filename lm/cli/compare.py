"""Rank models on one text, with paired bootstrap intervals.

usage: lm compare M1 M2 ... --data=FILE [--split=file|lines] [--targets=FILE]
"""

import dataclasses
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli import by_kind
from lm.experiment.use import compare, load_rivals
from lm.metrics import Interval
from lm.metrics.ranking import Comparison, Ranked
from lm.metrics.scores import figures_of
from lm.ui.flags import define_model_list, given, placement, positional
from lm.ui.output import print_json, print_table, print_text

TAKES_ARGUMENTS = True


def define(flags: FlagValues) -> None:
    define_model_list(flags)
    absl_flags.DEFINE_integer("seed", 0, "Of the bootstrap.", flag_values=flags)
    by_kind.define("compare", flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    models = load_rivals(positional(flags, arguments), flags.trust_code, **placement(flags))
    own = by_kind.settle_flags("compare", models[0], flags)
    settings = given(flags, ["split", "text_field", *own])
    comparison = compare(models, flags.data, seed=flags.seed, **settings)
    if flags.json:
        result = dataclasses.asdict(comparison)
        for row, ranked in zip(result["models"], comparison.models, strict=True):
            del row["evaluation"]
            row.update(figures_of(ranked.evaluation))
        print_json(result)
        return
    rows = [_row(ranked, comparison) for ranked in comparison.models]
    print_table((list(row.values()) for row in rows), list(rows[0]))
    print(
        f"\nIn brackets: {comparison.confidence:.0%} intervals from a paired bootstrap over "
        f"{comparison.units} {comparison.unit}."
    )
    for note in comparison.notes:
        print_text(note)


def _row(ranked: Ranked, comparison: Comparison) -> dict[str, Any]:
    digits = 2 if comparison.measure in ("perplexity", "bleu") else 4
    return {
        **({"group": ranked.group} if comparison.models[-1].group > 1 else {}),
        "rank": ranked.rank,
        "model": ranked.model,
        "parameters": ranked.parameters,
        **{name: getattr(ranked.evaluation, name) for name in comparison.beside},
        comparison.measure: _bracketed(ranked.value, ranked.interval, f".{digits}f"),
        "behind the best": _bracketed(
            ranked.difference, ranked.difference_interval, f"+.{digits}f"
        ),
        "verdict": ranked.verdict,
    }


def _bracketed(value: float | None, interval: Interval | None, form: str) -> str | None:
    if value is None:
        return None
    bounds = f" [{interval.low:{form}}, {interval.high:{form}}]" if interval else ""
    return f"{value:{form}}{bounds}"
