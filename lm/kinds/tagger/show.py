"""A tagger's scores, and its tags for CoNLL files and plain text."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from absl.flags import FlagValues

from lm.data.words import column_for_tags
from lm.problem.panels import Inspected, affordable_rows, attention, error_panels
from lm.problem.show import compare as compare
from lm.ui.flags import define_label_field
from lm.ui.output import print_json, print_table, print_text
from lm.ui.panels import Panel
from lm.ui.sentences import ConllInput, define_format, given_sentences

if TYPE_CHECKING:
    from lm.kinds.tagger.model import Tagger

FLAG_GROUP = "For a tagger"
LOSS_PER_TOKEN = False
_WORDS_AROUND = 8


define_eval = define_compare = define_label_field


def define_predict(flags: FlagValues) -> None:
    define_eval(flags)
    define_format(flags)


def run_eval(model: "Tagger", flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, flags.text_field, flags.label_field)
    figures = {"parameters": model.parameters, **dataclasses.asdict(scores)}
    if flags.json:
        print_json(figures)
        return
    what = figures.pop("average")
    names = {} if scores.scheme else {n: f"{n} ({what})" for n in ("f1", "precision", "recall")}
    shown = (row for row in figures.items() if not isinstance(row[1], dict) and row[1] != "")
    print_table((names.get(name, name), value) for name, value in shown)
    print()
    print_table(
        ((name, *dataclasses.astuple(own)) for name, own in scores.classes.items()),
        ("entity" if scores.scheme else "tag", "precision", "recall", "f1", "support"),
    )


def run_predict(model: "Tagger", flags: FlagValues) -> None:
    for given in given_sentences(model, model.labels, flags):
        if isinstance(given, ConllInput):
            _tag_conll(model, given, flags)
            continue
        named, sentences = given
        for answer in model.predict(sentences):
            if flags.json:
                print_json(named | answer._asdict())
            else:
                pairs = zip(answer.words, answer.tags, strict=True)
                print_text("\t".join([*named.values(), " ".join(map("/".join, pairs))]))


def _tag_conll(model: "Tagger", given: ConllInput, flags: FlagValues) -> None:
    column = given.first.tag_column(flags.label_field) if flags.label_field else None
    if not (flags.label_field or flags.json):
        column = column_for_tags(given.first, model.labels, model.label_field)
    given.answer(
        model, flags, lambda part, answers: part.with_tags([a.tags for a in answers], column)
    )


def tagger_errors(run: Inspected) -> Iterator[Panel]:
    if run.data is None:
        return
    model, valid = run.model, run.data.valid
    valid = valid.select(affordable_rows(run, [len(" ".join(words)) for words in valid.words]))
    answers, tags = list(model.predict(valid.words)), valid.in_scheme(model.scheme).tags
    places = [(row, i) for row, own in enumerate(tags) for i, tag in enumerate(own) if tag]

    def in_context(index: int) -> str:
        row, i = places[index]
        words = valid.words[row]
        before, after = words[max(i - _WORDS_AROUND, 0) : i], words[i + 1 : i + 1 + _WORDS_AROUND]
        return " ".join([*before, f"[{words[i]}]", *after])

    yield from error_panels(
        [tags[row][i] for row, i in places],
        [answers[row].tags[i] for row, i in places],
        np.array([answers[row].probabilities[i] for row, i in places]),
        model.labels,
        "validation words",
        in_context,
    )


PANELS = [tagger_errors, attention]
