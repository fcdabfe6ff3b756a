"""A classifier's scores, and its labels as a table, as JSON or as a CSV file."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.spreadsheet import extended, require_new_csv, write_csv
from lm.data.formats.texts import Example
from lm.errors import require
from lm.kinds.classifier.compare import compare as compare
from lm.kinds.classifier.compare import hosts as hosts
from lm.kinds.classifier.model import Classifier, Prediction, Predictor
from lm.kinds.classifier.targets import Labels
from lm.metrics.classification import ClassificationScores
from lm.problem.panels import Inspected, affordable_rows, attention, error_panels
from lm.problem.show import arriving_rows
from lm.readable import excerpt, visible
from lm.ui.flags import define, define_label_field, define_too_long, given
from lm.ui.output import print_json, print_table, print_text
from lm.ui.panels import Listing, Panel

FLAG_GROUP = "For a classifier"
LOSS_PER_TOKEN = False

_READING = ("targets", "text_field", "label_field", "relabel", "too_long")
WIDEST_MATRIX = 15  # With more classes, only the commonest mistakes are listed.


def define_eval(flags: FlagValues) -> None:
    define_label_field(flags)
    text = "A file with the right answer for each text of --data, line by line."
    define(flags, "targets", str, text)
    text = "How to read labels that are in doubt: any OLD=NEW, with commas, and exact or merge."
    define(flags, "relabel", str, text)
    define_too_long(flags)


def define_compare(flags: FlagValues) -> None:
    define_eval(flags)
    text = "Prompt the models that are no classifiers, as `lm choose` does: 0=bad,1=good."
    define(flags, "labels", [], text)
    define(flags, "template", str, "Their prompt, with {text} for the text.")
    define(flags, "hypothesis", str, "For a model of entailment, a sentence with {} for the label.")


def define_predict(flags: FlagValues) -> None:
    text = "A new .csv file for the input's columns, with the predictions beside them."
    define(flags, "output", str, text)
    text = "The most deciding words to name, for a linear model or word lists."
    define(flags, "words", 5, text, lower_bound=0)
    define_too_long(flags)


def run_eval(model: Predictor, flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, **given(flags, _READING))
    # With thousands of labels, a deep copy of the matrix would take longer than all the rest.
    figures = dict(vars(scores))
    if classes := figures.get("classes"):
        figures["classes"] = {label: vars(own) for label, own in classes.items()}
    if flags.json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if not isinstance(row[1], dict | list))
    if classes:
        print()
        rows = ((label, *dataclasses.astuple(own)) for label, own in classes.items())
        print_table(rows, ("label", "precision", "recall", "f1", "support"))
    if "confusion" in figures:
        print()
        _print_confusion(scores)


class _Shown(NamedTuple):
    """A prediction as JSON, as the cells of a line, and as columns of a CSV file."""

    fields: dict[str, Any]
    cells: list[str]
    columns: dict[str, object]


def run_predict(model: Predictor, flags: FlagValues) -> None:
    model = model.with_too_long(flags.too_long)
    answers = _printed_answers(model, flags)
    if flags.output:
        require_new_csv(flags.output)
        write_csv(flags.output, itertools.starmap(_record, answers))
    else:
        collections.deque(answers, maxlen=0)


def _printed_answers(model: Any, flags: FlagValues) -> Iterator[tuple[Example, _Shown]]:
    settings = {"words": flags.words} if isinstance(model, Classifier) else {}
    require(settings or not flags["words"].present, "--words is for one label. Leave it out.")
    for rows in arriving_rows(
        flags, model.text_field, model.paired is not False, len(model.labels)
    ):
        predictions = model.predict([row.text for row in rows], **settings)
        for row, shown in zip(rows, map(_shown, predictions), strict=True):
            if flags.json:
                fields = {"file": row.file or None} | shown.fields
                print_json({name: value for name, value in fields.items() if value is not None})
            elif not flags.output:
                print_text("\t".join(map(visible, filter(None, [row.file, *shown.cells]))))
            yield row, shown


def _shown(prediction: Prediction | Labels | float) -> _Shown:
    if isinstance(prediction, float):
        return _Shown({"value": prediction}, [f"{prediction:.8g}"], {"predicted": prediction})
    chances = {f"p({label})": round(p, 6) for label, p in prediction.probabilities.items()}
    if isinstance(prediction, Labels):
        joined = "; ".join(prediction.labels)
        return _Shown(prediction._asdict(), [joined], {"predicted": joined, **chances})
    label, probabilities, words = prediction
    deciding = {} if words is None else {"deciding words": ", ".join(words)}
    cells = [label, f"{probabilities[label]:.4f}", *deciding.values()]
    return _Shown(prediction._asdict(), cells, {"predicted": label, **chances, **deciding})


def _record(row: Example, shown: _Shown) -> dict[str, object]:
    added: dict[str, object] = {"file": row.file} if row.file else {}
    return extended(dict(row.fields or {"text": row.text}), added | shown.columns)


def _print_confusion(scores: ClassificationScores) -> None:
    labels = list(scores.classes)
    rows = list(zip(labels, scores.confusion, strict=True))
    if len(labels) <= WIDEST_MATRIX:
        print_table(((true, *counts) for true, counts in rows), ("true \\ predicted", *labels))
        return
    cells = ((true, labels[i], row[i]) for true, row in rows for i in np.flatnonzero(row))
    mistakes = sorted((c for c in cells if c[0] != c[1]), key=lambda cell: -cell[2])
    print("The commonest mistakes (--json gives the whole matrix):")
    print_table(mistakes[:WIDEST_MATRIX], ("true", "predicted", "examples"))


def classifier_errors(run: Inspected) -> Iterator[Panel]:
    if run.data is None:
        return
    model, valid = run.model, run.data.valid
    valid = valid.select(affordable_rows(run, list(map(len, valid.texts))))
    unit = "validation examples"
    if run.stored.fitted and run.problem.refit and run.data.whole:
        # The saved model has learned these very rows, so it would be flattered.
        model = run.problem.before_refit(run.setup, run.data)
        unit += ", for the model before it was fitted to them too"
    if isinstance(model, Classifier):
        answers = valid.labels, *model.decide(model.logprobs(valid.texts))
        yield from error_panels(*answers, model.labels, unit, lambda row: valid.texts[row])
        return
    predictions = model.predict(valid.texts)
    if isinstance(predictions[0], Labels):
        true = list(map("; ".join, valid.sets))
        errors = [len({*a} ^ {*b.labels}) for a, b in zip(valid.sets, predictions, strict=True)]
    else:
        true, errors = valid.labels, np.abs(valid.values - predictions).tolist()
    worst = [row for row in np.argsort(np.negative(errors), kind="stable")[:10] if errors[row]]
    rows = [(excerpt(valid.texts[i]), true[i], _shown(predictions[i]).cells[0]) for i in worst]
    if rows:
        caption = f"Of {len(valid):,} {unit}. Some may be wrongly labelled."
        yield Listing("Worst errors", caption, ("text", "label", "predicted"), rows)


PANELS = [classifier_errors, attention]
