"""Statistics of plain arrays: classification, calibration and intervals."""

from lm.metrics.calibration import Bin, Reliability, fit_temperature, reliability, temper
from lm.metrics.classification import ClassificationScores, ClassScores, score_labels
from lm.metrics.intervals import Interval, bootstrap_interval, resample_ratios

__all__ = [
    "Bin",
    "ClassScores",
    "ClassificationScores",
    "Interval",
    "Reliability",
    "bootstrap_interval",
    "fit_temperature",
    "reliability",
    "resample_ratios",
    "score_labels",
    "temper",
]
