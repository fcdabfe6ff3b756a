"""Statistics of plain arrays: classification, calibration and intervals."""

from lm.metrics.answers import score_answers
from lm.metrics.bleu import score_translations
from lm.metrics.calibration import fit_temperature, reliability
from lm.metrics.classification import score_labels
from lm.metrics.entities import score_entities
from lm.metrics.intervals import bootstrap_interval, paired_interval
from lm.metrics.mean import Mean
from lm.metrics.rouge import score_summaries
from lm.metrics.scores import Averages

__all__ = [
    "Averages",
    "Mean",
    "bootstrap_interval",
    "fit_temperature",
    "paired_interval",
    "reliability",
    "score_answers",
    "score_entities",
    "score_labels",
    "score_summaries",
    "score_translations",
]
