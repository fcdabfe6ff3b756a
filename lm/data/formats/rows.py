"""The rows of a labelled file: a table, JSON Lines, `label ||| text` or fastText's format."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from etils import epath

from lm.data.formats import records
from lm.data.formats.columns import Columns, columns_of
from lm.data.formats.decoding import read_text, split_lines
from lm.data.formats.files import shown
from lm.data.formats.label_columns import (
    LABEL_NAMES,
    TEXT_NAMES,
    Fields,
    find_text_and_label,
    require_found,
)
from lm.data.formats.records import Record
from lm.data.formats.tables import field_key, read_table
from lm.data.formats.texts import LIKE_A_NAME, as_text, empty, peek_for_json
from lm.data.labels import clean_label
from lm.errors import UserError, require

_BARS, _MARK = "|||", "__label__"
_MARKED = re.compile(rf"(?<!\S){_MARK}(\S*)")
_SAMPLE_LINES = 100

Read = Callable[[Collection[str]], Iterable[tuple[int, Mapping[str, Any]]]]

_clean_label = functools.lru_cache(4096, typed=True)(clean_label)


class Example(NamedTuple):
    line: int
    text: str
    label: str  # Empty if there is none, or none was asked for.
    fields: Mapping[str, Any] | None = None  # All of a record's.


class Examples(NamedTuple):
    rows: list[Example]
    fields: Fields = Fields()  # As found. Empty for a file that has none.


def read_rows(path: epath.Path | None, asked: Fields, usual: Fields, labelled: bool) -> Examples:
    """The rows of a file, or with None of standard input.

    Unless they must be `labelled`, plain text will do, and its blank lines are rows too.
    """
    name = shown(path)
    if path is not None and records.file_format(path) != "text":
        kind = records.file_format(path)
        read = functools.partial(records.read_records, path)
        return _from_records(read, kind, name, asked, usual, labelled)
    is_json, blocks = peek_for_json(read_text(path))
    lines = [line.lstrip("\ufeff") for line in split_lines(blocks, name)]
    sample = [line for line in lines[:_SAMPLE_LINES] if line.strip()]
    if not any(map(str.strip, lines)):
        raise empty(name)
    if is_json:
        parsed = list(records.parse_json_lines(lines, name))
        return _from_records(lambda _: parsed, "jsonl", name, asked, usual, labelled)
    for sign, split in ((_MARK, _split_marks), (_BARS, _split_bars)):
        if 2 * sum(sign in line for line in sample) > len(sample):
            return Examples(list(_from_lines(lines, split, name, labelled)))
    # Excel saves a table with tabs as .txt. Without a name for its text, it could be prose.
    has_table = labelled or _names_a_column(sample, asked.text or usual.text)
    if path is not None and has_table and any("\t" in line for line in sample):
        table = functools.partial(read_table, path, "\t")
        return _from_records(table, "tsv", name, asked, usual, labelled)
    require(
        not labelled,
        f"{name}, line 1: found no labels. Write each line as 'label ||| text' or as "
        "'__label__NAME text', or give a .csv, .tsv, .jsonl or .parquet file.",
    )
    return Examples([Example(number, line, "") for number, line in enumerate(lines, 1)])


def _names_a_column(sample: list[str], text_field: str) -> bool:
    rows = [line.split("\t") for line in sample[:5] if "\t" in line]
    cells = {field_key(cell) for row in rows for cell in row} - {""}
    return text_field.isdecimal() or not cells.isdisjoint([field_key(text_field), *TEXT_NAMES])


def _split_bars(line: str) -> tuple[list[str], str]:
    label, bars, text = line.partition(_BARS)
    return ([label], text.strip()) if bars else ([], line)


def _split_marks(line: str) -> tuple[list[str], str]:
    return _MARKED.findall(line), _MARKED.sub("", line).strip()


def _from_lines(
    lines: list[str], split: Callable[[str], tuple[list[str], str]], name: str, labelled: bool
) -> Iterator[Example]:
    for number, line in enumerate(lines, 1):
        labels, text = split(line)
        if not labelled:
            yield Example(number, text, "")
        elif line.strip():
            yield Example(number, text, _one_label(labels, name, number))


def _from_records(
    read: Read, kind: str, name: str, asked: Fields, usual: Fields, labelled: bool
) -> Examples:
    found, columns, (text, label) = _find_columns(read, kind, name, asked, usual)
    require_found(columns, text, "text", asked.text or usual.text)
    if labelled:
        require_found(columns, label, "label", asked.label or usual.label)
        require(text != label, f"{name}: the text and the label cannot both be the field {text!r}.")
    label = label if labelled else ""
    rows = [
        Example(record.line, _text(record, text, name), _label(record, label, name), record.fields)
        for record in found
        # Files that were joined repeat their header.
        if not (record.fields and all(key == value for key, value in record.fields.items()))
    ]
    return Examples(rows, Fields(text, label))


def _find_columns(
    read: Read, kind: str, name: str, asked: Fields, usual: Fields
) -> tuple[list[Record], Columns, Fields]:
    """Numbers for fields mean that a table has no header, and then it is read again as such."""
    named = Fields() if usual.text.isdecimal() else usual
    wanted = list(filter(None, asked))
    if kind == "parquet":
        wanted = wanted if all(asked) else []  # Any other column would be left unread.
    elif not wanted:
        wanted = [*TEXT_NAMES, *LABEL_NAMES, *filter(None, named)]
    found = list(map(Record._make, read(wanted)))
    if not found:
        raise empty(name)
    columns = Columns(found, name)
    text, label = fields = find_text_and_label(columns, asked, named)
    if kind not in ("csv", "tsv") or any(asked) or text.casefold() in map(str.casefold, wanted):
        return found, columns, fields
    if text and _header_is_a_row(found, label):
        numbers = (str(list(found[0].fields).index(field) + 1) for field in fields)
        return _find_columns(read, kind, name, Fields(*numbers), named)
    if not label and named != usual:
        return _find_columns(read, kind, name, Fields(usual.text), named)
    # With no labels to tell by, a sentence in place of a name may be the first row.
    return found, columns, fields if label or LIKE_A_NAME.fullmatch(text) else Fields()


def _header_is_a_row(found: list[Record], label: str) -> bool:
    """So it is if what seemed the name of the labels is itself a label."""
    is_usual = label.casefold() in LABEL_NAMES
    values = (_clean_label(record.fields[label]) for record in found)
    return bool(label) and not is_usual and clean_label(label) in values


def _text(record: Record, field: str, name: str) -> str:
    if field not in record.fields:
        raise columns_of(record, name).doubt(f"there is no text in a field {field!r}")
    return as_text(
        record.fields[field], f"{name}, line {record.line}, field {field!r}", clean_label
    )


def _label(record: Record, field: str, name: str) -> str:
    value = record.fields.get(field) if field else None
    return _one_label(value if isinstance(value, list) else [value], name, record.line)


def _one_label(values: list[Any], name: str, line: int) -> str:
    if len(values) > 1 or (values and isinstance(values[0], list | dict)):
        raise UserError(
            f"{name}, line {line}: the row has several labels, {str(values)[:80]}, and a "
            "classifier gives one. Keep one, or train a classifier for each."
        )
    return _clean_label(values[0]) if values else ""
