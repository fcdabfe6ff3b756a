"""Filling in masks, and a masked language model's loss."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from lm.data import read_inputs
from lm.data.formats.decoding import each_file
from lm.data.text_pairs import holds_scored_pairs
from lm.problem.panels import Inspected, attention, validation_texts, word_map
from lm.problem.show import compare as compare
from lm.readable import visible
from lm.ui.flags import define, define_split, given
from lm.ui.output import arriving_batches, print_json, print_scores, print_text
from lm.ui.panels import Listing, Panel

if TYPE_CHECKING:
    from lm.kinds.masked_language_model.model import MaskFiller

FLAG_GROUP = "For a masked language model"
LOSS_PER_TOKEN = True
_EXAMPLES = 6


def define_eval(flags: FlagValues) -> None:
    define_split(flags)
    define(flags, "seed", 0, "Of the masks.", lower_bound=0)


def run_eval(model: "MaskFiller", flags: FlagValues) -> None:
    """Scored pairs measure its sentence vectors, and any other text its guesses."""
    scores: Any
    if not flags.split and holds_scored_pairs(flags.data, flags.text_field or ""):
        scores = model.encoder.evaluate(flags.data, flags.text_field or "")
    else:
        scores = model.evaluate(flags.data, **given(flags, ["seed", "split", "text_field"]))
    print_scores(dataclasses.asdict(scores), flags.json)


def define_compare(flags: FlagValues) -> None:
    """It has no flags of its own."""


def define_predict(flags: FlagValues) -> None:
    define(flags, "guesses", 5, "How many guesses to give for each [MASK].", lower_bound=1)


def run_predict(model: "MaskFiller", flags: FlagValues) -> None:
    for source, named in each_file(flags.input):
        texts = read_inputs(source, flags.text_field or "", model.text_field)
        arriving = itertools.chain.from_iterable(arriving_batches(texts, flags.input, 1))
        for text, masks in model.filled(arriving, flags.guesses):
            if flags.json:
                found = [[guess._asdict() for guess in mask] for mask in masks]
                print_json({**named, "text": text, "masks": found})
            else:
                listed = ("  ".join(f"{g.text} {g.probability:.3f}" for g in m) for m in masks)
                print_text("\t".join(map(visible, [*named.values(), text, *listed])))


def filled_gaps(run: Inspected) -> Iterator[Panel]:
    tokenizer, rows = run.model.encoder.tokenizer, list[list[str]]()
    room = min(run.model.encoder.context - 4, 40)
    for text in validation_texts(run, 200):
        ids = tokenizer.encode(text)[:room].tolist()
        if len(ids) >= 5 and len(rows) < _EXAMPLES:
            gap = len(ids) // 2
            before, through, whole = (tokenizer.decode(ids[:n]) for n in (gap, gap + 1, len(ids)))
            hidden = through[len(before) :]
            if hidden.strip() and "\ufffd" not in whole:
                space = " " if hidden.startswith(" ") else ""
                rows.append([f"{before}{space}[MASK]{whole[len(through) :]}", hidden.strip()])
    if rows:
        for row, filled in zip(rows, run.model.predict([r[0] for r in rows], 3), strict=True):
            row.append(", ".join(f"{g.text} ({g.probability:.0%})" for g in filled.masks[0]))
        caption = "The middle token of the first validation lines."
        yield Listing("Filled gaps", caption, ("text", "hidden", "guesses"), rows)


PANELS = [filled_gaps, word_map, attention]
