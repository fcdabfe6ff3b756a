"""Fits a regularised linear model by Newton's method, as LIBLINEAR does (Lin et al., 2008)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lm.classical.classifiers.features import Matrix, Weights, dense
from lm.metrics.calibration import temper

ROUNDED = 0.5  # The span of margins over which the hinge's corner is a parabola.
TOLERANCE = 1e-2  # The last step is the first to promise less than this share of the objective.
_INNER_STEPS, _HALVINGS = 40, 20

Product = Callable[[np.ndarray], np.ndarray]


class Loss(NamedTuple):
    values: np.ndarray  # [N, K], to be summed.
    slopes: np.ndarray  # [N, K], with respect to the scores.
    curve: Product  # Multiplies a change of the scores by the second derivative.


def logistic(scores: np.ndarray, truth: np.ndarray) -> Loss:
    """Softmax cross-entropy, from `[N, K]` scores and a one-hot truth."""
    logprobs = temper(scores, 1)
    p = np.exp(logprobs)
    return Loss(-truth * logprobs, p - truth, lambda d: p * (d - (p * d).sum(1, keepdims=True)))


def hinge(scores: np.ndarray, truth: np.ndarray) -> Loss:
    """Each class against the rest. The corner is rounded, so that there is a second derivative."""
    signs = 2 * truth - 1
    short = 1 - signs * scores
    slopes = np.clip(short / ROUNDED + 0.5, 0, 1)
    values = ROUNDED * slopes**2 / 2 + np.maximum(short - ROUNDED / 2, 0)
    bends = (np.abs(short) < ROUNDED / 2) / np.float32(ROUNDED)
    return Loss(values, -signs * slopes, lambda d: bends * d)


def squared_hinge(scores: np.ndarray, truth: np.ndarray) -> Loss:
    signs = 2 * truth - 1
    short = np.maximum(1 - signs * scores, 0)
    bends = np.float32(2) * (short > 0)
    return Loss(short**2, -2 * signs * short, lambda d: bends * d)


def binary_logistic(scores: np.ndarray, truth: np.ndarray) -> Loss:
    """Each class against the rest."""
    p = (1 + np.tanh(scores / 2)) / 2
    return Loss(np.logaddexp(0, scores) - truth * scores, p - truth, lambda d: p * (1 - p) * d)


def squared_error(scores: np.ndarray, truth: np.ndarray) -> Loss:
    return Loss((scores - truth) ** 2 / 2, scores - truth, lambda d: d)


LossFunction = Callable[[np.ndarray, np.ndarray], Loss]
LOSSES = {"hinge": hinge, "squared_hinge": squared_hinge, "logistic": logistic}


def scores_of(x: Matrix, weights: Weights) -> np.ndarray:
    """`[F + 1, K]` -> `[N, K]`. The last row is the bias."""
    return x.times(weights) + dense(weights[-1:])


def minimise(
    x: Matrix,
    truth: np.ndarray,
    loss: LossFunction,
    costs: np.ndarray,
    variances: np.ndarray | np.float32,
    weights: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Minimises `sum(weights^2 / variances) / 2 + sum(costs * loss)`, starting from `weights`.

    `truth` is `[N, K]` and `costs` is `[N, 1]`. `variances` and `weights` are `[F + 1, K]`. It
    stops when it has converged, or after `steps`.
    """
    scales = np.sqrt(variances)  # In these units the penalty is plain, and the solver quicker.

    def jvp(weights: np.ndarray) -> np.ndarray:
        return scores_of(x, scales * weights)

    def vjp(values: np.ndarray) -> np.ndarray:
        values = costs * values
        return scales * np.vstack([x.transposed_times(values), values.sum(0)])

    def objective(weights: np.ndarray, scores: np.ndarray) -> float:
        return np.vdot(weights, weights) / 2 + (costs * loss(scores, truth).values).sum(dtype=float)

    def hvp(curve: Any, direction: np.ndarray) -> np.ndarray:
        return direction + vjp(curve(jvp(direction)))

    weights, scores = weights / scales, scores_of(x, weights)
    value = objective(weights, scores)
    for _ in range(steps):
        _, slopes, curve = loss(scores, truth)
        gradient = weights + vjp(slopes)
        step = _conjugate_gradients(functools.partial(hvp, curve), -gradient)
        change, promised = jvp(step), -np.vdot(gradient, step)
        for size in (0.5**n for n in range(_HALVINGS)):
            lower = objective(weights + size * step, scores + size * change)
            if value - lower >= 0.1 * size * promised:
                weights, scores, value = weights + size * step, scores + size * change, lower
                break
        if promised <= TOLERANCE * value:
            break
    return scales * weights


def _conjugate_gradients(times: Product, target: np.ndarray) -> np.ndarray:
    """Conjugate gradients for `times(x) = target`, until more steps gain little (Nash, 2000)."""
    x, residual, direction = np.zeros_like(target), target.copy(), target.copy()
    squared, gained = np.vdot(residual, residual), 0.0
    for count in range(1, _INNER_STEPS + 1):
        if not squared:
            break
        image = times(direction)
        size = squared / np.vdot(direction, image)
        x += size * direction
        residual -= size * image
        gained += size * squared
        if count * size * squared <= 0.5 * gained:
            break
        squared, before = np.vdot(residual, residual), squared
        direction *= squared / before
        direction += residual
    return x
