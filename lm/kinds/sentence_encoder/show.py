"""A sentence encoder is measured on scored pairs, just as word vectors are."""

from collections.abc import Iterator

from absl.flags import FlagValues

from lm.problem.panels import Inspected, attention, cloud_of, validation_texts
from lm.problem.show import compare as compare
from lm.problem.show import run_eval as run_eval
from lm.ui.panels import Panel

LOSS_PER_TOKEN = False
_TEXTS = 60


def define_eval(flags: FlagValues) -> None:
    """It has no flags of its own."""


define_compare = define_eval


def sentence_map(run: Inspected) -> Iterator[Panel]:
    texts = list(dict.fromkeys(validation_texts(run, _TEXTS)))
    if len(texts) >= 3:
        yield cloud_of("Sentence vectors", "validation texts", texts, run.model.embed(texts))


PANELS = [sentence_map, attention]
