"""Filling in masks, and a masked language model's loss."""

import dataclasses
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.flags import define_split, text_field
from lm.cli.kinds.word_vectors import print_scores
from lm.cli.output import print_json, print_text
from lm.data import Corpus, read_inputs
from lm.data.text_pairs import holds_scored_pairs
from lm.readable import visible

FLAG_GROUP = "For a masked language model"

if TYPE_CHECKING:
    from lm.inference.kinds.mask_filler import MaskFiller


def define_eval(flags: FlagValues) -> None:
    define_split(flags)
    absl_flags.DEFINE_integer("seed", 0, "Of the masks.", lower_bound=0, flag_values=flags)


def run_eval(model: "MaskFiller", flags: FlagValues) -> None:
    """Scored pairs measure its sentence vectors, and any other text its guesses."""
    scores: Any
    if not flags.split and holds_scored_pairs(flags.data, flags.text_field or ""):
        scores = model.encoder.evaluate(flags.data, flags.text_field or "")
    else:
        corpus = Corpus(flags.data, flags.split or model.split, text_field(flags, model.text_field))
        scores = model.evaluate(corpus, seed=flags.seed)
    print_scores(dataclasses.asdict(scores), flags.json)


def define_predict(flags: FlagValues) -> None:
    text = "How many guesses to give for each [MASK]."
    absl_flags.DEFINE_integer("guesses", 5, text, lower_bound=1, flag_values=flags)


def run_predict(model: "MaskFiller", flags: FlagValues) -> None:
    for text, masks in model.predict(
        read_inputs(flags.input, text_field(flags, model.text_field)), flags.guesses
    ):
        if flags.json:
            print_json({"text": text, "masks": [[g._asdict() for g in mask] for mask in masks]})
        else:
            listed = ("  ".join(f"{g.text} {g.probability:.3f}" for g in mask) for mask in masks)
            print_text("\t".join(map(visible, [text, *listed])))
