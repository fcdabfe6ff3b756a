"""Sentences with a dependency tree, held in memory."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, Self

from lm.data.formats.conll import NO_TAG, Conll, parse_conll
from lm.data.formats.decoding import open_inputs
from lm.data.formats.fields import Role, Table
from lm.data.formats.files import Source, shown
from lm.data.formats.records import open_records
from lm.data.tagged import WORDS, Tagged, holds_sentences, listed
from lm.errors import UserError, require

LONGEST_SENTENCE = 2000  # In words. Every pair of them gets a score.

HEADS = Role("heads", "the field's name", ("heads head",))
RELATIONS = Role("relations", "label_field", ("relations relation deprels deprel",))
_PARTS_OF_SPEECH = Role("tags", "the field's name", ("upos", "tags tag pos"), needed=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Treebank(Tagged):
    """Its `tags` are the relations of the words to their heads."""

    heads: Sequence[Sequence[int]]  # From 1, and 0 for the root.
    # A parser learns these two beside the tree, and never reads them. "" where there is none.
    parts_of_speech: Sequence[Sequence[str]]
    features: Sequence[Sequence[str]]  # CoNLL-U's XPOS and FEATS together.

    @functools.cached_property
    def digest(self) -> str:
        columns = self.words, self.heads, self.tags, self.parts_of_speech, self.features
        return hashlib.sha256(json.dumps(columns).encode()).hexdigest()

    def select(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        chosen: Any = {name: [getattr(self, name)[row] for row in rows] for name in _Tree._fields}
        return dataclasses.replace(self, **chosen)


class _Tree(NamedTuple):
    words: list[str]
    heads: list[Any]
    tags: list[str]
    parts_of_speech: list[str]
    features: list[str]


def read_treebank(source: Source, text_field: str = "", label_field: str = "") -> Treebank:
    """Reads CoNLL-U, CoNLL-X, or records with lists of `words`, `heads` and `relations`.

    Args:
      source: A file, a folder or a glob.
      text_field: The words' column, by its name or its number from 1. Unset: `form`.
      label_field: Likewise for the relations. Unset: `deprel`.
    """
    trees = []
    for opened in open_inputs(source):
        roles = WORDS.given(text_field), HEADS, RELATIONS.given(label_field), _PARTS_OF_SPEECH
        if holds_sentences(opened, *roles):
            found = _from_records(open_records(opened, *roles))
        else:
            found = _from_conll(parse_conll(list(opened), opened.name), text_field, label_field)
        trees += [_checked(tree, opened.name, lines) for tree, lines in found]
    require(trees, f"{shown(source)} holds no sentences. Give a CoNLL-U file.")
    columns: Any = dict(zip(_Tree._fields, map(list, zip(*trees, strict=True)), strict=True))
    return Treebank(**columns, name=shown(source))


def column_named(file: Conll, role: Role) -> int | None:
    return next((file.names.index(name) for name in role.all_names if name in file.names), None)


def word_in_cycle(heads: Sequence[int]) -> int:
    """The number, from 1, of a word whose heads lead back to it, or 0 if there is none."""
    reached_from = [-1] + [0] * len(heads)
    for start in range(1, len(heads) + 1):
        word = start
        while not reached_from[word]:
            reached_from[word], word = start, heads[word - 1]
        if reached_from[word] == start:
            return word
    return 0


def require_short(words: Sized, place: str) -> None:
    require(
        len(words) <= LONGEST_SENTENCE,
        f"{place} has {len(words):,} words, and a parser takes at most {LONGEST_SENTENCE:,}. Give "
        "one sentence on each line of a text, or a blank line after each in CoNLL.",
    )


def _checked(tree: _Tree, file: str, lines: Sequence[int]) -> _Tree:
    """With its heads as numbers. What is no tree is refused, as by the CoNLL 2018 script."""

    def fault(number: int, cause: str) -> UserError:
        word = tree.words[number - 1][:40]
        return UserError(f"{file}, line {lines[number - 1]}: word {number}, {word!r}, {cause}.")

    require_short(tree.words, f"{file}, line {lines[0]}: the sentence")
    count = len(tree.words)
    for number, head in enumerate(map(str, tree.heads), 1):
        if head in ("", NO_TAG):
            raise fault(number, "has no head. Fill it in, or to parse this file, use lm predict")
        if not (re.fullmatch("[0-9]{1,9}", head) and int(head) <= count):
            wanted = f"Give a word's number, from 1 to {count}, or 0 for the root"
            raise fault(number, f"has the head {head[:20]!r}, which is out of range. {wanted}")
    heads = list(map(int, tree.heads))
    if number := word_in_cycle(heads):
        raise fault(number, "is in a cycle: its heads lead back to it. Mend one of them")
    if heads.count(0) > 1:
        first = heads.index(0) + 1
        cause = f"is a second root, after word {first}. Give it a head, or split the sentence"
        raise fault(heads.index(0, first) + 1, cause)
    return tree._replace(heads=heads, tags=[tag or NO_TAG for tag in tree.tags])


def _from_conll(
    file: Conll, text_field: str, label_field: str
) -> Iterator[tuple[_Tree, list[int]]]:
    heads = column_named(file, HEADS)
    relations = file.tag_column(label_field) if label_field else column_named(file, RELATIONS)
    if heads is None or relations is None:
        raise UserError(
            f"{file.name}, line {file.sentences[0][0].line}: these {len(file.names)} columns hold "
            "no tree that can be found. Give CoNLL-U's ten, or name them in a first line such as "
            "`# global.columns = ID FORM HEAD DEPREL`."
        )
    words, tags = file.word_column(text_field), column_named(file, _PARTS_OF_SPEECH)
    finer = [file.names.index(name) for name in ("xpos", "feats") if name in file.names]
    for rows in file.sentences:
        columns = [list(column) for column in zip(*(row.cells for row in rows), strict=True)]
        parts, features = (
            ["|".join(row.cells[i] for i in own if row.cells[i] != NO_TAG) for row in rows]
            for own in ([] if tags is None else [tags], finer)
        )
        tree = _Tree(columns[words], columns[heads], columns[relations], parts, features)
        yield tree, [row.line for row in rows]


def _from_records(table: Table) -> Iterator[tuple[_Tree, list[int]]]:
    table.ahead()
    fields = table.resolve()

    for record in table:

        def column(field: str, record: Any = record) -> list[str]:
            found, names = listed(record.fields.get(field)), table.declared.get(field, ())
            values: list[Any] = table.text(record, field).split() if found is None else found
            return [names[x] if x in range(len(names)) else str(x) for x in values]

        words, heads, relations = map(column, fields[:3])
        tags = column(fields[3]) if fields[3] else [""] * len(words)
        require(
            len(words) == len(heads) == len(relations) == len(tags),
            f"{table.name}, line {record.line}: {len(words)} words, {len(heads)} heads, "
            f"{len(relations)} relations and {len(tags)} tags. Give one of each for every word.",
        )
        if words:
            tags = ["" if tag == NO_TAG else tag for tag in tags]
            yield _Tree(words, heads, relations, tags, [""] * len(words)), [record.line] * len(tags)
