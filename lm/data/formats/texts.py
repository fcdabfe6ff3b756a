"""One string for each line or record."""

import itertools
import re
from collections.abc import Iterable, Iterator

from etils import epath

from lm.data.formats import records
from lm.data.formats.decoding import STDIN, read_text, split_lines, warn_once
from lm.data.formats.files import Source, find_files, source_names
from lm.data.formats.records import Record
from lm.errors import UserError, require
from lm.text.tokenizer import prepare

USUAL_FIELDS = ("text", "content", "sentence", "body", "document")

_SHOWN_FIELDS, _SHOWN_CHARACTERS = 30, 40
_LETTER = re.compile(r"[^\W\d_]")
LIKE_A_NAME = re.compile(r"[^\W\d][\w.-]{0,30}(?<!\.)( \w{1,20})?")


def read_inputs(source: Source, text_field: str = "") -> Iterator[str]:
    """One string for each line of text, blank ones too, or for each record. "-" is stdin."""
    names = source_names(source)
    paths = [path for name in names for path in ([None] if name == "-" else find_files(name))]
    texts = (text for path in paths for text in _inputs(path, text_field))
    first = next(texts, None)
    if first is None:
        raise empty(", ".join(STDIN if name == "-" else name for name in names))
    yield first
    yield from texts


def holds_records(path: epath.Path, text_field: str) -> bool:
    """Whether the name says so, or a field was asked for and the text begins like JSON Lines."""
    if records.file_format(path) != "text":
        return True
    return bool(text_field) and peek_for_json(read_text(path))[0]


def record_texts(path: epath.Path, text_field: str) -> Iterator[str]:
    wanted = [text_field] if text_field else USUAL_FIELDS
    return _texts(records.read_records(path, wanted), text_field, str(path))


def clean(text: str) -> str:
    """`text` as a file would have given it: LF line ends, no mark, no half surrogate pair."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else prepare(text.lstrip("\ufeff"), lowercase=False)


def empty(name: str) -> UserError:
    return UserError(f"{name} is empty, or every text in it is blank. Give a file that holds text.")


def _inputs(path: epath.Path | None, text_field: str) -> Iterator[str]:
    if path is not None and records.file_format(path) != "text":
        return record_texts(path, text_field)
    name = STDIN if path is None else str(path)
    is_json, blocks = peek_for_json(read_text(path))  # A pipe can be opened only once.
    lines = split_lines(blocks, name)
    if text_field and is_json:
        return _texts(records.parse_json_lines(lines, name), text_field, name)
    return lines


def peek_for_json(blocks: Iterator[str]) -> tuple[bool, Iterator[str]]:
    head = ""
    while len(head) < 100 and (block := next(blocks, None)) is not None:
        head += block
    return bool(re.match(r'\s*\{\s*"', head[:100])), itertools.chain([head], blocks)


def _texts(stream: Iterable[Record], field: str, name: str) -> Iterator[str]:
    for record in stream:
        field = field or _only_text_field(record, name)
        spelling = records.find_field(record, field)
        if spelling is None:
            raise UserError(
                f"{name}, line {record.line}: there is no field {field!r}. {list_fields(record)}"
            )
        value = record.fields[spelling]
        if not isinstance(value, str | None):
            raise UserError(
                f"{name}, line {record.line}: the field {field!r} holds "
                f"{type(value).__name__}, not text. {list_fields(record)}"
            )
        yield clean(value or "")


def _only_text_field(record: Record, name: str) -> str:
    if records.find_field(record, "text"):
        return "text"
    usual = [field for field in USUAL_FIELDS if records.find_field(record, field)]
    worded = [f for f, v in record.fields.items() if isinstance(v, str) and _LETTER.search(v)]
    candidates = usual or worded
    require(
        len(candidates) == 1 and (usual or _is_like_text(record, candidates[0])),
        f"{name}, line {record.line}: cannot tell which field holds the text. "
        + list_fields(record),
    )
    if len(record.fields) > 1 or not usual:
        warn_once(f"Reading the field {candidates[0]!r} of {name}. Set text_field for another.")
    return candidates[0]


def _is_like_text(record: Record, field: str) -> bool:
    """Not so for a label, nor where a table has no header and a sentence stands for a name."""
    value = record.fields[field].strip()
    is_prose = " " in value or not value.isascii() or len(record.fields) == 1
    return is_prose and bool(LIKE_A_NAME.fullmatch(field))


def list_fields(record: Record, setting: str = "text_field") -> str:
    shown = [repr(field[:_SHOWN_CHARACTERS]) for field in record.fields]
    listed = ", ".join(shown[:_SHOWN_FIELDS]) + (", ..." if len(shown) > _SHOWN_FIELDS else "")
    return (
        f"The fields present are: {listed or 'none'}. Set {setting} to one of them or, for a "
        "table with no header, to the number of a column."
    )
