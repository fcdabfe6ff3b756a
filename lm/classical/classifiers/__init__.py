"""Classifiers that need no gradient descent and no jax.

Each `fit_*(train, valid, **settings)` gives a model with `labels`, `parameters`, `logits(texts)`,
`save(directory)` and `chosen`: the settings that it tuned on `valid`. `FAMILIES` says the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lm.classical.classifiers.generative import Generative, fit_generative
from lm.classical.classifiers.linear import Linear, fit_linear, fit_perceptron
from lm.classical.classifiers.rules import Rules, fit_rules
from lm.classical.classifiers.targets import fit_multilabel, fit_ridge

__all__ = [
    "Generative",
    "Linear",
    "Rules",
    "fit_generative",
    "fit_linear",
    "fit_multilabel",
    "fit_perceptron",
    "fit_ridge",
    "fit_rules",
]


class Family(NamedTuple):
    model: Any  # The class. A run stores its name, and it can `load` what it saved.
    fit: Callable[..., Any]
    needs: tuple[str, ...] = ()  # Of "seed" and "tokenizer", what `fit` takes from the run.


FAMILIES = (
    Family(Linear, fit_linear),
    Family(Linear, fit_perceptron, ("seed",)),
    Family(Linear, fit_multilabel),
    Family(Linear, fit_ridge),
    Family(Generative, fit_generative, ("tokenizer",)),
    Family(Rules, fit_rules),
)
