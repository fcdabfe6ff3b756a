"""Word vectors, measured on scored pairs or on analogies."""

from collections.abc import Iterator

from absl.flags import FlagValues

from lm.problem.panels import MAPPED_WORDS, Inspected, common_words, word_map
from lm.problem.show import compare as compare
from lm.problem.show import run_eval as run_eval
from lm.ui.panels import Listing, Panel

LOSS_PER_TOKEN = True
_NEIGHBOURHOODS = 8


def define_eval(flags: FlagValues) -> None:
    """It has no flags of its own."""


define_compare = define_eval


def neighbours(run: Inspected) -> Iterator[Panel]:
    words = common_words(run, run.model)[:MAPPED_WORDS]
    rows = [
        (word, ", ".join(near.word for near in run.model.neighbours(word, 8)))
        for word in words[::-1][:: len(words) // _NEIGHBOURHOODS or 1][:_NEIGHBOURHOODS]
    ]
    yield Listing("Nearest words", "By cosine.", ("word", "neighbours"), rows)


PANELS = [neighbours, word_map]
