"""A parser's scores, its trees as CoNLL-U, and pictures of them."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.conll import CONLLU, NO_TAG, Conll
from lm.data.treebanks import HEADS, RELATIONS, column_named, require_short
from lm.metrics.attachment import score_trees, universal
from lm.problem.panels import Inspected, affordable_rows, attention
from lm.problem.show import compare as compare
from lm.readable import excerpt
from lm.ui.flags import define_label_field
from lm.ui.output import print_json, print_table
from lm.ui.panels import Arc, Diagram, Listing, Panel, Trees, number
from lm.ui.sentences import ConllInput, define_format, given_sentences, print_lines

if TYPE_CHECKING:
    from lm.kinds.parser.model import ParsedSentence, Parser
    from lm.metrics.attachment import Tree

FLAG_GROUP = "For a parser"
LOSS_PER_TOKEN = False
_COLUMNS = ("relation", "precision", "recall", "f1", "support")
_DRAWN, _DRAWN_WORDS = 5, 12
_CHARACTER, _LEVEL = 8, 22  # In pixels.

define_eval = define_compare = define_label_field
define_predict = define_format


def run_eval(model: "Parser", flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, flags.text_field, flags.label_field)
    figures = {"parameters": model.parameters, **dataclasses.asdict(scores)}
    if flags.json:
        print_json(figures)
        return
    classes = figures.pop("classes")
    print_table(figures.items())
    print()
    print_table(((name, *own.values()) for name, own in classes.items()), _COLUMNS)


def run_predict(model: "Parser", flags: FlagValues) -> None:
    """CoNLL that has columns for a tree comes back with one. All else becomes new CoNLL-U."""
    numbers = itertools.count(1)

    def written(trees: Iterable["ParsedSentence"], named: dict[str, str]) -> Iterator[str]:
        for tree in trees:
            if tree.words:  # CoNLL-U has no empty sentence, but it keeps its number.
                yield from (f"# {key} = {value}" for key, value in named.items())
                yield from _as_conllu(tree, next(numbers))
            else:
                next(numbers)

    def filled(part: Conll, trees: list["ParsedSentence"]) -> list[str]:
        heads, relations = column_named(part, HEADS), column_named(part, RELATIONS)
        if heads is None or relations is None:
            return list(written(trees, {}))
        numbered = [list(map(str, tree.heads)) for tree in trees]
        lines = part.with_columns({heads: numbered, relations: [tree.relations for tree in trees]})
        return [*lines, ""] if trees and lines[-1].strip() else lines  # CoNLL-U ends so.

    for given in given_sentences(model, model.tags, flags):
        if isinstance(given, ConllInput):
            for rows in given.first.sentences:
                require_short(rows, f"{given.first.name}, line {rows[0].line}: the sentence")
            given.answer(model, flags, filled)
        elif flags.json:
            for tree in model.predict(given.sentences):
                print_json(given.named | tree._asdict())
        else:
            print_lines(list(written(model.predict(given.sentences), given.named)))


def _as_conllu(tree: "ParsedSentence", id: int) -> list[str]:
    words = [" ".join(word.split()) or NO_TAG for word in tree.words]  # A record's may hold a tab.
    columns = {"id": range(1, len(words) + 1), "form": words, "upos": tree.tags}
    columns |= {"head": tree.heads, "deprel": tree.relations}
    rows = zip(*(columns.get(name, [NO_TAG] * len(words)) for name in CONLLU), strict=True)
    lines = ("\t".join(map(str, row)) for row in rows)
    return [f"# sent_id = {id}", f"# text = {' '.join(words)}", *lines, ""]


def trees(run: Inspected) -> Iterator[Panel]:
    if run.data is None:
        return
    valid = run.data.valid
    valid = valid.select(affordable_rows(run, [len(" ".join(words)) for words in valid.words]))
    true, found = list(zip(valid.heads, valid.tags, strict=True)), run.model.predict(valid.words)
    predicted = [(tree.heads, tree.relations) for tree in found]
    rows = sorted(range(len(valid)), key=lambda row: abs(len(valid.words[row]) - _DRAWN_WORDS))
    yield Trees(
        "Trees",
        "Parses of validation sentences. A red arc is wrong: point at it to see the right one.",
        [_diagram(valid.words[row], predicted[row], true[row]) for row in rows[:_DRAWN]],
    )
    classes = score_trees(true, predicted).classes
    yield Listing(
        "Relations",
        f"An arc is right if its head and its relation are. On {len(valid):,} sentences.",
        _COLUMNS,
        [
            (name, *map(number, dataclasses.astuple(classes[name])))
            for name in sorted(classes, key=lambda name: -classes[name].support)
        ],
    )


def _diagram(words: Sequence[str], predicted: "Tree", true: "Tree") -> Diagram:
    """Each arc passes over the shorter ones that it spans or crosses."""
    (heads, relations), words = predicted, [excerpt(word, 24) for word in words]
    sizes = [sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in word) for word in words]
    widths = _CHARACTER * (np.maximum(sizes, max(map(len, relations), default=0) * 2 // 3) + 3)
    middles, levels = (widths.cumsum() - widths / 2).tolist(), np.zeros(len(words), int)
    arcs = []
    for i in sorted(range(len(words)), key=lambda i: abs(heads[i] - 1 - i) if heads[i] else np.inf):
        head, right = heads[i] - 1 if heads[i] else i, true[0][i]
        gaps = slice(min(head, i), max(head, i)) if heads[i] else slice(None)
        levels[gaps] = level = int(levels[gaps].max()) + 1
        is_wrong = (heads[i], universal(relations[i])) != (right, universal(true[1][i]))
        hint = f"{words[i]}: {true[1][i]}" + (f" of {words[right - 1]}" if right else "")
        start = middles[head] + _CHARACTER * int(np.sign(i - head))
        arcs.append(Arc(start, middles[i], _LEVEL * level, relations[i], is_wrong, hint))
    placed = list(zip(middles, words, strict=True))
    return Diagram(placed, arcs, float(widths.sum()), _LEVEL * int(levels.max()))


PANELS = [trees, attention]
