"""Classifiers that need no gradient descent and no jax.

Each `fit_*(train, valid, **settings)` gives a model with `labels`, `parameters`, `logits(texts)`,
`save(directory)` and `chosen`: the settings that it tuned on `valid`.
"""

from lm.classical.classifiers.generative import Generative, fit_generative
from lm.classical.classifiers.linear import Linear, fit_linear, fit_perceptron
from lm.classical.classifiers.rules import Rules, fit_rules

__all__ = [
    "Generative",
    "Linear",
    "Rules",
    "fit_generative",
    "fit_linear",
    "fit_perceptron",
    "fit_rules",
]
