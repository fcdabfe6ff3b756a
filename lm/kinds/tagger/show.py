"""A tagger's scores, and its tags for CoNLL files and plain text."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.conll import Conll, parse_conll, whole_sentences
from lm.data.formats.decoding import Input, open_inputs
from lm.data.tagged import WORDS
from lm.kinds.tagger.inputs import FORMATS, column_for_tags, is_conll, read_sentences
from lm.problem.panels import Inspected, affordable_rows, attention, error_panels
from lm.problem.show import compare as compare
from lm.ui.flags import define, define_label_field, text_field
from lm.ui.output import arriving_batches, print_json, print_table, print_text
from lm.ui.panels import Panel

if TYPE_CHECKING:
    from lm.kinds.tagger.model import Tagger

FLAG_GROUP = "For a tagger"
LOSS_PER_TOKEN = False
_WORDS_AROUND = 8
_WORDS_AT_ONCE = 100_000


define_eval = define_compare = define_label_field


def define_predict(flags: FlagValues) -> None:
    define_eval(flags)
    text = "conll; text, whose punctuation is split off; or words, split at white space alone."
    define(flags, "format", "auto", text, choices=FORMATS)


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
    words = WORDS.given(flags.text_field, model.text_field)
    for opened in open_inputs(flags.input):
        is_open = flags.format == "auto"
        if flags.format == "conll" or (is_open and is_conll(opened, model.labels, words)):
            _tag_conll(model, opened, flags)
            continue
        named = {"file": opened.name} if opened.file.gathered else {}
        sentences = read_sentences(opened, words, flags.format, model.unit)
        for batch in arriving_batches(sentences, flags.input, _WORDS_AT_ONCE, lambda s: len(s) + 1):
            for answer in model.predict(batch):
                if flags.json:
                    print_json(named | answer._asdict())
                else:
                    pairs = zip(answer.words, answer.tags, strict=True)
                    print_text("\t".join([*named.values(), " ".join(map("/".join, pairs))]))


def _tag_conll(model: "Tagger", opened: Input, flags: FlagValues) -> None:
    """The first part of the file settles its columns."""
    batches = arriving_batches(whole_sentences(opened), flags.input, _WORDS_AT_ONCE, len)
    parts = ([line for sentence in batch for line in sentence] for batch in batches)
    first = parse_conll(next(parts, []), opened.name)
    words = first.word_column(text_field(flags, model.text_field) if len(first.names) > 1 else "")
    column = first.tag_column(flags.label_field) if flags.label_field else None
    if not (flags.label_field or flags.json):
        column = column_for_tags(first, model.labels, model.label_field)
    named = {"file": opened.name} if opened.file.gathered else {}
    heading = [f"# file = {name}" for name in named.values()]
    for part in itertools.accumulate(parts, Conll.read, initial=first):
        answers = model.predict(part.cells(words))
        if flags.json:
            for answer in answers:
                print_json(named | answer._asdict())
        else:
            lines = part.with_tags([answer.tags for answer in answers], column)
            start = int("global.columns" in lines[0])  # That line must come first.
            end = [""] if named and lines[-1].strip() else []  # The next file is a new sentence.
            _write([*lines[:start], *heading, *lines[start:], *end])
            heading = []


def _write(lines: list[str]) -> None:
    """A file gets each character as it was. A terminal is spared those that would drive it."""
    if sys.stdout.isatty():
        print_text("\n".join(lines))
    else:
        print("\n".join(lines))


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
