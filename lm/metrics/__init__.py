"""Statistics of plain arrays: classification, calibration and intervals."""

from lm.metrics.bleu import TranslationScores, resample_bleu, score_translations
from lm.metrics.calibration import Bin, Reliability, fit_temperature, reliability, temper
from lm.metrics.classification import ClassificationScores, ClassScores, score_labels
from lm.metrics.intervals import Interval, bootstrap_interval, resample_ratios

__all__ = [
    "Bin",
    "ClassScores",
    "ClassificationScores",
    "Interval",
    "Reliability",
    "TranslationScores",
    "bootstrap_interval",
    "fit_temperature",
    "reliability",
    "resample_bleu",
    "resample_ratios",
    "score_labels",
    "score_translations",
    "temper",
]
