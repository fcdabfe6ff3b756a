"""Statistics of plain arrays: classification, calibration and intervals."""

from lm.metrics.answers import score_answers
from lm.metrics.bleu import score_translations
from lm.metrics.calibration import fit_temperature, reliability
from lm.metrics.classification import score_labels
from lm.metrics.entities import score_entities
from lm.metrics.intervals import Interval, bootstrap_interval, paired_interval, resample_ratios
from lm.metrics.mean import Mean
from lm.metrics.rouge import score_summaries
from lm.metrics.scores import Averages

__all__ = [
    "Averages",
    "Interval",
    "Mean",
    "bootstrap_interval",
    "fit_temperature",
    "paired_interval",
    "reliability",
    "resample_ratios",
    "score_answers",
    "score_entities",
    "score_labels",
    "score_summaries",
    "score_translations",
]
