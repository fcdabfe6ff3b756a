"""A classifier's scores, and its labels as a table, as JSON or as a CSV file."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.spreadsheet import extended, require_new_csv, write_csv
from lm.data.formats.texts import Example
from lm.kinds.classifier.model import Classifier, Prediction
from lm.metrics.classification import ClassificationScores
from lm.problem.panels import Inspected, affordable_rows, attention, error_panels
from lm.problem.show import arriving_rows
from lm.problem.show import compare as compare
from lm.readable import visible
from lm.ui.flags import define, define_label_field, define_too_long, given
from lm.ui.output import print_json, print_table, print_text
from lm.ui.panels import Panel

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


define_compare = define_eval


def define_predict(flags: FlagValues) -> None:
    text = "A new .csv file for the input's columns, with the predictions beside them."
    define(flags, "output", str, text)
    text = "The most deciding words to name, for a linear model or word lists."
    define(flags, "words", 5, text, lower_bound=0)
    define_too_long(flags)


def run_eval(model: Classifier, flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, **given(flags, _READING))
    # With thousands of labels, a deep copy of the matrix would take longer than all the rest.
    figures = dataclasses.asdict(dataclasses.replace(scores, confusion=[]))
    figures["confusion"] = scores.confusion
    if flags.json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if not isinstance(row[1], dict | list))
    print()
    print_table(
        ((label, *dataclasses.astuple(own)) for label, own in scores.classes.items()),
        ("label", "precision", "recall", "f1", "support"),
    )
    print()
    _print_confusion(scores)


def run_predict(model: Classifier, flags: FlagValues) -> None:
    model = model.with_too_long(flags.too_long)
    answers = _printed_answers(model, flags)
    if flags.output:
        require_new_csv(flags.output)
        write_csv(flags.output, itertools.starmap(_record, answers))
    else:
        collections.deque(answers, maxlen=0)


def _printed_answers(model: Classifier, flags: FlagValues) -> Iterator[tuple[Example, Prediction]]:
    for rows in arriving_rows(
        flags, model.text_field, model.paired is not False, len(model.labels)
    ):
        predictions = model.predict([row.text for row in rows], flags.words)
        for row, prediction in zip(rows, predictions, strict=True):
            label, probabilities, words = prediction
            if flags.json:
                fields = {"file": row.file or None} | prediction._asdict()
                print_json({name: value for name, value in fields.items() if value is not None})
            elif not flags.output:
                cells = [row.file, label, f"{probabilities[label]:.4f}", ", ".join(words or ())]
                print_text("\t".join(map(visible, filter(None, cells))))
            yield row, prediction


def _record(row: Example, prediction: Prediction) -> dict[str, object]:
    record = dict(row.fields or {"text": row.text})
    added: dict[str, object] = {"file": row.file} if row.file else {}
    added["predicted"] = prediction.label
    added |= {f"p({label})": round(p, 6) for label, p in prediction.probabilities.items()}
    if prediction.words is not None:
        added["deciding words"] = ", ".join(prediction.words)
    return extended(record, added)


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
    logprobs = model.logprobs(valid.texts)
    predicted = [model.labels[index] for index in logprobs.argmax(1)]
    answers = valid.labels, predicted, np.exp(logprobs.max(1))
    yield from error_panels(*answers, model.labels, unit, lambda row: valid.texts[row])


PANELS = [classifier_errors, attention]
