"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

from etils import epath

from lm.data.formats.decoding import (
    MAX_RECORD_CHARACTERS,
    read_lines,
    too_long,
)
from lm.errors import UserError, warn_once

_SAMPLE_LINES, _SAMPLE_WIDTH = 50, 100_000
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that text does not hold.
_EXCEL_HINT = re.compile(r"sep=.")
_DECIMAL_COMMA = re.compile(r"[;\t]-?\d+,\d+[;\t\n]")
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n")

NumberedCells = tuple[int, list[str]]  # The line on which it starts, and its cells.


def field_key(name: str) -> str:
    """What two spellings of one field's name have in common."""
    return name.strip(' \t\n\xa0"').casefold()


def read_table(
    path: epath.Path, delimiter: str, wanted: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, with their line numbers.

    Args:
      path: The file.
      delimiter: The one to prefer, where the content leaves a doubt.
      wanted: Names that mark the header. If they are all numbers, there is no header, and the
        columns are named 1, 2, ...
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    sample = [line[:_SAMPLE_WIDTH] for line in itertools.islice(_lines(path), _SAMPLE_LINES)]
    named = {field_key(name) for name in wanted if not name.isdecimal()}
    delimiter, (header_line, header) = _layout(sample, delimiter, named)
    if wanted and not named:
        header_line, header = 0, [""] * len(header)
    names = _distinct(header)
    lines = itertools.islice(_lines(path), header_line, None)
    rows: Iterable[NumberedCells]
    if delimiter == "\t" and not _is_well_quoted(path, header_line, len(names)):
        warn_once(f"{path} does not quote its cells, so its quotation marks are read as text.")
        rows = enumerate((line[:-1].split("\t") for line in lines), header_line + 1)
    else:
        # As in `id, text, label`. Otherwise a space at the start of a cell is part of it.
        padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        rows = _parse(lines, delimiter, padded, header_line + 1, path)
    for line, cells in rows:
        if len(cells) > len(names) and _filled(cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: the row has {len(cells)} cells, but the table has "
                f"{len(names)} columns. Put quotes round a cell that holds {delimiter!r}."
            )
        # In a single column, `""` is how a writer tells an empty cell from an empty line.
        if "".join(cells).strip() or (delimiter == _ONE_COLUMN and cells == [""]):
            yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _lines(path: epath.Path) -> Iterator[str]:
    return (line + "\n" for line in read_lines(path))


def _parse(
    lines: Iterable[str], delimiter: str, padded: bool, first: int, path: epath.Path
) -> Iterator[NumberedCells]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(str(path), line) from error
        raise UserError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). Close it, and "
            "double each quotation mark inside it."
        ) from error


def _layout(sample: list[str], preferred: str, wanted: set[str]) -> tuple[str, NumberedCells]:
    """The delimiter and the header: of the readings, the one that looks most like a table."""

    def reading(delimiter: str) -> tuple[tuple[bool, bool, int, bool, bool], str, NumberedCells]:
        reader = csv.reader(sample, delimiter=delimiter)
        rows = [(reader.line_num, cells) for cells in reader if _filled(cells)]
        rows = [row for row in rows if not _EXCEL_HINT.match(sample[row[0] - 1])] or [(1, [])]
        line, header = _header(rows, wanted)
        fits = [len(cells) == len(header) for number, cells in rows if number >= line]
        named = not wanted.isdisjoint(map(field_key, header))
        several = len(header) > 1 and (named or 2 * sum(fits) > len(fits))
        is_decimal = delimiter == "," and all(map(_DECIMAL_COMMA.search, sample[line - 1 :]))
        merits = named, several, sum(fits), not is_decimal, delimiter == preferred
        return merits, delimiter, (line, header)

    (_, several, *_), delimiter, header = max(map(reading, _DELIMITERS))
    if several or preferred == "\t":
        return delimiter if several else preferred, header
    return reading(_ONE_COLUMN)[1:]


def _header(rows: list[NumberedCells], wanted: set[str]) -> NumberedCells:
    """The row that names a wanted field, or else the first with two cells: a title has one."""
    for row in rows:  # Two names leave no doubt, whatever stands above them.
        if len(wanted.intersection(map(field_key, row[1]))) > 1:
            return row
    widest_above = 0
    for line, cells in rows:
        names_a_field = not wanted.isdisjoint(map(field_key, cells))
        # Below a header that names none, a row of data may hold the word "text".
        is_data = widest_above >= _filled(cells) or any(map(str.isdecimal, cells))
        if names_a_field and (widest_above <= 1 or not is_data):
            return line, cells
        widest_above = max(widest_above, _filled(cells))
    return next((row for row in rows if _filled(row[1]) > 1), rows[0])


def _is_well_quoted(path: epath.Path, skip: int, width: int) -> bool:
    """Whether quotation marks enclose this TSV's cells, as in CSV. Many writers let them stray."""
    record: list[str] = []
    quotes = size = 0
    doubted = proved = False
    for line in itertools.islice(_lines(path), skip, None):
        if not record and '"' not in line:
            continue
        record.append(line)
        quotes, size = quotes + line.count('"'), size + len(line)
        if size > MAX_RECORD_CHARACTERS:
            return False
        if quotes % 2 == 0:
            text = "".join(record)
            if not _WELL_QUOTED.fullmatch(text):
                return False
            # Two stray marks can pair up over lines that are each a whole row.
            whole_rows = width > 1 and all(part.count("\t") == width - 1 for part in record)
            doubted |= len(record) > 1 and whole_rows
            proved |= '""' in text or (len(record) > 1 and not whole_rows)
            record, size = [], 0
    return not record and (proved or not doubted)


def _distinct(header: list[str]) -> list[str]:
    """A name for each column. One that has none, or repeats another's, gets its number."""
    names: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, header), 1):
        names[f"{name} ({number})" if name in names else name or str(number)] = None
    return list(names)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
