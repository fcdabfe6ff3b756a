"""How often predicted labels are right: overall, for each class, and which are confused."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from lm.errors import require
from lm.metrics.calibration import reliability
from lm.metrics.scores import PerExample, Scores

_BINS = 15


@dataclasses.dataclass(frozen=True)
class ClassScores:
    precision: float
    recall: float
    f1: float
    support: int  # How many examples truly belong to the class.

    @classmethod
    def from_counts(cls, right: int, predicted: int, true: int) -> "ClassScores":
        """A share of nothing is 0, as in scikit-learn and seqeval."""
        f1 = 2 * right / max(predicted + true, 1)
        return cls(right / max(predicted, 1), right / max(true, 1), f1, true)


@dataclasses.dataclass(frozen=True)
class ClassificationScores:
    examples: int
    accuracy: float
    f1: float  # Macro: the mean over `classes`.
    ece: float  # Expected calibration error.
    majority_accuracy: float  # Of always guessing the commonest of the true labels.
    majority_f1: float
    classes: dict[str, ClassScores]  # Those that are true or predicted at least once.
    confusion: list[list[int]]  # [true][predicted], in the order of `classes`.
    unseen: dict[str, int]  # The examples of each true label that the model cannot predict.


def score_labels(
    true: Sequence[str], predicted: Sequence[str], confidence: np.ndarray, known: Sequence[str]
) -> ClassificationScores:
    """From `N` pairs of labels and each prediction's probability. `known` are the model's labels.

    A true label that is not known counts as wrong.
    """
    require(len(true), "There are no labelled examples to measure. Give some data.")
    present = {*true, *predicted}
    unseen = sorted(present.difference(known))
    labels = [label for label in known if label in present] + unseen
    index = {label: i for i, label in enumerate(labels)}
    rows, columns = (np.array([index[label] for label in side]) for side in (true, predicted))
    confusion = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(confusion, (rows, columns), 1)
    counts = np.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], 1).tolist()
    classes = {label: ClassScores.from_counts(*counts[i]) for label, i in index.items()}
    calibration = reliability(confidence, rows == columns)
    sizes = confusion.sum(1)
    share = float(sizes.max() / len(true))
    return ClassificationScores(
        examples=len(true),
        accuracy=calibration.accuracy,
        f1=sum(scores.f1 for scores in classes.values()) / len(classes),
        ece=calibration.ece,
        majority_accuracy=share,
        majority_f1=2 * share / (1 + share) / int(np.count_nonzero(sizes)),
        classes=classes,
        confusion=confusion.tolist(),
        unseen={label: classes[label].support for label in unseen},
    )


def label_parts(
    true: Sequence[str], predicted: Sequence[str], confidence: np.ndarray
) -> dict[str, PerExample]:
    """Each example's part in the figures of `score_labels`."""
    hits = np.array([a == b for a, b in zip(true, predicted, strict=True)])
    gaps = np.zeros((len(hits), _BINS + 1))
    bins = np.searchsorted(np.arange(1, _BINS) / _BINS, confidence)
    gaps[np.arange(len(hits)), bins], gaps[:, -1] = confidence - hits, 1
    truth, guesses = ([(label,) for label in side] for side in (true, predicted))
    f1 = _f1_parts(*_marks(truth, guesses, sorted({*true, *predicted})))
    return {"accuracy": PerExample.mean(hits), "f1": f1, "ece": PerExample(gaps, _ece)}


@dataclasses.dataclass(frozen=True)
class LabelSetScores(Scores):
    examples: int
    f1: float  # Macro: the mean over `classes`.
    micro_f1: float
    accuracy: float  # The share of examples whose labels are all right.
    majority_f1: float  # Of always guessing the commonest of the true labels, alone.
    majority_micro_f1: float
    classes: dict[str, ClassScores]  # Those that are true or predicted at least once.
    unseen: dict[str, int]  # The examples of each true label that the model cannot predict.


def score_label_sets(
    true: Sequence[Collection[str]], predicted: Sequence[Collection[str]], known: Sequence[str]
) -> LabelSetScores:
    """As `score_labels`, for any number of labels to an example."""
    present = {label for side in (true, predicted) for own in side for label in own}
    require(present, "There are no labelled examples to measure. Give some data.")
    unseen = sorted(present.difference(known))
    labels = [label for label in known if label in present] + unseen
    truth, guesses = _marks(true, predicted, labels)
    right, sizes = truth * guesses, truth.sum(0)
    counts = np.stack([right.sum(0), guesses.sum(0), sizes], 1).astype(int).tolist()
    classes = {x: ClassScores.from_counts(*own) for x, own in zip(labels, counts, strict=True)}
    micro = np.stack([2 * right.sum(1), truth.sum(1) + guesses.sum(1)], 1)
    parts = {"f1": _f1_parts(truth, guesses), "micro_f1": PerExample(micro)}
    parts["accuracy"] = PerExample.mean(micro[:, 0] == micro[:, 1])
    most = float(sizes.max())
    return LabelSetScores(
        examples=len(true),
        **{name: part.value for name, part in parts.items()},
        majority_f1=2 * most / (most + len(true)) / max(int(np.count_nonzero(sizes)), 1),
        majority_micro_f1=2 * most / (float(sizes.sum()) + len(true)),
        classes=classes,
        unseen={label: classes[label].support for label in unseen},
    ).with_examples(**parts)


def f1_counts(truth: Any, guesses: Any) -> Any:
    """Booleans `[..., K]` twice, of NumPy or of jax -> `[..., 2K]`, to be summed for `macro_f1`."""
    both = 1.0 * (truth & guesses), 1.0 * truth + guesses
    return both[0].__array_namespace__().concat(both, axis=-1)


def macro_f1(counts: np.ndarray) -> np.ndarray:
    """`[..., 2K]`: each label's right predictions, and then its examples plus predictions."""
    right, either = np.split(counts, 2, -1)
    return (2 * right / np.maximum(either, 1)).sum(-1) / np.maximum((either > 0).sum(-1), 1)


def _ece(sums: np.ndarray) -> np.ndarray:
    return np.abs(sums[:, :-1]).sum(1) / sums[:, -1]


def _marks(
    true: Sequence[Collection[str]], predicted: Sequence[Collection[str]], labels: Sequence[str]
) -> list[Any]:
    """Each side as a sparse `[N, K]`, since there may be thousands of labels."""
    from scipy import sparse

    index, found = {label: i for i, label in enumerate(labels)}, []
    for side in (true, predicted):
        columns = [sorted({index[label] for label in own}) for own in side]
        flat = np.array([column for own in columns for column in own], np.int32)
        parts = np.ones(len(flat)), flat, np.cumsum([0, *map(len, columns)])
        found.append(sparse.csr_array(parts, (len(side), len(labels))))
    return found


def _f1_parts(truth: Any, guesses: Any) -> PerExample:
    from scipy import sparse

    counts = sparse.hstack([truth * guesses, truth + guesses], "csr")
    return PerExample(counts, macro_f1, resamples=10_000 if truth.shape[1] <= 200 else 2000)
