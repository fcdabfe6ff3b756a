"""Finds the source and the target in the lines or records of one file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from lm.data.formats import records
from lm.data.formats.columns import columns_of
from lm.data.formats.decoding import read_text, split_lines
from lm.data.formats.files import shown
from lm.data.formats.records import Record, find_field
from lm.data.formats.tables import field_key, read_table
from lm.data.formats.texts import as_text, empty, peek_for_json
from lm.errors import UserError, require, warn_once

Fields = tuple[str, str]
NumberedPair = tuple[str, str, int]  # The source, the target and their line.

SOURCE_NAMES = ("source", "src", "input", "prompt", "article", "document", "text")
TARGET_NAMES = (
    *("target", "tgt", "trg", "output", "response", "completion"),
    *("summary", "highlights", "translation", "reference"),
)

_SAMPLE = 100
_LIKE_A_NAME = re.compile(r"[^\W\d][\w-]{0,30}")
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][A-Z]{2})?")


def read_pair_records(
    path: epath.Path | None, text_field: str, label_field: str | None
) -> tuple[list[NumberedPair], Fields]:
    """The rows of a file or of standard input, and the names of their fields, if they have any.

    If `label_field` is None no targets are needed, and a line of plain text is a source.
    """
    name, asked = shown(path), (text_field, label_field or "")
    kind = "text" if path is None else records.file_format(path)
    if path is not None and kind in ("csv", "tsv"):
        found = _table(path, "," if kind == "csv" else "\t", asked)
    elif path is not None and kind != "text":
        found = list(map(_flattened, records.read_records(path)))
    else:
        is_json, blocks = peek_for_json(read_text(path))
        lines = list(split_lines(blocks, name))
        if is_json and (text_field or label_field is not None):
            found = list(map(_flattened, records.parse_json_lines(lines, name)))
        elif label_field is None:
            return [(line, "", number) for number, line in enumerate(lines, 1)], ("", "")
        elif 2 * sum("\t" in line for line in lines) > len(lines):  # As Excel saves a .txt.
            found = _table(path, "\t", asked) if path else _piped_table(lines)
        else:
            raise UserError(
                f"{name} holds no targets. Give a file of them (--targets, or in a config "
                "data.train_targets and data.valid_targets), or pairs as .tsv, .csv or .jsonl."
            )
    if not found:
        raise empty(name)
    source, target = _choose(found[:_SAMPLE], name, text_field, label_field)
    rows = [
        (_text(record, source, name), _text(record, target, name) if target else "", record.line)
        for record in found
    ]
    return rows, ("", "") if source.isdecimal() else (source, target)


def _table(path: epath.Path, delimiter: str, asked: Fields) -> list[Record]:
    def read(wanted: Iterable[str]) -> list[Record]:
        return list(map(Record._make, read_table(path, delimiter, list(wanted))))

    if any(asked):
        return read(filter(None, asked))
    rows, usual = read(["1"]), SOURCE_NAMES + TARGET_NAMES
    whole = [row for row in rows[:_SAMPLE] if len(_names(row)) > 1]  # A title has one cell.
    if any(len(_names(row) & set(usual)) > 1 for row in whole[:5]):
        return read(usual)
    return read(_names(whole[0])) if whole and _is_header(whole[0], whole[1:]) else rows


def _piped_table(lines: list[str]) -> list[Record]:
    found = []
    for number, line in enumerate(lines, 1):
        source, _, target = line.partition("\t")
        require(
            "\t" not in target,
            f"{shown(None)}, line {number}: a pair has one tab. Remove the rest.",
        )
        found.append(Record(number, {"1": source, "2": target}))
    return found


def _names(row: Record) -> set[str]:
    return set(map(field_key, row.fields.values())) - {""}


def _is_header(first: Record, others: list[Record]) -> bool:
    """Single words above sentences are one. Above single words, only language codes are."""

    def all_are(pattern: re.Pattern[str], row: Record) -> bool:
        return all(pattern.fullmatch(cell.strip()) for cell in row.fields.values() if cell)

    words = sum(all_are(_LIKE_A_NAME, row) for row in others)
    is_alone = all_are(_LIKE_A_NAME, first) and 10 * words <= len(others)
    return bool(others) and (is_alone or all_are(_LANGUAGE_CODE, first))


def _flattened(record: Record) -> Record:
    """Hugging Face's data sets nest the two sides: `{"translation": {"de": ..., "en": ...}}`."""
    fields: dict[str, Any] = {}
    for key, value in record.fields.items():
        fields |= value if isinstance(value, Mapping) else {key: value}
    return Record(record.line, fields)


def _choose(sample: list[Record], name: str, text_field: str, label_field: str | None) -> Fields:
    """A field is the one asked for, or has a usual name, or is one of only two in their order."""
    columns = columns_of(sample[0], name)

    def named(asked: str, usual: Iterable[str], setting: str, taken: str | None) -> str:
        others = (field for field in columns.present(usual) if field != taken)
        return columns.asked(asked, setting) or next(others, "")

    source = named(text_field, SOURCE_NAMES, "text_field", label_field)
    target = named(label_field or "", TARGET_NAMES, "label_field", source)
    left = [field for field in _text_fields(sample) if field not in (source, target)]
    missing = [not source, not target and label_field is not None]
    if any(missing):
        if not sum(missing) <= len(left) <= (not source) + (not target):
            cause = "cannot tell which fields hold the source and the target"
            raise columns.doubt(cause, "text_field and label_field each")
        source, target = source or left[0], target or left[-1]
        if not source.isdecimal():
            sides = repr(source) if label_field is None else f"{source!r} and then {target!r}"
            warn_once(f"Reading {sides} of {name}. Set text_field and label_field for others.")
    if label_field is None:
        return source, ""
    require(source != target, f"{name}: the source and the target cannot both be {source!r}.")
    return source, target


def _text_fields(sample: list[Record]) -> list[str]:
    """Beside two that hold words, a row's number is no side, and nor is an empty column."""

    def is_worded(field: str) -> bool:
        values = (record.fields.get(field) for record in sample)
        return any(isinstance(value, str) and re.search(r"\D", value) for value in values)

    worded = list(filter(is_worded, sample[0].fields))
    return worded if len(worded) > 1 else list(sample[0].fields)


def _text(record: Record, field: str, name: str) -> str:
    if (spelling := find_field(record, field)) is None:
        raise columns_of(record, name).doubt(f"the record has no text in the field {field!r}")
    return as_text(record.fields[spelling], f"{name}, line {record.line}, field {field!r}")
