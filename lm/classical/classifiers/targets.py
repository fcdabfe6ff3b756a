"""Linear models of TF-IDF vectors that give several labels, or a number."""

import math
from collections.abc import Callable

import numpy as np

from lm.classical.classifiers.features import fit_features
from lm.classical.classifiers.linear import MAX_WEIGHTS, Fitter, Linear, tuned
from lm.classical.classifiers.newton import LOSSES, binary_logistic, squared_error
from lm.data import Labelled
from lm.errors import require, require_choice
from lm.metrics.calibration import calibrated_marks

_ONE = np.ones((1, 1), np.float32)


def fit_multilabel(
    train: Labelled,
    valid: Labelled | None = None,
    words: int = 2,
    characters: int = 5,
    loss: str = "squared_hinge",
    cost: float = 0.0,
    bayes: float = 1.0,
    max_steps: int = 100,
) -> Linear:
    """Each label against its absence. The settings are those of `fit_linear`."""
    require_choice("loss", loss, LOSSES)
    require(0 <= bayes < math.inf, f"model.bayes must be 0 or more, not {bayes}.")
    labels, chosen = train.classes, dict[str, float]()
    binary = binary_logistic if loss == "logistic" else LOSSES[loss]

    def fitter(data: Labelled) -> Callable[[float], Linear]:
        features, x = fit_features(data.texts, words, characters, True, MAX_WEIGHTS // len(labels))
        solver = Fitter(x, data.targets(labels), _ONE, binary, max_steps, bayes)
        return lambda cost: Linear(labels, features, solver.fit(cost), chosen)

    return tuned(fitter, train, valid, cost, chosen, lambda *both: calibrated_marks(*both).loss)


def fit_ridge(
    train: Labelled,
    valid: Labelled | None = None,
    words: int = 2,
    characters: int = 5,
    cost: float = 0.0,
    max_steps: int = 100,
) -> Linear:
    """Ridge regression. `cost` is 1 over scikit-learn's alpha. The rest is as `fit_linear`'s."""
    chosen = dict[str, float]()

    def fitter(data: Labelled) -> Callable[[float], Linear]:
        features, x = fit_features(data.texts, words, characters, True, MAX_WEIGHTS)
        values = data.targets(data.classes)
        mean, scale = float(values.mean()), float(values.std()) or 1
        truth = ((values - mean) / scale).astype(np.float32)
        solver = Fitter(x, truth, _ONE, squared_error, max_steps, 0)

        def fit(cost: float) -> Linear:
            weights = scale * solver.fit(cost).astype(float)  # The mean may dwarf the spread.
            weights[-1] += mean
            return Linear(data.classes, features, weights, chosen)

        return fit

    return tuned(fitter, train, valid, cost, chosen, lambda a, b: float(np.mean((a - b) ** 2)))
