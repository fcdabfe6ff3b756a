"""A weight for each n-gram and label: an SVM, a logistic regression or a perceptron."""

import collections
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from etils import epath
from scipy import sparse

from lm.classical.archive import load_arrays, save_arrays
from lm.classical.classifiers.features import (
    Features,
    Matrix,
    NGramIndex,
    Weights,
    dense,
    fit_features,
)
from lm.classical.classifiers.newton import (
    LOSSES,
    LossFunction,
    binary_logistic,
    minimise,
    scores_of,
)
from lm.classical.classifiers.rivals import RivalsFitter
from lm.data import Labelled
from lm.errors import UserError, require, require_choice
from lm.metrics.calibration import calibrated

FORMAT = 2  # It added sparse weights. Dense ones are still written as 1.
ARRAYS_FILE = "linear.npz"
MAX_WEIGHTS = 1 << 23  # For each kind of n-gram. Fitting holds about ten arrays of their size.

COSTS = 0.04 * 2.0 ** np.arange(10)
MIN_IMPROVEMENT = 0.003  # The share by which the held-out loss must fall when the cost doubles.
PSEUDOCOUNT = 3
RIVALS = 24
_SPARSE_PARTS = ("data", "indices", "indptr")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Linear:
    labels: Sequence[str]
    features: Features
    weights: Weights  # float32 [F + 1, K]. The last row is the bias.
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
        of_ngrams, of_characters = x.parts_of(self.weights)
        used, vocabulary = np.unique(x.ngrams.indices), self.features.vocabulary
        spelt = (" ".join(vocabulary[i] for i in ids) for ids in self.features.words.symbols(used))
        phrases = dict(zip(used.tolist(), spelt, strict=True))
        found: list[dict[str, float]] = [collections.defaultdict(float) for _ in texts]
        for counts, weights, name in (
            (x.ngrams.tocoo(), of_ngrams, phrases.__getitem__),
            (x.words.tocoo(), dense(x.spellings @ of_characters), words.__getitem__),
        ):
            if not counts.nnz:
                continue
            first, second = (weights[counts.col, side[counts.row]] for side in pairs.T)
            parts = counts.row, counts.col, counts.data * (first - second)
            for row, column, share in zip(*(part.tolist() for part in parts), strict=True):
                found[row][name(column)] += share
        return found

    def save(self, directory: epath.Path) -> None:
        features = self.features
        vocabulary = np.frombuffer("\n".join(features.vocabulary).encode(), np.uint8)
        arrays = {"vocabulary": vocabulary}
        if is_sparse := sparse.issparse(self.weights):
            arrays |= {part: getattr(self.weights, part) for part in _SPARSE_PARTS}
        else:
            arrays["weights"] = self.weights
        for kind, index in {"words": features.words, "characters": features.characters}.items():
            arrays[f"rarity_{kind}"] = index.idf  # The key is part of the format.
            arrays |= {f"{kind}_{n}": keys for n, keys in enumerate(index.keys, 1)}
        description = {"format": 1 + is_sparse, "labels": self.labels, "tfidf": features.tfidf}
        save_arrays(directory / ARRAYS_FILE, arrays, description)

    @classmethod
    def load(cls, directory: epath.Path) -> "Linear":
        arrays, description = load_arrays(directory / ARRAYS_FILE, FORMAT)

        def index(kind: str) -> NGramIndex:
            keys = [array for name, array in arrays.items() if name.startswith(kind)]
            return NGramIndex(keys, arrays[f"rarity_{kind}"])

        vocabulary = arrays["vocabulary"].tobytes().decode().split("\n")
        features = Features(vocabulary, index("words"), index("characters"), description["tfidf"])
        labels, weights = description["labels"], arrays.get("weights")
        if weights is None:
            parts = tuple(arrays[part] for part in _SPARSE_PARTS)
            weights = sparse.csr_array(parts, (len(arrays["indptr"]) - 1, len(labels)))
        return cls(labels, features, weights)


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
    bayes: float = -1.0,
    balance: float = 0.5,
    max_steps: int = 100,
    rivals: int = -1,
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
        label (after Wang and Manning, 2012). 0: all alike. -1: 3 for up to ten labels, and
        fading out beyond.
      balance: From 0, where all examples count alike, to 1, where a rare class counts in all as
        much as half an average one.
      max_steps: Of Newton's method, which usually converges in ten. Fewer are quicker.
      rivals: How many other labels each example is set against. A label then has weights only for
        the n-grams of its own examples. 0: all. -1: 24 if the labels are many, or else all.
    """
    require_choice("loss", loss, LOSSES)
    require(0 <= bayes < math.inf or bayes == -1, f"model.bayes must be 0 or more, not {bayes}.")
    require(0 <= balance <= 1, f"model.balance must be from 0 to 1, not {balance}.")
    require(max_steps >= 1, f"model.max_steps must be at least 1, not {max_steps}.")
    require(rivals in (-1, 0) or rivals >= 3, f"model.rivals must be 0, or 3 or more: {rivals}.")
    labels, chosen = train.classes, dict[str, float]()
    if rivals < 0:
        # For up to 160 labels with enough rows, all weights are affordable, and a little better.
        is_many = len(labels) > min(max(math.sqrt(8 * len(train)), 50), 160)
        chosen["rivals"] = rivals = RIVALS if is_many else 0
    require(
        not (rivals and bayes > 0),
        f"model.bayes needs a weight for each n-gram and each of the {len(labels):,} labels, which "
        "is slow with so many. Leave it out, or set model.rivals=0.",
    )
    bayes = bayes if bayes >= 0 else 3 * min(10 / len(labels), 1) ** 2

    def fitter(data: Labelled) -> Callable[[float], Linear]:
        limit = MAX_WEIGHTS // (2 if rivals else len(labels))
        features, x = fit_features(data.texts, words, characters, True, limit)
        targets = data.targets(labels)
        sizes = np.bincount(targets).astype(np.float32)
        counted = np.maximum(sizes.mean() / 2 / sizes, 1)[targets, None] ** balance
        solver: Fitter | RivalsFitter
        if rivals:
            binary = binary_logistic if loss == "logistic" else LOSSES[loss]
            solver = RivalsFitter(x, targets, counted, binary, max_steps, rivals)
        else:
            truth = np.eye(targets.max() + 1, dtype=np.float32)[targets]
            solver = Fitter(x, truth, counted, LOSSES[loss], max_steps, bayes)
        return lambda cost: Linear(labels, features, solver.fit(cost), chosen)

    def loss_of(scores: np.ndarray, targets: np.ndarray) -> float:
        """After calibration, which is far less noisy than the accuracy."""
        return calibrated(scores, targets).loss

    # A sample's high costs converge slowly.
    return tuned(fitter, train, valid, cost, chosen, loss_of, 3 if rivals else len(COSTS))


def tuned(
    fitter: Callable[[Labelled], Callable[[float], Linear]],
    train: Labelled,
    valid: Labelled | None,
    cost: float,
    chosen: dict[str, float],
    loss_of: Callable[[np.ndarray, np.ndarray], float],
    tries: int = len(COSTS),
) -> Linear:
    """The model at `cost` or, if that is 0, at the best by `loss_of`, which joins `chosen`."""
    require(0 <= cost < math.inf, f"model.cost must be 0 or more, not {cost}.")
    fit = fitter(train)
    if cost:
        return fit(cost)
    if valid is None:
        raise UserError("Tuning needs held-out examples. Give some, or set model.cost.")
    trials = [(fit if part is train else fitter(part), held) for part, held in train.trials(valid)]
    # With few examples a low cost leaves all to the bias, and too few are held out to show that.
    # With many labels the loss is flat at low costs, which would end the search too soon.
    least = min(max(100 / len(train), len(train.classes) / 200), 0.5)
    costs = COSTS[least <= COSTS][:tries]
    chosen["cost"] = cost = _best_cost(trials, costs.tolist(), loss_of)
    _log.info("The held-out rows choose model.cost=%g.", cost)
    return fit(cost)


class Fitter:
    """Fits a weight for every n-gram and label at any cost, starting from the last solution."""

    def __init__(
        self,
        x: Matrix,
        truth: np.ndarray,
        example_weights: np.ndarray,
        loss: LossFunction,
        max_steps: int,
        bayes: float,
    ):
        self._problem, self._example_weights = (x, truth, loss), example_weights
        self._variances, self._max_steps = _variances(x, truth, bayes), max_steps
        self._weights = np.zeros_like(self._variances)

    def fit(self, cost: float) -> np.ndarray:
        problem = *self._problem, cost * self._example_weights, self._variances
        self._weights = minimise(*problem, self._weights, self._max_steps)
        return self._weights


def _best_cost(
    trials: Sequence[tuple[Callable[[float], Linear], Labelled]],
    costs: Sequence[float],
    loss_of: Callable[[np.ndarray, np.ndarray], float],
) -> float:
    best, least, vectors = costs[0], math.inf, list[Matrix]()
    for cost in costs:
        models = [(fit(cost), held) for fit, held in trials]
        vectors = vectors or [model.features.matrix(held.texts)[0] for model, held in models]
        scores = [
            scores_of(x, model.weights) for x, (model, _) in zip(vectors, models, strict=True)
        ]
        targets = [held.targets(model.labels) for model, held in models]
        loss = loss_of(np.concatenate(scores), np.concatenate(targets))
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
    if (truth.sum(1) != 1).any():  # A row has several labels, or none.
        totals = x.presence().transposed_times(np.ones_like(truth[:, :1]))
    own, others = inside + PSEUDOCOUNT, totals - inside + PSEUDOCOUNT
    ratios = np.log(own / own.sum(0)) - np.log(others / others.sum(0))
    variances = (1 + bayes * np.abs(ratios)) ** 2
    variances *= totals.sum() / (totals * variances).sum(0)
    return np.vstack([variances, np.ones_like(variances[:1])])
