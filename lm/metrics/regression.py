"""How near predicted numbers are to the true ones."""

import dataclasses

import numpy as np

from lm.errors import require
from lm.metrics.scores import PerExample, Scores, ratio


@dataclasses.dataclass(frozen=True)
class RegressionScores(Scores):
    examples: int
    rmse: float
    mae: float
    pearson: float  # NaN if either side is constant.
    spearman: float
    mean_rmse: float  # Of always guessing the mean of these examples.


def score_numbers(true: np.ndarray, predicted: np.ndarray) -> RegressionScores:
    """From `[N]` twice."""
    require(len(true), "There are no labelled examples to measure. Give some data.")
    errors = predicted - true
    parts = {
        "rmse": PerExample.mean(errors**2, of_sums=_root_mean),
        "mae": PerExample.mean(np.abs(errors)),
        # Without the first value, sums of squares neither cancel nor leave a constant any spread.
        "pearson": PerExample.correlation(true - true[0], predicted - predicted[0]),
        "spearman": PerExample.correlation(_ranks(true), _ranks(predicted)),
    }
    figures = {name: part.value for name, part in parts.items()}
    scores = RegressionScores(len(true), **figures, mean_rmse=float(true.std()))
    return scores.with_examples(**parts)


def _root_mean(sums: np.ndarray) -> np.ndarray:
    return np.sqrt(ratio(sums))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2 - len(values) / 2)[inverse]
