"""Word vectors, measured on scored pairs or on analogies."""

import dataclasses
from typing import Any

from absl.flags import FlagValues

from lm.cli.output import print_json, print_table

FLAG_GROUP = "For word vectors"


def define_eval(flags: FlagValues) -> None:
    """It has no flags of its own."""


def run_eval(model: Any, flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, flags.text_field or "")
    print_scores(dataclasses.asdict(scores), flags.json)


def print_scores(figures: dict[str, Any], json: bool) -> None:
    if json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if row[0] != "sections")
    if "sections" in figures:
        print()
        print_table(figures["sections"].items(), ("section", "accuracy"))
