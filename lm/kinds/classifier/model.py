"""Labelling texts and measuring the labels, for a classifier of any kind."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from lm.data import Labelled, read_labelled
from lm.data.formats.fields import clean
from lm.data.formats.files import Source
from lm.data.formats.texts import Fields
from lm.metrics import score_labels
from lm.metrics.calibration import temper
from lm.metrics.classification import ClassificationScores
from lm.metrics.scores import PerExample, Scores
from lm.readable import brief

_GROUP_TEXTS, _GROUP_SCORES = 4096, 1 << 20  # The most at a time, to bound memory.

_log = logging.getLogger(__name__)


class LabelModel(Protocol):
    """One that has `evidence(texts, pairs)` too can name the words that decided."""

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def parameters(self) -> int: ...

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`[N, K]`, in the order of `labels`."""


@dataclasses.dataclass(frozen=True)
class ClassifierEvaluation(ClassificationScores, Scores):
    parameters: int
    unlabelled: int  # The rows that were left out.


class Prediction(NamedTuple):
    label: str
    probabilities: dict[str, float]
    words: dict[str, float] | None  # Their share in the log odds of `label` against the next best.


@dataclasses.dataclass(frozen=True)
class Classifier:
    """What `lm.load` gives."""

    kind: ClassVar[str] = "classifier"
    metrics: ClassVar = {"accuracy": "higher", "f1": "higher", "ece": "lower"}
    __repr__ = brief

    model: LabelModel
    temperature: float = 1.0
    text_field: str = ""
    label_field: str = ""
    name: str = "model"
    held_out: dict[str, float] | None = None  # A fitted model's scores, from before any refit.

    @property
    def labels(self) -> Sequence[str]:
        return self.model.labels

    @property
    def parameters(self) -> int:
        return self.model.parameters

    def logprobs(self, texts: Sequence[str]) -> np.ndarray:
        """`[N, K]`, in the order of `labels`."""
        logits = [np.zeros((0, len(self.labels))), *map(self.model.logits, self._groups(texts))]
        return temper(np.concatenate(logits), self.temperature)

    def predict(self, texts: str | Sequence[str], words: int = 5) -> list[Prediction]:
        """For each text. A linear model or a list also names up to `words` that decided."""
        groups = self._groups([texts] if isinstance(texts, str) else texts)
        return [prediction for group in groups for prediction in self._predict(group, words)]

    def read(
        self,
        data: Labelled | Source,
        targets: Source | None = None,
        text_field: str | None = None,
        label_field: str | None = None,
    ) -> Labelled:
        """`data`, with the fields and the spelling of labels of training, unless told otherwise."""
        if isinstance(data, Labelled):
            return data
        usual = Fields(self.text_field, self.label_field)
        return read_labelled(data, text_field or "", label_field or "", targets, self.labels, usual)

    def evaluate(
        self,
        data: Labelled | Source,
        targets: Source | None = None,
        text_field: str | None = None,
        label_field: str | None = None,
    ) -> ClassifierEvaluation:
        examples = self.read(data, targets, text_field, label_field)
        return self.scores(examples, self.logprobs(examples.texts))

    def scores(self, examples: Labelled, logprobs: np.ndarray) -> ClassifierEvaluation:
        labels = self.labels
        predicted = [labels[index] for index in logprobs.argmax(1)]
        scores = score_labels(examples.labels, predicted, np.exp(logprobs.max(1)), labels)
        if scores.unseen:
            _log.warning(
                "%d of the examples in %s count as wrong, as their labels were unseen in "
                "training: %s.",
                sum(scores.unseen.values()),
                examples.name,
                ", ".join(repr(label[:40]) for label in list(scores.unseen)[:10]),
            )
        hits = logprobs.argmax(1) == examples.targets(labels)
        digest = f"{examples.text_field} {examples.label_field}"
        return ClassifierEvaluation(
            **vars(scores), parameters=self.parameters, unlabelled=examples.unlabelled
        ).with_examples(accuracy=PerExample.mean(hits, digest=digest))

    def _predict(self, texts: Sequence[str], words: int) -> Iterator[Prediction]:
        labels, probabilities = self.labels, np.exp(self.logprobs(texts))
        pairs = np.argsort(-probabilities, axis=1, kind="stable")[:, :2]
        explain = words and getattr(self.model, "evidence", None)
        evidence = explain(texts, pairs) if explain else None
        for row, (first, _) in enumerate(pairs):
            deciding = None
            if evidence is not None:
                ranked = sorted(evidence[row].items(), key=lambda item: -item[1])[:words]
                deciding = {word: share / self.temperature for word, share in ranked if share > 0}
            chances = dict(zip(labels, probabilities[row].tolist(), strict=True))
            yield Prediction(labels[first], chances, deciding)

    def _groups(self, texts: Sequence[str]) -> Iterator[list[str]]:
        size = min(_GROUP_TEXTS, 1 + _GROUP_SCORES // len(self.labels))
        for first in range(0, len(texts), size):
            yield list(map(clean, texts[first : first + size]))
