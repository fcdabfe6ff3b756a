"""Opens a file of records, whatever its format: JSON, CSV, TSV, a workbook or Parquet."""

import contextlib
import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from lm.data.formats import tables
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import CREDIT, Record, Role, Table, field_key, mostly
from lm.data.formats.files import File
from lm.data.formats.tables import Headers, Row
from lm.errors import UserError, import_extra, require
from lm.storage import PathLike

MAX_NESTING = 100

_JSON = json.JSONDecoder(strict=False)  # Lets a raw tab stand in a string.
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BEGINS_AN_ARRAY = re.compile(r'\s*\[\s*([{"\]]|$)')
_SEPARATOR = re.compile(r"\s*([,\]]?)\s*")
_BARE_NAMES = re.compile(r'"?\w*"?(?:([,;\t|])"?[^\W\d]\w*"?)+')
_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads a row group whole.


def read_records(
    file: PathLike, wanted: Collection[str] = (), encoding: str = ""
) -> Iterator[Record]:
    """Streams the records of a file, less blank ones. An unknown suffix means JSON Lines.

    `wanted` names fields that the caller will look for, which helps to find a table's header. In
    Parquet, other fields may be left unread, as None.
    """
    roles = [Role("field", "wanted").given(name) for name in wanted]
    found = (open_records(o, *roles, narrow=bool(wanted)) for o in open_inputs(file, encoding))
    return itertools.chain.from_iterable(found)


def open_records(opened: Input, *roles: Role, narrow: bool = False) -> Table:
    """As `open_table`, for a reader that has no use for plain text."""
    table = open_table(opened, *roles, narrow=narrow)
    return table or Table(_json_records(opened), opened.name, roles)


def open_table(opened: Input, *roles: Role, narrow: bool = False) -> Table | None:
    """The records of a file, or None if it is plain text. `narrow` reads only the roles' fields."""
    file, headers, declared = opened.file, Headers(roles, opened.file), {}
    records: Iterable[Record]
    match format_of(opened, roles):
        case "text":
            return None
        case "json":
            records = _json_records(opened)
        case "workbook":
            records = tables.table_records(_sheet(file, headers), headers)
        case "parquet":
            declared = _declared_labels(file)
            records = _parquet_records(file, roles if narrow else ())
        case kind:
            records = tables.delimited_records(opened, "," if kind == "csv" else "\t", headers)
    if partition := _partition(file):
        records = (Record(line, {**partition, **fields}) for line, fields in records)
    return Table(records, opened.name, roles, declared)


def format_of(opened: Input, roles: Sequence[Role]) -> str:
    """By the file's name or, if that says nothing, by its first lines."""
    if opened.file.format != "text":
        return opened.file.format
    if begins_as_json(opened):
        return "json"
    sample = [line for line in opened.sample()[:100] if line.strip()]
    headers, asked = Headers(roles, opened.file), [role.asked for role in roles if role.asked]
    by_number, has_tabs = any(map(str.isdecimal, asked)), mostly(lambda line: "\t" in line)(sample)
    # Excel saves a table with tabs as .txt. If one column would do, it could be prose.
    is_expected = by_number or sum(role.needed or bool(role.tests) for role in roles) > 1
    is_credited = mostly(lambda line: CREDIT.match(line.rpartition("\t")[2]))(sample)
    if (has_tabs and (is_expected or is_credited)) or tables.names_columns(sample, "\t", headers):
        return "tsv"
    if not (opened.file.is_pipe and sample):
        return "text"
    if by_number or tables.names_columns(sample, ",;|", headers):
        return "csv"
    is_alone = field_key(sample[0]) in map(field_key, ["text", *asked, *(r.usual for r in roles)])
    bare = _BARE_NAMES.fullmatch(sample[0])
    if not (is_alone or bare) or len(sample := list(filter(None, opened.sample(2)))) < 2:
        return "text"
    heads_a_row = bare and bare[1] in sample[1] and not _BARE_NAMES.fullmatch(sample[1])
    return "csv" if is_alone or heads_a_row else "text"


def begins_as_json(opened: Input) -> bool:
    least = 3 if "".join(opened.sample()[:1]).strip() == "[" else 1
    return bool(_BEGINS_AS_JSON.match("\n".join(opened.sample(least)[:100])))


def _partition(file: File) -> dict[str, str | None]:
    """The fields that Spark and pyarrow put in the names of folders, as in `label=pos/`."""
    parts = (map(urllib.parse.unquote, name.split("=", 1)) for name in file.folders if "=" in name)
    fields = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in parts}
    return {} if file.reading.former else fields


def _json_records(opened: Input) -> Iterator[Record]:
    if _BEGINS_AN_ARRAY.match("\n".join(opened.sample()[:100])):
        yield from _json_array("".join(opened.text()), opened.name)
        return
    for number, line in enumerate(opened, 1):
        line = line.lstrip("\ufeff")  # Joining files with `cat` leaves their marks inside.
        if line and not line.isspace():
            try:
                value = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                raise _broken_json(opened.name, number, error) from error
            yield _record(value, line, opened.name, number)


def _json_array(text: str, name: str) -> Iterator[Record]:
    """One element at a time, so that each has its line. A bare string is a text."""
    line, counted = 1, 0
    gap = _SEPARATOR.match(text, text.index("[") + 1)
    while gap and gap[1] != "]":
        start = gap.end()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _broken_json(name, getattr(error, "lineno", line), error) from error
        fields = {"text": value} if isinstance(value, str) else value
        yield _record(fields, text[start:end], name, line)
        gap = _SEPARATOR.match(text, end)
        require(gap and gap[1], f"{name}, line {line}: broken JSON (no , or ] follows). Mend it.")
    require(gap and gap.end() == len(text), f"{name}, line {line}: more follows the JSON array.")


def _record(value: Any, source: str, name: str, line: int) -> Record:
    if source.count("{") + source.count("[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (v.values() if isinstance(v, dict) else v for v in level)
            level = [item for items in nested for item in items if isinstance(item, dict | list)]
        if level:
            raise _broken_json(name, line, RecursionError())
    if not isinstance(value, dict):
        raise _broken_json(name, line, ValueError("it is not an object"))
    return Record(line, value)


def _broken_json(name: str, line: int, error: Exception) -> UserError:
    cause = str(error)
    if isinstance(error, RecursionError):
        cause = f"it nests deeper than the limit of {MAX_NESTING} levels"
    elif isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return UserError(
        f"{name}, line {line}: broken JSON ({cause}). Mend or remove it: the file must hold an "
        'object such as {"text": "..."} on each line, or one array of them.'
    )


def _sheet(file: File, headers: Headers) -> list[Row]:
    """The one that was named, or the only one with cells, or the only one that names a field."""
    calamine = import_extra("python_calamine", "excel")
    with file.open_seekable() as content:
        try:
            book = calamine.CalamineWorkbook.from_filelike(content)
            visible = calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            if file.member and not file.is_packed:
                require(file.member in book.sheet_names, f"{file}: the sheets are {names}.")
                names = [file.member]
            sheet = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
            cells = {name: sheet(name).to_python(skip_empty_area=False) for name in names}
        except calamine.CalamineError as error:
            raise UserError(f"{file} is damaged, locked or no workbook ({error}).") from error
    sheets = {
        name: [Row(line, list(map(_cell_text, row))) for line, row in enumerate(rows, 1)]
        for name, rows in cells.items()
        if rows
    }
    named = [rows for rows in sheets.values() if any(map(headers.named, rows[:10]))]
    require(
        len(sheets) < 2 or len(named) == 1,
        f"{file} has several sheets. Name one: {', '.join(f'{file}/{name}' for name in sheets)}.",
    )
    return [*named, *sheets.values(), []][0]


def _cell_text(value: Any) -> str:
    """A workbook holds each number as a float."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@contextlib.contextmanager
def _parquet(file: File) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    with file.open_seekable() as content:
        try:
            yield parquet.ParquetFile(
                content,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"{file} is empty, cut off or not Parquet ({error}). Download or copy it again."
            ) from error


def _parquet_records(file: File, roles: Sequence[Role]) -> Iterator[Record]:
    """A few rows at a time. Given `roles`, a column that can be none of theirs is left as None."""
    with _parquet(file) as table:
        kinds = {field.name: str(field.type) for field in table.schema_arrow}
        # Python's datetime cannot hold every time.
        columns = [name for name in kinds if not re.match("time|date|duration", kinds[name])]
        if roles:
            named = (
                name for r in roles for name in ([r.asked] if r.asked else [r.usual, *r.all_names])
            )
            keys, is_open = set(map(field_key, named)), not roles[0].asked and "text" not in kinds
            columns = [
                n for n in kinds if field_key(n) in keys or (is_open and "string" in kinds[n])
            ]
        batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        unread = dict.fromkeys(kinds)
        rows = (unread | row for batch in batches for row in batch.to_pylist())
        yield from itertools.starmap(Record, enumerate(rows, 1))


def _declared_labels(file: File) -> dict[str, list[str]]:
    """The names that `datasets` gives to a column's numbers, or to those in its lists."""
    with _parquet(file) as table:
        described = (table.schema_arrow.metadata or {}).get(b"huggingface")
    declared = {}
    with contextlib.suppress(
        ValueError, LookupError, TypeError, AttributeError
    ):  # It has none, then.
        for name, feature in json.loads(described or "")["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel":
                declared[name] = list(map(str, feature["names"]))
    return {} if file.reading.former else declared
