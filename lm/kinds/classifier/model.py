"""Labelling texts and measuring the labels, for a classifier of any kind."""

import abc
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from lm.data import Labelled, Question, read_labelled
from lm.data.batches.texts import TOO_LONG
from lm.data.formats.fields import number
from lm.data.formats.files import Source
from lm.data.formats.texts import Fields
from lm.data.labelled import as_input
from lm.data.labels import clean_label, unify
from lm.errors import UserError, require, require_choice
from lm.inference.choosing import Asking
from lm.inference.continuations import Likelihood
from lm.kinds.classifier.entailment import entailed
from lm.metrics import score_labels
from lm.metrics.calibration import temper
from lm.metrics.classification import ClassificationScores, label_parts
from lm.metrics.scores import Scores
from lm.readable import brief
from lm.text.tokenizer import TwoTexts

_GROUP_TEXTS, _GROUP_SCORES = 4096, 1 << 20  # The most at a time, to bound memory.
_RELEVANT = ("1", "label_1", "true", "yes", "relevant", "entailment")

Input = str | tuple[str, str]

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
    parameters: int | None  # None for another tool's predictions.
    unlabelled: int  # The rows that were left out.
    oov: int = 0  # The tokens that the model's tokenizer, if it has one, does not know.


class Prediction(NamedTuple):
    label: str
    probabilities: dict[str, float]
    words: dict[str, float] | None  # Their share in the log odds of `label` against the next best.


@dataclasses.dataclass(frozen=True)
class Predictor(abc.ABC):
    """What is alike whether a text gets one label, several or a number."""

    kind: ClassVar[str] = "classifier"
    metrics: ClassVar[Mapping[str, str]]
    gives: ClassVar[str]
    __repr__ = brief

    model: LabelModel
    temperature: float = 1.0
    text_field: str = ""
    label_field: str = ""
    name: str = "model"
    held_out: dict[str, float] | None = None  # A fitted model's scores, from before any refit.
    paired: bool | None = None  # Whether it learned from pairs of texts. None: nothing says.
    offsets: Sequence[float] = ()  # For rare labels: added to the outputs before the decision.

    @property
    def labels(self) -> Sequence[str]:
        return self.model.labels

    @property
    def parameters(self) -> int:
        return self.model.parameters

    @property
    def fields(self) -> Fields:
        return Fields(self.text_field, self.label_field)

    @abc.abstractmethod
    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """What `scores` takes."""

    @abc.abstractmethod
    def scores(self, examples: Labelled, outputs: np.ndarray, oov: int = 0) -> Any: ...

    @abc.abstractmethod
    def written_scores(
        self, examples: Labelled, cells: Sequence[str], lines: Sequence[int], name: str
    ) -> Any:
        """`scores`, of predictions that another tool wrote on these `lines` of the file `name`."""

    @abc.abstractmethod
    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, relabel: str
    ) -> Labelled: ...

    def with_too_long(self, too_long: str | None) -> Self:
        """A network that is to "cut" a long text, or to "split" it. Other models read it all."""
        require_choice("too_long", too_long or "split", TOO_LONG)
        model: Any = self.model
        if not (too_long and hasattr(model, "too_long")):
            return self
        return dataclasses.replace(self, model=dataclasses.replace(model, too_long=too_long))

    def logits(self, texts: Sequence[Input]) -> np.ndarray:
        """`[N, K]`, in the order of `labels`."""
        logits = [np.zeros((0, len(self.labels))), *map(self.model.logits, self._groups(texts))]
        return np.concatenate(logits)

    def as_list(self, texts: Input | Sequence[Input]) -> Any:
        is_pair = self.paired and isinstance(texts, tuple) and list(map(type, texts)) == [str, str]
        return [texts] if is_pair or isinstance(texts, str) else texts

    def read(
        self,
        data: Labelled | Source,
        targets: Source | None = None,
        text_field: str | None = None,
        label_field: str | None = None,
        relabel: str | None = None,
    ) -> Labelled:
        """`data`, with the fields and the spelling of labels of training, unless told otherwise."""
        if isinstance(data, Labelled):
            return data
        asked = Fields(text_field or "", label_field or "")
        return self.read_file(data, targets, asked, relabel or "")

    def evaluate(
        self,
        data: Labelled | Source,
        targets: Source | None = None,
        text_field: str | None = None,
        label_field: str | None = None,
        relabel: str | None = None,
        too_long: str | None = None,
    ) -> Any:
        examples = self.read(data, targets, text_field, label_field, relabel)
        tokenizer = getattr(self.model, "tokenizer", None)
        oov = tokenizer.count_unknown(examples.texts, examples.name) if tokenizer else 0
        logits = self.with_too_long(too_long).logits(examples.texts)
        return self.scores(examples, self.outputs(logits), oov)

    def _groups(self, texts: Sequence[Input]) -> Iterator[list[str]]:
        size = min(_GROUP_TEXTS, 1 + _GROUP_SCORES // len(self.labels))
        for first in range(0, len(texts), size):
            group = list(map(as_input, texts[first : first + size]))
            if self.paired is not None and {isinstance(t, TwoTexts) for t in group} != {
                self.paired
            }:
                raise UserError(
                    f"{self.name} labels pairs of texts. Give two fields, as text_field="
                    "FIRST,SECOND, or in Python give tuples."
                    if self.paired
                    else f"{self.name} labels single texts, and these are pairs. Give one of each."
                )
            yield group


@dataclasses.dataclass(frozen=True, repr=False)
class Classifier(Predictor):
    """What `lm.load` gives."""

    metrics: ClassVar = {"accuracy": "higher", "f1": "higher", "ece": "lower"}
    gives: ClassVar = "one label"
    entails: ClassVar = True  # How it chooses.

    relabel: str = ""  # As in training.
    numbered: bool = False  # Whether its makers declared which number stands for each label.

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        return temper(logits, self.temperature)

    def logprobs(self, texts: Sequence[Input]) -> np.ndarray:
        """`[N, K]`, in the order of `labels`."""
        return self.outputs(self.logits(texts))

    def decide(self, logprobs: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's label, and its probability. A rare label need not be the likeliest."""
        best = (logprobs + (self.offsets or 0)).argmax(1)
        return [self.labels[index] for index in best], np.exp(logprobs[np.arange(len(best)), best])

    def relevance(self, pairs: Sequence[TwoTexts]) -> np.ndarray:
        """`[N]`, for reranking: the log-probability that a passage answers its query."""
        yes = [index for index, label in enumerate(self.labels) if label.lower() in _RELEVANT]
        if len(yes) != 1 or len(self.labels) != 2:
            raise UserError(
                f"To rerank, {self.name} must have two labels, and one of them must be among: "
                f"{', '.join(_RELEVANT)}. Give another model."
            )
        return self.logprobs(pairs)[:, yes[0]]

    def score_choices(self, questions: Sequence[Question], asking: Asking) -> list[Likelihood]:
        """By entailment, for `lm.choose`."""
        return entailed(self, questions, asking)

    def predict(self, texts: Input | Sequence[Input], words: int = 5) -> list[Prediction]:
        """For each text or pair. A linear model or a list also names up to `words` that decided."""
        groups = self._groups(self.as_list(texts))
        return [prediction for group in groups for prediction in self._predict(group, words)]

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, relabel: str
    ) -> Labelled:
        return read_labelled(
            data,
            *asked,
            targets,
            self.labels,
            self.fields,
            relabel=",".join(filter(None, [self.relabel, relabel])),
            numbered=self.numbered,
            pairs=self.paired is not False,
        )

    def scores(self, examples: Labelled, outputs: np.ndarray, oov: int = 0) -> ClassifierEvaluation:
        scores = evaluation(examples, *self.decide(outputs), self.labels, self.parameters, oov)
        warn_unseen(scores.unseen, examples.name)
        return scores

    def written_scores(
        self, examples: Labelled, cells: Sequence[str], lines: Sequence[int], name: str
    ) -> ClassifierEvaluation:
        known = list(dict.fromkeys([*self.labels, *examples.classes]))
        predicted = unify(list(map(clean_label, cells)), known, name)
        require(
            set(predicted) & set(known),
            f"{name}, line {lines[0]}: it predicts {cells[0][:40]!r}, and none of the labels of "
            f"{examples.name}, such as {known[0]!r}. Write its labels as they are written there.",
        )
        if strange := [row for row, label in enumerate(predicted) if label not in known]:
            said = f"{name}, line {lines[strange[0]]}: {cells[strange[0]][:40]!r} is no label"
            require(
                set(examples.classes) <= set(predicted) or np.isnan(number(cells[strange[0]])),
                f"{said} of {examples.name}, so it may number the classes in another way. Write "
                f"them as they are there: {', '.join(known[:10])}.",
            )
            _log.warning("%s. %d such rows are wrong, and add classes to F1.", said, len(strange))
        return evaluation(examples, predicted, np.full(len(cells), np.nan), known, None)

    def _predict(self, texts: Sequence[str], words: int) -> Iterator[Prediction]:
        labels, logprobs = self.labels, self.logprobs(texts)
        probabilities = np.exp(logprobs)
        pairs = np.argsort(-logprobs - (self.offsets or 0), axis=1, kind="stable")[:, :2]
        explain = words and getattr(self.model, "evidence", None)
        evidence = explain(texts, pairs) if explain else None
        for row, (first, _) in enumerate(pairs):
            deciding = None
            if evidence is not None:
                ranked = sorted(evidence[row].items(), key=lambda item: -item[1])[:words]
                deciding = {word: share / self.temperature for word, share in ranked if share > 0}
            chances = dict(zip(labels, probabilities[row].tolist(), strict=True))
            yield Prediction(labels[first], chances, deciding)


def evaluation(
    examples: Labelled,
    predicted: Sequence[str],
    confidence: np.ndarray,
    known: Sequence[str],
    parameters: int | None,
    oov: int = 0,
) -> ClassifierEvaluation:
    answers = examples.labels, predicted, confidence
    return ClassifierEvaluation(
        **vars(score_labels(*answers, known)),
        parameters=parameters,
        unlabelled=examples.unlabelled,
        oov=oov,
    ).with_examples(**label_parts(*answers))


def warn_unseen(unseen: Mapping[str, int], name: str) -> None:
    if unseen:
        _log.warning(
            "%d of the examples in %s count as wrong, as their labels were unseen in training: %s.",
            *(sum(unseen.values()), name, ", ".join(repr(x[:40]) for x in list(unseen)[:10])),
        )
