"""`lm predict` for a model of words: the sentences of `--input`, and CoNLL written back."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from absl.flags import FlagValues

from lm.data.formats.conll import Conll, parse_conll, whole_sentences
from lm.data.formats.decoding import open_inputs
from lm.data.tagged import WORDS
from lm.data.words import FORMATS, is_conll, read_sentences
from lm.ui.flags import define, text_field
from lm.ui.output import arriving_batches, print_json, print_text

WORDS_AT_ONCE = 100_000


class TextInput(NamedTuple):
    """Some sentences from a file's lines or records."""

    named: dict[str, str]  # Has `file`, if it is one of several.
    sentences: list[list[str]]


class ConllInput(NamedTuple):
    """A CoNLL file that is being read. Its first part settles its columns."""

    named: dict[str, str]
    first: Conll
    rest: Iterable[list[str]]

    def answer(
        self, model: Any, flags: FlagValues, filled: Callable[[Conll, list[Any]], list[str]]
    ) -> None:
        """Prints the predictions as JSON, or else each part's lines, `filled` with them."""
        field = text_field(flags, model.text_field) if len(self.first.names) > 1 else ""
        words = self.first.word_column(field)
        heading = [f"# file = {name}" for name in self.named.values()]
        for part in itertools.accumulate(self.rest, Conll.read, initial=self.first):
            answers = list(model.predict(part.cells(words)))
            if flags.json:
                for answer in answers:
                    print_json(self.named | answer._asdict())
                continue
            lines = filled(part, answers)
            start = int(bool(lines) and "global.columns" in lines[0])  # That line must come first.
            # The next file is a new sentence.
            end = [""] if self.named and lines and lines[-1].strip() else []
            print_lines([*lines[:start], *heading, *lines[start:], *end])
            heading = []


def define_format(flags: FlagValues) -> None:
    text = "conll; text, whose punctuation is split off; or words, split at white space alone."
    define(flags, "format", "auto", text, choices=FORMATS)


def given_sentences(
    model: Any, labels: Collection[str], flags: FlagValues
) -> Iterator[TextInput | ConllInput]:
    """As they arrive. The model's `labels` help to tell columns from short lines."""
    words = WORDS.given(flags.text_field, model.text_field)
    for opened in open_inputs(flags.input):
        named = {"file": opened.name} if opened.file.gathered else {}
        if flags.format == "conll" or (flags.format == "auto" and is_conll(opened, labels, words)):
            blocks = arriving_batches(whole_sentences(opened), flags.input, WORDS_AT_ONCE, len)
            parts = ([line for sentence in batch for line in sentence] for batch in blocks)
            yield ConllInput(named, parse_conll(next(parts, []), opened.name), parts)
            continue
        sentences = read_sentences(opened, words, flags.format, model.unit)
        for batch in arriving_batches(sentences, flags.input, WORDS_AT_ONCE, lambda s: len(s) + 1):
            yield TextInput(named, batch)


def print_lines(lines: list[str]) -> None:
    """A file gets each character as it was. A terminal is spared those that would drive it."""
    (print_text if sys.stdout.isatty() else print)("".join(f"{line}\n" for line in lines), end="")
