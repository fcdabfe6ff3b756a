"""The perceptron (Rosenblatt, 1958), and its average over training (Freund and Schapire, 1999)."""

import numpy as np

from lm.classical.classifiers.features import fit_features
from lm.classical.classifiers.linear import MAX_WEIGHTS, Linear
from lm.data import Labelled
from lm.errors import require


def fit_perceptron(
    train: Labelled,
    valid: Labelled | None = None,
    *,
    seed: int,
    words: int = 1,
    epochs: int = 3,
    averaged: bool = True,
) -> Linear:
    """On a bag of n-grams of up to `words` words, each of which is there or not."""
    require(epochs >= 1, f"model.epochs must be at least 1, not {epochs}.")
    labels, targets = train.classes, train.targets(train.classes)
    features, x = fit_features(train.texts, words, 0, False, MAX_WEIGHTS // len(labels))
    bias = x.shape[1]
    bags = [np.append(bag, bias) for bag in np.split(x.ngrams.indices, x.ngrams.indptr[1:-1])]
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(train)) for _ in range(epochs)])
    weights, absent = np.zeros((2, bias + 1, len(labels)))
    for step, row in enumerate(order):
        bag, guess = bags[row], weights[bags[row]].sum(0).argmax()
        if guess != targets[row]:
            for label, sign in ((targets[row], 1), (guess, -1)):
                weights[bag, label] += sign
                absent[bag, label] += sign * step  # For so many steps, the change was not there.
    final = weights - absent / len(order) if averaged else weights
    return Linear(labels, features, final.astype(np.float32))
