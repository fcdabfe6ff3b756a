"""A sentence encoder is measured on scored pairs, just as word vectors are."""

from collections.abc import Iterator

from absl.flags import FlagValues

from lm.metrics.scores import figures_of
from lm.problem.panels import Inspected, attention, cloud_of, validation_texts
from lm.problem.protocol import Model
from lm.problem.show import compare as compare
from lm.problem.show import evaluate
from lm.ui.flags import define_too_long, given
from lm.ui.output import print_scores
from lm.ui.panels import Panel

FLAG_GROUP = "For a sentence encoder"
LOSS_PER_TOKEN = False
_TEXTS = 60


define_eval = define_compare = define_too_long


def run_eval(model: Model, flags: FlagValues) -> None:
    scores = evaluate(model, flags.data, **given(flags, ["text_field", "too_long"]))
    print_scores(figures_of(scores), flags.json)


def sentence_map(run: Inspected) -> Iterator[Panel]:
    texts = list(dict.fromkeys(validation_texts(run, _TEXTS)))
    if len(texts) >= 3:
        yield cloud_of("Sentence vectors", "validation texts", texts, run.model.embed(texts))


PANELS = [sentence_map, attention]
