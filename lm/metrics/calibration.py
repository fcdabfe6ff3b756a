"""Whether predictions come true as often as they claim to (Guo et al., 2017)."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from lm.errors import require

# Log-probabilities `[B, V]`, and the classes that came true, `[B]`.
Predictions = Iterable[tuple[np.ndarray, np.ndarray]]

COLDEST, HOTTEST = 0.05, 20.0
_FLOOR = -1e4  # Stands for -inf where it is multiplied by 0. It is still no mass at `HOTTEST`.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Bin:
    """The predictions with a confidence above `low` and at most `high`, and their means."""

    low: float
    high: float
    count: int
    confidence: float
    accuracy: float


@dataclasses.dataclass(frozen=True)
class Reliability:
    ece: float  # Expected calibration error: the mean gap between confidence and accuracy.
    accuracy: float
    confidence: float
    bins: tuple[Bin, ...]  # Those that are not empty.


def reliability(confidence: np.ndarray, correct: np.ndarray, bins: int = 15) -> Reliability:
    """From each top prediction's probability and whether it was right, `[N]`, in equal bins."""
    require(bins >= 1, f"There must be at least one bin, not {bins}.")
    require(len(confidence), "There are no predictions to measure. Give some data.")
    edges = np.arange(bins + 1) / bins
    index = np.searchsorted(edges[1:-1], confidence)
    counts, claimed, right = (np.bincount(index, w, bins) for w in (None, confidence, correct))
    rows = np.stack([edges[:-1], edges[1:], counts, claimed, right], axis=1)[counts > 0].tolist()
    return Reliability(
        ece=float(np.abs(claimed - right).sum() / len(index)),
        accuracy=float(right.sum() / len(index)),
        confidence=float(claimed.sum() / len(index)),
        bins=tuple(Bin(low, high, int(n), c / n, r / n) for low, high, n, c, r in rows),
    )


def temper(logprobs: np.ndarray, temperature: float) -> np.ndarray:
    """`log_softmax(logprobs / temperature)` over the last axis. A row with no mass keeps none."""
    top = logprobs.max(-1, keepdims=True)
    scaled = (logprobs - np.where(np.isneginf(top), 0, top)) / temperature
    # The top class alone adds 1 to the sum, so the bound touches only a row with no mass.
    return scaled - np.log(np.maximum(np.exp(scaled).sum(-1, keepdims=True), 1))


def fit_temperature(predictions: Callable[[], Predictions]) -> float:
    """The temperature from `COLDEST` to `HOTTEST` with the least loss.

    The loss is convex in 1 / temperature, so Newton's method needs few passes. Each calls
    `predictions` anew, as they may not fit in memory.
    """
    low, high, inverse = 1 / HOTTEST, 1 / COLDEST, 1.0
    while True:
        slope, curvature = _derivatives(predictions(), inverse)
        if slope == 0:
            return 1 / inverse
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        newton = inverse - slope / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, newton if low < newton < high else math.sqrt(low * high)
        if abs(inverse - previous) < 1e-3 * previous:
            break
    if not 1.01 * COLDEST < 1 / inverse < HOTTEST / 1.01:
        _log.warning("The temperature ran to its limit of %.2g. Fit it on more text.", 1 / inverse)
    return 1 / inverse


class Calibrated(NamedTuple):
    temperature: float
    loss: float


def calibrated(scores: np.ndarray, targets: np.ndarray) -> Calibrated:
    """The temperature that turns held-out `[N, K]` scores of any scale into probabilities.

    The targets are softened as by Platt (1999), so that a few right answers do not make a model
    certain. A target of -1 is left out.
    """
    from scipy import optimize  # Slow to import, and only training needs it.

    scores, targets = scores[targets >= 0].astype(float), targets[targets >= 0]
    require(len(targets), "No validation example has a label of the training data. Check both.")
    doubt, spread = 1 / (len(targets) + 2), scores.std(1).mean() or 1

    def loss(exponent: float) -> float:
        logprobs = temper(scores, spread * np.exp(exponent))
        true = logprobs[np.arange(len(targets)), targets]
        return -float((1 - doubt) * true.mean() + doubt * logprobs.mean())

    best = optimize.minimize_scalar(loss, bounds=(-6, 4), options={"xatol": 1e-3})
    return Calibrated(float(spread * np.exp(best.x)), float(best.fun))


def calibrated_marks(scores: np.ndarray, truth: np.ndarray) -> Calibrated:
    """`calibrated`, for labels that each apply or do not: `[N, K]` twice."""
    both = np.stack([np.zeros(scores.size), scores.ravel()], 1)
    return calibrated(both, truth.ravel().astype(int))


def _derivatives(predictions: Predictions, inverse: float) -> tuple[float, float]:
    """The first and second of the summed loss, with respect to 1 / temperature."""
    slope = curvature = 0.0
    for logprobs, targets in predictions:
        true = logprobs[np.arange(len(targets)), targets]
        possible = np.isfinite(true)  # No temperature helps a probability of zero.
        margins = np.maximum(logprobs[possible] - true[possible, None], _FLOOR)
        weights = np.exp(inverse * (margins - margins.max(1, keepdims=True)))
        weights /= weights.sum(1, keepdims=True)
        means = (weights * margins).sum(1, keepdims=True)
        slope += float(means.sum())
        curvature += float((weights * (margins - means) ** 2).sum())
    return slope, curvature
