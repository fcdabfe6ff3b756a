"""Several labels for each text, or a number: the two problems, and the models that they give."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lm.data import Labelled
from lm.data.formats.files import Source
from lm.data.formats.texts import Fields
from lm.data.targets import label_sets, numbers_in, read_multilabelled, read_rated
from lm.errors import require
from lm.kinds.classifier.model import Input, Predictor, warn_unseen
from lm.kinds.classifier.problem import Supervised, Trial, offsets_of, tuned_shift
from lm.metrics.calibration import calibrated_marks
from lm.metrics.classification import LabelSetScores, f1_counts, score_label_sets
from lm.metrics.regression import RegressionScores, score_numbers
from lm.metrics.thresholds import rarity
from lm.problem.protocol import Setup


class Labels(NamedTuple):
    labels: list[str]  # Those that pass their thresholds. There may be none.
    probabilities: dict[str, float]


@dataclasses.dataclass(frozen=True)
class LabelSetEvaluation(LabelSetScores):
    parameters: int | None
    unlabelled: int
    oov: int


@dataclasses.dataclass(frozen=True)
class RegressionEvaluation(RegressionScores):
    parameters: int | None
    unlabelled: int
    oov: int


@dataclasses.dataclass(frozen=True, repr=False)
class MultiLabeller(Predictor):
    """What `lm.load` gives."""

    metrics: ClassVar = dict.fromkeys(("f1", "micro_f1", "accuracy"), "higher")
    gives: ClassVar = "several labels"

    separator: str = ""

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """Each label's log odds."""
        return logits / self.temperature

    def decide(self, outputs: np.ndarray) -> list[list[str]]:
        passed = outputs + (self.offsets or 0) > 0
        return [[self.labels[index] for index in np.flatnonzero(row).tolist()] for row in passed]

    def predict(self, texts: Input | Sequence[Input]) -> list[Labels]:
        odds = self.outputs(self.logits(self.as_list(texts)))
        chances = np.exp(-np.logaddexp(0, -odds)).tolist()
        return [
            Labels(own, dict(zip(self.labels, row, strict=True)))
            for own, row in zip(self.decide(odds), chances, strict=True)
        ]

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, relabel: str
    ) -> Labelled:
        _refuse_relabel(relabel)
        reading = self.labels, self.fields, self.separator, self.paired is not False
        return read_multilabelled(data, asked.text, asked.label, targets, *reading)

    def scores(self, examples: Any, outputs: np.ndarray, oov: int = 0) -> LabelSetEvaluation:
        scores = self._scores(examples, self.decide(outputs), self.parameters, oov)
        warn_unseen(scores.unseen, examples.name)
        return scores

    def written_scores(
        self, examples: Any, cells: Sequence[str], lines: Sequence[int], name: str
    ) -> LabelSetEvaluation:
        return self._scores(examples, label_sets(cells, examples.classes, self.separator), None, 0)

    def _scores(
        self, examples: Any, predicted: Sequence[Sequence[str]], parameters: int | None, oov: int
    ) -> LabelSetEvaluation:
        scores = score_label_sets(examples.sets, predicted, self.labels)
        more = {"parameters": parameters, "unlabelled": examples.unlabelled, "oov": oov}
        return LabelSetEvaluation(**vars(scores), **more).with_examples(**scores.per_example)


@dataclasses.dataclass(frozen=True, repr=False)
class Regressor(Predictor):
    """What `lm.load` gives."""

    metrics: ClassVar = {"rmse": "lower", "pearson": "higher", "spearman": "higher", "mae": "lower"}
    gives: ClassVar = "a number"

    mean: float = 0.0  # These two undo the standardising of a network's targets.
    scale: float = 1.0
    bounds: Sequence[float] = (-np.inf, np.inf)  # Of the numbers in training.

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        low, high = self.bounds
        return np.clip(self.mean + self.scale * logits[:, 0], low, high)

    def predict(self, texts: Input | Sequence[Input]) -> list[float]:
        return list(self.outputs(self.logits(self.as_list(texts))).tolist())

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, relabel: str
    ) -> Labelled:
        _refuse_relabel(relabel)
        return read_rated(data, *asked, targets, self.fields, self.paired is not False)

    def scores(self, examples: Any, outputs: np.ndarray, oov: int = 0) -> RegressionEvaluation:
        scores = score_numbers(examples.values, outputs)
        more = {"parameters": self.parameters, "unlabelled": examples.unlabelled, "oov": oov}
        return RegressionEvaluation(**vars(scores), **more).with_examples(**scores.per_example)

    def written_scores(
        self, examples: Any, cells: Sequence[str], lines: Sequence[int], name: str
    ) -> RegressionScores:
        values = numbers_in(cells, lines, name)
        line = lines[int(np.isnan(values).argmax())]
        require(not np.isnan(values).any(), f"{name}, line {line}: it has no number. Give one.")
        return score_numbers(examples.values, values)


@dataclasses.dataclass(frozen=True)
class MultiLabelling(Supervised):
    metrics: ClassVar = MultiLabeller.metrics
    model_class: ClassVar = MultiLabeller

    balance: bool = True  # Choose lower thresholds for rare labels, by F1 on validation data.
    separator: str = ""  # Between the labels of a cell. Unset, it is a semicolon, bar or comma.

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, train: Labelled | None
    ) -> Labelled:
        if train is None:
            return read_multilabelled(data, *asked, targets, separator=self.separator)
        reading = train.classes, train.fields, self.separator, train.is_paired
        return read_multilabelled(data, asked.text, asked.label, targets, *reading)

    def facts(self, setup: Setup, train: Labelled, labels: Sequence[str]) -> dict[str, Any]:
        rare = rarity(train.targets(labels).sum(0), len(train) / 2) * self.balance
        return {"gives": MultiLabeller.gives, "rarity": rare.tolist(), "tuned": {"shift": 0.0}}

    def tune(self, trials: Sequence[Trial], facts: Mapping[str, Any]) -> tuple[dict, float]:
        scores = np.concatenate([trial.logits for trial in trials])
        truth = np.concatenate([trial.targets for trial in trials]) > 0
        temperature, loss = calibrated_marks(scores, truth)

        def counts(offsets: np.ndarray) -> np.ndarray:
            return f1_counts(truth, scores / temperature + offsets > 0).sum(0)

        return {"temperature": temperature} | tuned_shift(facts, counts, truth.size), loss

    def own(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {"offsets": offsets_of(facts), "separator": self.separator}


@dataclasses.dataclass(frozen=True)
class Regression(Supervised):
    metrics: ClassVar = Regressor.metrics
    model_class: ClassVar = Regressor

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, train: Labelled | None
    ) -> Labelled:
        if train is None:
            return read_rated(data, *asked, targets)
        return read_rated(data, *asked, targets, train.fields, train.is_paired)

    def facts(self, setup: Setup, train: Labelled, labels: Sequence[str]) -> dict[str, Any]:
        values = train.targets(labels)
        facts = {"gives": Regressor.gives, "bounds": [float(values.min()), float(values.max())]}
        standard = {"mean": float(values.mean()), "scale": float(values.std()) or 1.0}
        return facts | standard if setup.is_neural else facts

    def targets(self, part: Labelled, facts: Mapping[str, Any]) -> np.ndarray:
        return ((part.targets(()) - facts["mean"]) / facts["scale"]).astype(np.float32)

    def tune(self, trials: Sequence[Trial], facts: Mapping[str, Any]) -> tuple[dict, float]:
        return {}, float(np.mean((trials[0].logits - trials[0].targets) ** 2))

    def own(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {name: facts[name] for name in ("mean", "scale", "bounds") if name in facts}


def _refuse_relabel(relabel: str) -> None:
    require(not relabel, "relabel is for a model that gives one label. Leave it out.")
