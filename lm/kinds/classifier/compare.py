"""Ranks classifiers, prompted models and other tools' predictions on one file of labels."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lm.data import Labelled
from lm.data.formats.fields import field_key, number
from lm.data.labelled import read_unlabelled
from lm.data.labels import clean_label, unify
from lm.data.questions import read_label_questions
from lm.errors import require
from lm.inference import choose
from lm.kinds.classifier.model import Classifier, Predictor, evaluation
from lm.kinds.classifier.targets import MultiLabeller, Regressor
from lm.metrics.intervals import Comparison
from lm.problem.predictions import Written
from lm.problem.show import evaluate, ranked_by, require_settings
from lm.ui.decoding_flags import unescaped

_PROMPTING = ("labels", "template", "hypothesis")
_PREDICTORS: tuple[Any, ...] = Classifier, MultiLabeller, Regressor
_BASELINES = {
    "accuracy": "majority_accuracy",
    "f1": "majority_f1",
    "micro_f1": "majority_micro_f1",
    "rmse": "mean_rmse",
}


def hosts(sides: Sequence[Any], settings: Mapping[str, Any]) -> bool:
    """Whether these, which are not all models of one kind, are to be compared as classifiers."""
    kinds = {side.kind for side in sides if not isinstance(side, Written)}
    is_ours = any(settings.get("metric", "f1") in each.metrics for each in _PREDICTORS)
    is_prompted = any(settings.get(name) for name in _PROMPTING)
    return is_prompted or kinds == {Classifier.kind} or (is_ours and not kinds)


def compare(
    models: Sequence[Any],
    data: Any,
    seed: int = 0,
    metric: str | None = None,
    labels: Sequence[str] | Mapping[str, str] = (),
    template: str | None = None,
    hypothesis: str = "",
    **settings: Any,
) -> Comparison:
    """`labels`, `template` and `hypothesis` are those of `lm choose`, for models to be prompted."""
    is_prompted = bool(labels or template or hypothesis)
    trained = [m for m in models if isinstance(m, Predictor) and not (is_prompted and _entails(m))]
    lead = trained[0] if trained else _stand_in(metric)
    for other in trained:
        require(
            other.gives == lead.gives,
            f"{lead.name} gives {lead.gives}, and {other.name} {other.gives}. Compare two alike.",
        )
    require_settings(lead.evaluate, lead, settings)
    reading = {name: value for name, value in settings.items() if name != "too_long"}
    examples = lead.read(data, **reading)
    asked = [m for m in models if not isinstance(m, Written) and all(m is not x for x in trained)]
    require(asked or not is_prompted, "No side can be prompted. Leave out --labels and the like.")
    require(not asked or isinstance(lead, Classifier), "A prompted model gives only one label.")
    prompting = data, settings.get("targets"), labels, template
    questions = _questions(examples, *prompting) if asked else []

    def scored(model: Any) -> Any:
        own = examples
        if isinstance(model, Written):
            cells = model.read(own.texts, own.labels, own.name, ids=lambda: _ids(data, examples))
            scores = lead.written_scores(own, *cells, model.name)
            require(metric != "ece", f"{model.name} has no probabilities. Choose another metric.")
        elif any(model is each for each in asked):
            scores = _prompted(model, own, questions, hypothesis if _entails(model) else "")
        else:
            own = own if model is lead else model.read(data, **reading)
            scores = evaluate(model, own, too_long=settings.get("too_long"))
        parts, digest = scores.per_example.items(), repr((own.fields, len(own.classes)))
        return scores.with_examples(**{k: dataclasses.replace(x, digest=digest) for k, x in parts})

    comparison = ranked_by(lead.metrics, models, list(map(scored, models)), data, seed, metric)
    return dataclasses.replace(comparison, notes=_notes(comparison))


def _ids(data: Any, examples: Labelled) -> dict[str, str]:
    """Each row's text by its field `id`, if no two rows share one."""
    rows = [] if data is examples else read_unlabelled(data, examples.text_field)
    fields = ({field_key(name): x for name, x in (row.fields or {}).items()} for row in rows)
    texts = {clean_label(own.get("id")): row.text for own, row in zip(fields, rows, strict=True)}
    return texts if len(texts) == len(rows) else {}


def _notes(comparison: Comparison) -> tuple[str, ...]:
    if (measure := comparison.measure) == "ece":
        return ("Noise raises the ECE, so its intervals lie too high for a well calibrated model.",)
    floor = getattr(comparison.models[0].evaluation, _BASELINES.get(measure, ""), None)
    guess = "mean" if measure == "rmse" else "commonest label"
    return () if floor is None else (f"Always guessing the {guess} gives {measure} {floor:.4f}.",)


def _entails(model: Any) -> bool:
    labels = model.labels if isinstance(model, Classifier) else ()
    return any(label.casefold().startswith("entail") for label in labels)


def _stand_in(metric: str | None) -> Predictor:
    """Reads the data where no side has labels of its own. The metric says what the targets are."""
    kind = next((each for each in _PREDICTORS if metric in each.metrics), Classifier)
    stand_in: Predictor = kind(types.SimpleNamespace(labels=(), parameters=0), name="a classifier")
    return stand_in


def _questions(
    examples: Labelled,
    data: Any,
    targets: Any,
    labels: Sequence[str] | Mapping[str, str],
    template: str | None,
) -> list[Any]:
    require(data is not examples, "To prompt a model, give the data as a file.")
    require(
        labels or np.isnan(list(map(number, examples.classes))).all(),
        f"The labels of {examples.name} are numbers, which tell a prompted model nothing. Give "
        f"their words, as in --labels={examples.classes[0]}=WORDS,...",
    )
    if not isinstance(labels, Mapping):
        parts = (item.partition("=") for item in labels or examples.classes)
        labels = {label: words or label for label, _, words in parts}
    fields = "" if examples.is_paired else examples.text_field, examples.label_field
    found = read_label_questions(data, labels, template and unescaped(template), *fields, targets)
    questions = [question for question in found if question.answer is not None]
    require(
        len(questions) == len(examples),
        f"{examples.name} has labels that are in doubt. Remove their rows, to prompt a model.",
    )
    return questions


def _prompted(model: Any, examples: Labelled, questions: list[Any], hypothesis: str) -> Any:
    choices = choose(model, questions, hypothesis=hypothesis)
    labels = unify(list(map(clean_label, questions[0].labels)), examples.classes, model.name)
    confidence = np.array([max(choice.probabilities) for choice in choices])
    predicted = [labels[choice.index] for choice in choices]
    return evaluation(examples, predicted, confidence, labels, model.parameters)
