"""A tagger's scores, and its tags for CoNLL files and plain text."""

import dataclasses
import sys
from typing import TYPE_CHECKING

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.flags import text_field
from lm.cli.output import print_json, print_table, print_text
from lm.data.untagged import FORMATS, column_for_tags, read_untagged

FLAG_GROUP = "For a tagger"

if TYPE_CHECKING:
    from lm.inference.kinds.tagger import Tagger


def define_eval(flags: FlagValues) -> None:
    text = "The field or column that holds the labels. Default: as in training."
    absl_flags.DEFINE_string("label_field", None, text, flag_values=flags)


def define_predict(flags: FlagValues) -> None:
    define_eval(flags)
    text = "conll; text, whose punctuation is split off; or words, split at white space alone."
    absl_flags.DEFINE_enum("format", "auto", FORMATS, text, flag_values=flags)


def run_eval(model: "Tagger", flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, flags.text_field, flags.label_field)
    figures = {"parameters": model.parameters, **dataclasses.asdict(scores)}
    if flags.json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if not isinstance(row[1], dict) and row[1] != "")
    print()
    print_table(
        ((name, *dataclasses.astuple(own)) for name, own in scores.classes.items()),
        ("entity" if scores.scheme else "tag", "precision", "recall", "f1", "support"),
    )


def run_predict(model: "Tagger", flags: FlagValues) -> None:
    words = text_field(flags, model.text_field)
    for sentences, file in read_untagged(flags.input, model.labels, words, flags.format):
        answers = model.predict(sentences)
        if flags.json:
            for answer in answers:
                print_json(answer._asdict())
        elif file:
            column = (
                file.tag_column(flags.label_field)
                if flags.label_field
                else column_for_tags(file, model.labels, model.label_field)
            )
            _write(file.with_tags([answer.tags for answer in answers], column))
        else:
            for answer in answers:
                print_text(" ".join(map("/".join, zip(answer.words, answer.tags, strict=True))))


def _write(lines: list[str]) -> None:
    """A file gets each character as it was. A terminal is spared those that would drive it."""
    if sys.stdout.isatty():
        print_text("\n".join(lines))
    else:
        print("\n".join(lines))
