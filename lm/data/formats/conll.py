"""CoNLL-U and column CoNLL: a word to a line, and a blank line after each sentence."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lm.data.formats.compression import plain_name
from lm.data.formats.decoding import read_lines
from lm.data.formats.files import Source, find_inputs, shown
from lm.errors import UserError, require

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
NO_TAG = "_"

_WORD_NAMES = ("form", "word", "words", "token", "tokens", "text")
_TAG_NAMES = ("upos", "xpos", "tag", "tags", "label", "labels", "ner", "ner_tags", "pos", "chunk")
_SPACES = re.compile("[ \t]+")  # A no-break space belongs to its word.
# A `#` alone is also a word, so this is a comment only where it does not fit the columns.
_REMARK = re.compile(r"#+( [^\t]*)?\t*")
_METADATA = re.compile(r"# [\w.-]+( id)? = [^\t]*\t*")
_QUOTED = re.compile(r'"([^"]|"")+"')
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # The ids of a multiword token and of an empty node.


class WordLine(NamedTuple):
    line: int  # From 1.
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Conll:
    """A file's lines, and which are words. A column's index is from 0, and its number from 1."""

    name: str
    lines: Sequence[str]
    sentences: Sequence[Sequence[WordLine]]
    names: Sequence[str]  # Of the columns: CoNLL-U's, a header's, or their numbers.
    separator: str
    header: WordLine | None = None

    def words(self, field: str = "") -> list[list[str]]:
        return self.cells(self.word_column(field))

    def cells(self, column: int) -> list[list[str]]:
        return [[row.cells[column] for row in sentence] for sentence in self.sentences]

    def word_column(self, field: str = "") -> int:
        """By default the first, or the second if the first numbers the words."""
        if field:
            return self._column(field, "text_field")
        named = [self.names.index(name) for name in _WORD_NAMES if name in self.names]
        return named[0] if named else int(len(self.names) > 2 and _numbered(self.sentences))

    def tag_column(self, field: str = "") -> int:
        """By default CoNLL-U's `upos`, the last that a header names as tags, or the last."""
        if field:
            return self._column(field, "label_field")
        named = [index for index, name in enumerate(self.names) if name in _TAG_NAMES]
        return named[0] if self.names == CONLLU else max(named, default=len(self.names) - 1)

    def with_tags(self, tags: Sequence[Sequence[str]], column: int | None) -> list[str]:
        """The lines with `tags` in `column`, or for None in a new last one. The rest is intact."""
        lines = list(self.lines)
        for sentence, own in zip(self.sentences, tags, strict=True):
            for row, tag in zip(sentence, own, strict=True):
                lines[row.line - 1] = self._set(lines[row.line - 1], column, tag)
        if self.header and column is None:
            lines[self.header.line - 1] = self._set(lines[self.header.line - 1], None, "predicted")
        return lines

    def _set(self, line: str, column: int | None, tag: str) -> str:
        if column is None:
            return line.rstrip(" \t") + self.separator + tag
        if self.separator == "\t":
            cells = line.split("\t")
            return "\t".join([*cells[:column], tag, *cells[column + 1 :]])
        start, stop = list(re.finditer("[^ \t]+", line))[column].span()
        return line[:start] + tag + line[stop:]

    def _column(self, field: str, setting: str) -> int:
        wanted = str(field).strip().lower()
        if wanted in self.names:
            return self.names.index(wanted)
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return int(wanted) - 1
        first = self.sentences[0][0]
        listed = ", ".join(
            f"{n} ({c[:20]!r})" for n, c in zip(self.names, first.cells, strict=True)
        )
        raise UserError(
            f"{self.name} has no column {field!r}. Its columns, with their values in line "
            f"{first.line}, are: {listed}. Set {setting} to one of them."
        )


def read_files(source: Source) -> Iterator[tuple[list[str], str]]:
    """The lines and the name of each file. "-" is standard input."""
    return ((list(read_lines(path)), shown(path)) for path in find_inputs(source))


def parse_conll(lines: Sequence[str], name: str) -> Conll:
    """Columns are cut at tabs if most lines have one, and otherwise at spaces."""
    candidates = [line for line in lines if line.strip(" \t") and not _is_aside(line)]
    require(candidates, f"{name} holds no words. Give a CoNLL file, with one word on each line.")
    tabs = 2 * sum("\t" in line.rstrip(" \t") for line in candidates) >= len(candidates)
    cut = [_cut(line, tabs) for line in candidates]
    width = collections.Counter(map(len, cut)).most_common(1)[0][0]
    is_conllu = plain_name(name).lower().endswith(".conllu") or (
        width == len(CONLLU) and all(re.match(r"[\d#]", cells[0]) for cells in cut[:100])
    )
    width = len(CONLLU) if is_conllu else width
    sentences = list(_sentences(lines, name, tabs, width, is_conllu))
    require(sentences, f"{name} holds no words. Give a CoNLL file, with one word on each line.")
    names: Sequence[str] = CONLLU if is_conllu else [str(n + 1) for n in range(width)]
    header, titles = None, [cell.lower() for cell in sentences[0][0].cells]
    if set(titles) & set(_WORD_NAMES) and set(titles) & set(_TAG_NAMES) and not is_conllu:
        header, names = sentences[0].pop(0), titles
        sentences = list(filter(None, sentences))
        require(sentences, f"{name} holds a header and no words. Give a file that has some.")
    return Conll(name, lines, sentences, names, "\t" if tabs or width == 1 else " ", header)


def _sentences(
    lines: Sequence[str], name: str, tabs: bool, width: int, is_conllu: bool
) -> Iterator[list[WordLine]]:
    rows: list[WordLine] = []
    is_table = plain_name(name).lower().endswith(".tsv")
    for number, line in enumerate([*lines, ""], 1):
        cells = _cut(line, tabs)
        is_comment = _METADATA.fullmatch(line) or (_is_aside(line) and len(cells) != width)
        if not any(cells) or line.startswith("-DOCSTART-"):
            yield from [rows] if rows else []
            rows = []
        elif line.startswith("#") if is_conllu else is_comment and not rows:
            continue
        elif len(cells) != width or not all(cells[:2]):
            filled = len(cells) if len(cells) != width else sum(map(bool, cells))
            raise UserError(
                f"{name}, line {number}: {filled} column{'s' * (filled != 1)}, where "
                f"{'CoNLL-U has' if is_conllu else 'most lines have'} {width}, with "
                f"{'tabs' if tabs or is_conllu else 'spaces'} between them. Mend the line"
                f"{'.' if width > 1 else ', or if commas part the columns, save it with tabs.'}"
            )
        elif not is_conllu:
            rows.append(WordLine(number, list(map(_unquoted, cells)) if is_table else cells))
        elif not _NOT_A_WORD.fullmatch(cells[0]):
            require(
                cells[0] == str(len(rows) + 1),
                f"{name}, line {number}: word {len(rows) + 1} of a sentence has the id "
                f"{cells[0][:20]!r}. Mend it, or put a blank line before a new sentence.",
            )
            rows.append(WordLine(number, cells))


def _cut(line: str, tabs: bool) -> list[str]:
    if tabs:
        return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
    return _SPACES.split(line.strip(" \t"))


def _unquoted(cell: str) -> str:
    """A spreadsheet saves the word `"` as four of them. One by itself is left as it is."""
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _is_aside(line: str) -> bool:
    return line.startswith("-DOCSTART-") or bool(_REMARK.fullmatch(line) or _METADATA.match(line))


def _numbered(sentences: Sequence[Sequence[WordLine]]) -> bool:
    return all(
        row.cells[0] == str(number)
        for rows in sentences
        for number, row in enumerate(rows, int(rows[0].cells[0] != "0"))
    )
