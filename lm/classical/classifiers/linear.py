"""A weight for each n-gram and label: an SVM, a logistic regression or a perceptron."""

import collections
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from lm.classical.archive import load_arrays, save_arrays
from lm.classical.classifiers.features import Features, Matrix, NGramIndex, fit_features
from lm.classical.classifiers.newton import LOSSES, minimise, scores_of
from lm.data import Labelled
from lm.errors import UserError, require, require_choice
from lm.metrics.calibration import calibrated

FORMAT = 1
ARRAYS_FILE = "linear.npz"
MAX_WEIGHTS = 1 << 23  # For each kind of n-gram. Fitting holds about ten arrays of their size.

COSTS = 0.04 * 2.0 ** np.arange(10)
MIN_IMPROVEMENT = 0.003  # The share by which the held-out loss must fall when the cost doubles.
PSEUDOCOUNT = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Linear:
    labels: Sequence[str]
    features: Features
    weights: np.ndarray  # float32 [F + 1, K]. The last row is the bias.
    chosen: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def parameters(self) -> int:
        return self.weights.size

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        return scores_of(self.features.matrix(texts)[0], self.weights)

    def evidence(self, texts: Sequence[str], pairs: np.ndarray) -> list[dict[str, float]]:
        """How much each word or phrase of a text favours the first of its `pairs`, `[N, 2]`.

        With the difference of the two biases, they add up to that of the two logits.
        """
        x, words = self.features.matrix(texts)
        of_ngrams, of_characters = np.split(self.weights[:-1], [x.ngrams.shape[1]])
        used, vocabulary = np.unique(x.ngrams.indices), self.features.vocabulary
        spelt = (" ".join(vocabulary[i] for i in ids) for ids in self.features.words.symbols(used))
        phrases = dict(zip(used.tolist(), spelt, strict=True))
        found: list[dict[str, float]] = [collections.defaultdict(float) for _ in texts]
        for counts, weights, name in (
            (x.ngrams.tocoo(), of_ngrams, phrases.__getitem__),
            (x.words.tocoo(), x.spellings @ of_characters, words.__getitem__),
        ):
            first, second = (weights[counts.col, side[counts.row]] for side in pairs.T)
            parts = counts.row, counts.col, counts.data * (first - second)
            for row, column, share in zip(*(part.tolist() for part in parts), strict=True):
                found[row][name(column)] += share
        return found

    def save(self, directory: epath.Path) -> None:
        features = self.features
        vocabulary = np.frombuffer("\n".join(features.vocabulary).encode(), np.uint8)
        arrays = {"weights": self.weights, "vocabulary": vocabulary}
        for kind, index in {"words": features.words, "characters": features.characters}.items():
            arrays[f"rarity_{kind}"] = index.idf  # The key is part of the format.
            arrays |= {f"{kind}_{n}": keys for n, keys in enumerate(index.keys, 1)}
        description = {"format": FORMAT, "labels": self.labels, "tfidf": features.tfidf}
        save_arrays(directory / ARRAYS_FILE, arrays, description)

    @classmethod
    def load(cls, directory: epath.Path) -> "Linear":
        arrays, description = load_arrays(directory / ARRAYS_FILE, FORMAT)

        def index(kind: str) -> NGramIndex:
            keys = [array for name, array in arrays.items() if name.startswith(kind)]
            return NGramIndex(keys, arrays[f"rarity_{kind}"])

        vocabulary = arrays["vocabulary"].tobytes().decode().split("\n")
        features = Features(vocabulary, index("words"), index("characters"), description["tfidf"])
        return cls(description["labels"], features, arrays["weights"])


def fit_perceptron(
    train: Labelled,
    valid: Labelled | None = None,
    *,
    seed: int,
    words: int = 1,
    epochs: int = 3,
    averaged: bool = True,
) -> Linear:
    """Rosenblatt's (1958), or its average over training (Freund and Schapire, 1999).

    It reads a bag of n-grams of up to `words` words, each of which is there or not.
    """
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


def fit_linear(
    train: Labelled,
    valid: Labelled | None = None,
    words: int = 2,
    characters: int = 5,
    loss: str = "squared_hinge",
    cost: float = 0.0,
    bayes: float = 3.0,
    balance: float = 0.5,
    max_steps: int = 100,
) -> Linear:
    """A linear model of TF-IDF vectors.

    Args:
      train: The examples to fit.
      valid: Held-out ones, to choose `cost` on.
      words: The most words in an n-gram.
      characters: The most characters in an n-gram, within a word. 0: none.
      loss: "hinge", "squared_hinge" or "logistic".
      cost: The weight of the loss against the L2 penalty, scikit-learn's C. 0: tune it.
      bayes: How much more loosely an n-gram is penalised, the more it tells naive Bayes of the
        label (after Wang and Manning, 2012). 0: all alike.
      balance: From 0, where all examples count alike, to 1, where a rare class counts in all as
        much as half an average one.
      max_steps: Of Newton's method, which usually converges in ten. Fewer are quicker.
    """
    require_choice("loss", loss, LOSSES)
    for name, value in {"cost": cost, "bayes": bayes}.items():
        require(0 <= value < math.inf, f"model.{name} must be 0 or more, not {value}.")
    require(0 <= balance <= 1, f"model.balance must be from 0 to 1, not {balance}.")
    require(max_steps >= 1, f"model.max_steps must be at least 1, not {max_steps}.")
    settings = words, characters, loss, bayes, balance, max_steps
    whole = _Fitter(train, *settings)
    if cost:
        return whole.fit(cost)
    if valid is None:
        raise UserError("Tuning needs held-out examples. Give some, or set model.cost.")
    trials = [(whole if a is train else _Fitter(a, *settings), b) for a, b in train.trials(valid)]
    # With few examples a low cost leaves all to the bias, and too few are held out to show that.
    cost = _best_cost(trials, train.classes, COSTS[min(100 / len(train), 0.5) <= COSTS].tolist())
    _log.info("The held-out rows choose model.cost=%g.", cost)
    return dataclasses.replace(whole.fit(cost), chosen={"cost": cost})


class _Fitter:
    """Fits one set of examples at any cost, starting from the last solution."""

    def __init__(
        self,
        data: Labelled,
        words: int,
        characters: int,
        loss: str,
        bayes: float,
        balance: float,
        max_steps: int,
    ):
        self._labels, self._loss, self._max_steps = data.classes, LOSSES[loss], max_steps
        limit = MAX_WEIGHTS // len(data.classes)
        self.features, self._x = fit_features(data.texts, words, characters, True, limit)
        targets = data.targets(data.classes)
        self._truth = np.eye(len(data.classes), dtype=np.float32)[targets]
        sizes = self._truth.sum(0)
        self._example_weights = np.maximum(sizes.mean() / 2 / sizes, 1)[targets, None] ** balance
        self._variances = _variances(self._x, self._truth, bayes)
        self._weights = np.zeros_like(self._variances)

    def fit(self, cost: float) -> Linear:
        problem = self._x, self._truth, self._loss, cost * self._example_weights, self._variances
        self._weights = minimise(*problem, self._weights, self._max_steps)
        return Linear(self._labels, self.features, self._weights)


def _best_cost(
    trials: Sequence[tuple[_Fitter, Labelled]], labels: Sequence[str], costs: Sequence[float]
) -> float:
    """By the loss after calibration, which is far less noisy than the accuracy."""
    vectors = [fitter.features.matrix(held.texts)[0] for fitter, held in trials]
    targets = np.concatenate([held.targets(labels) for _, held in trials])
    best, least = costs[0], math.inf
    for cost in costs:
        weights = (fitter.fit(cost).weights for fitter, _ in trials)
        loss = calibrated(np.concatenate(list(map(scores_of, vectors, weights))), targets).loss
        if loss > (1 - MIN_IMPROVEMENT) * least:
            break
        best, least = cost, loss
    return best


def _variances(x: Matrix, truth: np.ndarray, bayes: float) -> np.ndarray:
    """`[F + 1, K]`: the prior variance of each weight. That of the average occurrence is 1."""
    if not bayes:
        return np.ones((x.shape[1] + 1, truth.shape[1]), np.float32)
    inside = x.presence().transposed_times(truth)
    totals = inside.sum(1, keepdims=True)
    own, others = inside + PSEUDOCOUNT, totals - inside + PSEUDOCOUNT
    ratios = np.log(own / own.sum(0)) - np.log(others / others.sum(0))
    variances = (1 + bayes * np.abs(ratios)) ** 2
    variances *= totals.sum() / (totals * variances).sum(0)
    return np.vstack([variances, np.ones_like(variances[:1])])
