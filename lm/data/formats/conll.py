"""CoNLL-U and column CoNLL: a word to a line, and a blank line after each sentence."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lm.data.formats.compression import plain_name
from lm.errors import UserError, require
from lm.metrics.entities import OUTSIDE, marks_entities, split_tag

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
NO_TAG = "_"
_WORD_NAMES = ("form", "word", "words", "token", "tokens", "text")
_TAG_NAMES = ("upos", "xpos", "tag", "tags", "label", "labels", "ner", "ner_tags", "pos", "chunk")

_PHRASES = {"NP", "VP", "PP", "NC", "VC", "PC"}  # CoNLL-2003 has such chunks beside its entities.
_SPACES = re.compile("[ \t]+")  # A no-break space belongs to its word.
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.+)")
_METADATA = re.compile(r"# [\w.-]+( id)? = ")
_REMARK = re.compile(r"#+(\s|$|[\w.]+=)")  # But a `#` alone is also a word.
_QUOTED = re.compile(r'"([^"]|"")+"')
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # The ids of a multiword token and of an empty node.


class WordLine(NamedTuple):
    line: int  # From 1.
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Conll:
    """Lines of a file, and which are words. A column's index is from 0, and its number from 1."""

    name: str
    names: Sequence[str]  # Of the columns: CoNLL-U's, those that the file gives, or their numbers.
    tabs: bool
    is_conllu: bool  # Or CoNLL-U Plus.
    lines: Sequence[str] = ()
    first_line: int = 1
    sentences: Sequence[Sequence[WordLine]] = ()
    header: WordLine | None = None

    def read(self, lines: Sequence[str]) -> "Conll":
        """The file's next `lines`, which hold whole sentences."""
        first = self.first_line + len(self.lines)
        sentences = list(self._sentences(lines, first))
        return dataclasses.replace(
            self, lines=lines, first_line=first, sentences=sentences, header=None
        )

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

    def tag_column(self, field: str = "", labels: Collection[str] = (), nested: bool = True) -> int:
        """By default CoNLL-U's `upos`, the last that a header names as tags, or the last.

        Of `nested` entities it is the outer ones. A model's `labels` can settle any other doubt.
        """
        if field:
            return self._column(field, "label_field")
        if self.names == CONLLU:
            return CONLLU.index("upos")
        others = [i for i, name in enumerate(self.names) if name != "id"]
        named = [i for i in others if self.names[i] in _TAG_NAMES]
        usual = self.names.index("upos") if self.is_conllu and "upos" in self.names else None
        usual = max(named or others, default=0) if usual is None else usual
        values = {i: {tag for tags in self.cells(i) for tag in tags} - {NO_TAG} for i in others}
        if not (nested and (self.is_conllu or (not named and marks_entities(values[usual])))):
            return usual
        kinds = {i: _kinds(values[i]) for i in set(others) - {self.word_column(), usual}}
        rivals = sorted([usual, *(i for i in kinds if kinds[i] and not kinds[i] & _PHRASES)])
        rivals = [i for i in rivals if values[i] & set(labels) - {OUTSIDE}] or rivals
        if all(self._nests(inner, rivals[0], values) for inner in rivals[1:]):
            return rivals[0]
        listed = (f"{self.names[i]} ({', '.join(sorted(values[i])[:3])})" for i in rivals)
        raise UserError(
            f"{self.name}, line {self.sentences[0][0].line}: the tags may be in the column "
            f"{' or '.join(listed)}. Set label_field to one of them."
        )

    def with_tags(self, tags: Sequence[Sequence[str]], column: int | None) -> list[str]:
        """The lines with `tags` in `column`, or for None in a new last one. The rest is intact."""
        lines = list(self.lines)
        for sentence, own in zip(self.sentences, tags, strict=True):
            for row, tag in zip(sentence, own, strict=True):
                index = row.line - self.first_line
                lines[index] = self._set(lines[index], column, tag)
        if self.header and column is None:
            lines[self.header.line - 1] = self._set(lines[self.header.line - 1], None, "predicted")
        elif column is None and self.first_line == 1 and _DECLARATION.match(lines[0]):
            lines[0] += " LM:PREDICTED"
        return lines

    def with_columns(self, values: Mapping[int, Sequence[Sequence[str]]]) -> list[str]:
        """The lines with each sentence's `values` in those columns."""
        file = self
        for column, own in values.items():
            file = dataclasses.replace(file, lines=file.with_tags(own, column))
        return list(file.lines)

    def _nests(self, inner: int, outer: int, values: dict[int, set[str]]) -> bool:
        """Whether one column's entities lie within another's, and are of the same sort."""
        kinds = _kinds(values[inner])
        return (not kinds or bool(kinds & _kinds(values[outer]))) and all(
            split_tag(row.cells[outer])[0] != OUTSIDE
            or row.cells[inner] == NO_TAG
            or split_tag(row.cells[inner])[0] == OUTSIDE
            for rows in self.sentences
            for row in rows
        )

    def _set(self, line: str, column: int | None, tag: str) -> str:
        if column is None:
            return line.rstrip(" \t") + ("\t" if self.tabs or len(self.names) == 1 else " ") + tag
        if self.tabs:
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

    def _sentences(self, lines: Sequence[str], first: int) -> Iterator[list[WordLine]]:
        rows: list[WordLine] = []
        width, is_table = len(self.names), plain_name(self.name).lower().endswith(".tsv")
        has_ids = self.is_conllu and "id" in self.names
        begin_with_ids = (has_ids and self.names[0] == "id") or (
            width > 2 and all(re.match(r"[\d#]|\s*$", line) for line in lines)
        )
        for number, line in enumerate([*lines, ""], first):
            cells = _cut(line, self.tabs)
            if not any(cells) or line.startswith("-DOCSTART-"):
                yield from [rows] if rows else []
                rows = []
            elif line[0] == "#" and (begin_with_ids or self._is_comment(line, bool(rows))):
                continue
            elif len(cells) != width or not all(cells[:2]):
                filled = len(cells) if len(cells) != width else sum(map(bool, cells))
                raise UserError(
                    f"{self.name}, line {number}: {filled} column{'s' * (filled != 1)}, where "
                    f"{'CoNLL-U has' if self.is_conllu else 'most lines have'} {width}, with "
                    f"{'tabs' if self.tabs or self.is_conllu else 'spaces'} between them. Mend the "
                    f"line{'.' if width > 1 else ', or if commas part columns, save it with tabs.'}"
                )
            elif not has_ids:
                rows.append(WordLine(number, list(map(_unquoted, cells)) if is_table else cells))
            elif not _NOT_A_WORD.fullmatch(id := cells[self.names.index("id")]):
                require(
                    id == str(len(rows) + 1),
                    f"{self.name}, line {number}: word {len(rows) + 1} of a sentence has the id "
                    f"{id[:20]!r}. Mend it, or put a blank line before a new sentence.",
                )
                rows.append(WordLine(number, cells))

    def _is_comment(self, line: str, is_in_sentence: bool) -> bool:
        """As a word, the line would have to fit the columns."""
        cells = _cut(line, self.tabs)
        if is_in_sentence:
            return cells[0].startswith("# ")
        is_prose = any(" " in cell or "://" in cell for cell in cells)
        fits = len(cells) == len(self.names) and not is_prose
        is_remark = _REMARK.match(line) or (self.tabs and len(cells) > len(self.names))
        is_remark = is_remark or " " in cells[-1]
        return bool(_METADATA.match(line) or (is_remark and not fits))


def whole_sentences(lines: Iterable[str]) -> Iterator[list[str]]:
    """The lines, cut after the blank one that ends each sentence."""
    block, has_words = [], False
    for line in lines:
        block.append(line)
        if has_words and not line.strip():
            yield block
            block, has_words = [], False
        has_words |= bool(line.strip()) and not line.startswith(("#", "-DOCSTART-"))
    yield from [block] if block else []


def parse_conll(lines: Sequence[str], name: str) -> Conll:
    """Columns are cut at tabs if most lines have one, and otherwise at spaces."""
    no_words = f"{name} holds no words. Give a CoNLL file, with one word on each line."
    filled = [line for line in lines if line.strip(" \t") and not line.startswith("-DOCSTART-")]
    candidates = [line for line in filled if line[0] != "#"] or filled
    require(candidates, no_words)
    tabs = 2 * sum("\t" in line.rstrip(" \t") for line in candidates) >= len(candidates)
    cut = [_cut(line, tabs) for line in candidates]
    width = collections.Counter(map(len, cut)).most_common(1)[0][0]
    if declared := _DECLARATION.match(filled[0]):
        file = Conll(name, tuple(declared[1].lower().split()), tabs, is_conllu=True)
    elif plain_name(name).lower().endswith(".conllu") or (
        width == len(CONLLU) and all(cells[0][:1].isdecimal() for cells in cut[:100])
    ):
        file = Conll(name, CONLLU, tabs, is_conllu=True)
    else:
        file = Conll(name, [str(n + 1) for n in range(width)], tabs, is_conllu=False)
    file = file.read(lines)
    require(file.sentences, no_words)
    (top, *rest), *others = file.sentences
    titles = [cell.lower() for cell in top.cells]
    if file.is_conllu or not (set(titles) & set(_WORD_NAMES) and set(titles) & set(_TAG_NAMES)):
        return file
    require(rest or others, f"{name} holds a header and no words. Give a file that has some.")
    sentences = [rest, *others] if rest else others
    return dataclasses.replace(file, names=titles, sentences=sentences, header=top)


def _cut(line: str, tabs: bool) -> list[str]:
    if tabs:
        return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
    return _SPACES.split(line.strip(" \t"))


def _unquoted(cell: str) -> str:
    """A spreadsheet saves the word `"` as four of them. One by itself is left as it is."""
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _kinds(tags: set[str]) -> set[str]:
    """Those of the entities that these tags mark, if they do."""
    return {split_tag(tag)[1] for tag in tags} - {""} if marks_entities(tags) else set()


def _numbered(sentences: Sequence[Sequence[WordLine]]) -> bool:
    return all(
        row.cells[0] == str(number)
        for rows in sentences
        for number, row in enumerate(rows, int(rows[0].cells[0] != "0"))
    )
