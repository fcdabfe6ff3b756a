"""CSV and TSV as spreadsheets and scripts save them, and the one rule for a table's header."""

import csv
import itertools
import locale
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lm.data.formats.decoding import MAX_RECORD_CHARACTERS, Input, read_lines, too_long
from lm.data.formats.fields import (
    LABEL,
    SOURCE,
    TARGET,
    TEXT,
    Record,
    Role,
    are_numbers,
    are_prose,
    field_key,
    mostly,
    repeats,
)
from lm.data.formats.files import File
from lm.data.labels import clean_label
from lm.errors import UserError, warn_once

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that text does not hold.
_TOP_LINES = 50
_EXCEL_HINT = re.compile(r"sep=.")
_DECIMAL_COMMA = re.compile(r"[;\t]-?\d+,\d+[;\t\n]")
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n")

_NAME = re.compile(
    r"(?!(nan|inf|n/?a|null)$)(?=.{,40}$)(#|[^\W\d])\S*( \S+){,3}(?<![.!?。！？])", re.I
)
_FIGURE = re.compile(r"\s*\d+[-/.:]\d[-+/.:\d TZ]*", re.I)
_SENTENCE = re.compile(r".*[.!?。！？]['\"”’)]?\s*", re.S)
_IDENTIFIER = re.compile(r"[qabxy]|[a-z]+(_\w+|\d)", re.I)
_UNIT = re.compile(r"\(.*\)|str(ing)?|")
_TOTALS = {
    spell(word) + colon
    for word in ("total", "totals", "grand total", "sum", "summe", "gesamt", "average", "mean")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
}
_USUAL = {
    *(name for role in (TEXT, LABEL, SOURCE, TARGET) for name in role.all_names),
    *("id", "question", "answer", "query", "passage", "instruction", "title", "word", "score"),
    *("name", "premise", "hypothesis", "words", "sentences", "original"),
    *(
        "frage",
        "pregunta",
        "pergunta",
        "domanda",
        "vraag",
        "satz",
        "texte",
        "texto",
        "问题",
        "文本",
    ),
}
_LANGUAGES = {*locale.locale_alias, "chinese", "hindi", "ukrainian", "vietnamese", "eng", "deu"}


Rows = Iterable[tuple[int, list[str]]]  # As `Row`s, which cost more to make.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def keys(self) -> set[str]:
        return set(map(field_key, self.cells)) - {""}

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def shown(self) -> str:
        return ", ".join([cell.strip()[:40] for cell in self.cells if cell.strip()][:4])

    @property
    def is_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.keys))


class Layout(NamedTuple):
    start: int  # The line of the header, or of the first row if there is none.
    header: list[str] | None
    names: list[str]
    sample: Sequence[Row] = ()  # The first rows below a header.


class Headers:
    """Finds where a table begins and whether it has a header, for a reader with these roles."""

    def __init__(self, roles: Sequence[Role], file: File):
        self._name, self._former, self._presumed = str(file), file.reading.former, not roles
        asked = [role.asked for role in roles if role.asked]
        named = [*asked, *(role.usual for role in roles if role.usual)]
        self._given = {field_key(name) for name in named if not name.isdecimal()}
        self._by_number = bool(asked) and all(map(str.isdecimal, asked))
        self._settings = [role.setting for role in roles if role.needed]
        self._may_lack = any(map(str.isdecimal, named))
        self._known = self._given | {field_key(name) for role in roles for name in role.all_names}

    def named(self, row: Row) -> int:
        """How many of the reader's fields a row names, if it could be a header."""
        return len(row.keys & (self._known if row.is_names else self._given))

    def top(self, rows: Sequence[Row]) -> int:
        """The index of the row below any title: the first with two cells, or with fields' names."""
        rows, widest = rows[:_TOP_LINES], 0
        if not _is_word_list(rows):
            for index, row in enumerate(rows):
                if self.named(row) > 1 and (self._former or not _are_data(rows[:index], row)):
                    return index
        for index, row in enumerate(rows):
            is_padded_title = row.filled == 1 and row.cells[0].strip()
            if self.named(row) and row.filled > widest and not is_padded_title:
                return index
            widest = max(widest, row.filled)
        return next((index for index, row in enumerate(rows) if row.filled > 1), 0)

    def layout(self, rows: Sequence[Row], is_one_column: bool = False) -> Layout:
        """Given the table's first rows, less the blank ones."""
        top = 0 if is_one_column else self.top(rows)
        is_one_column |= all(row.filled == 1 for row in rows[:_TOP_LINES])
        if self._former and is_one_column:
            top = next((i for i, row in enumerate(rows[:_TOP_LINES]) if self.named(row)), 0)
        elif not self._former and self._names_groups(rows[top], rows[top + 1 :]):
            top += 1
        head, below = rows[top], [row for row in rows[top + 1 :] if row.cells != rows[top].cells]
        numbers = [str(number) for number in range(1, len(head.cells) + 1)]
        if self._former == "no_header" or (self._former and self._by_number):
            return Layout(1, None, numbers)
        if self._former or self._has_header(head, below, is_one_column):
            names = numbers if self._by_number else _distinct(head)
            return Layout(head.line, head.cells, names, () if self._former else below)
        while top and rows[top - 1].line + 1 == rows[top].line:
            if self._is_title(rows[top - 1], rows[top:]):
                break
            top -= 1
        return Layout(rows[top].line if top else 1, None, numbers)

    def records(self, rows: Rows, layout: Layout, remedy: str = "Mend it.") -> Iterator[Record]:
        """Those of the `rows` below any title and header."""
        names, width = layout.names, len(layout.names)
        # Files that were joined repeat their header.
        repeated = layout.header if width > 1 and not self._former else None
        if width > 1 and layout.sample:
            rows = self._less_margins(rows, layout.sample)
        for line, cells in rows:
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise UserError(
                        f"{self._name}, line {line}: the row has {len(cells)} cells, but the table "
                        f"has {width} columns. {remedy}"
                    )
                cells = cells and [*cells, *[""] * width][:width]
            # In a single column, `""` is how a writer tells an empty cell from an empty line.
            if ("".join(cells).strip() or cells == [""]) and cells != repeated:
                yield Record(line, dict(zip(names, cells, strict=True)))

    def _less_margins(self, rows: Rows, sample: Sequence[Row]) -> Rows:
        """Less a row of units below the header, and a last row of totals."""
        units = sample[0].line if _are_units(sample[0], sample[1:]) else 0
        total = None
        for row in rows:
            line, cells = row
            if total and "".join(cells).strip():
                yield total
                total = None
            if line == units:
                self._skip(Row(*row), "the units")
            elif len(cells) > 1 and (cells[0] or cells[1]) in _TOTALS and _adds_up(*row, sample):
                total = row
            elif not total:
                yield row
        if total:
            self._skip(Row(*total), "totals")

    def _skip(self, row: Row, what: str) -> None:
        warn_once(f"{self._name}, line {row.line}: skipping {row.shown!r}, which holds {what}.")

    def _names_groups(self, row: Row, below: Sequence[Row]) -> bool:
        """Whether it has a name for each group of columns, above the header proper."""
        if len(below) < 2 or self.named(row) or not (row.is_names and row.cells[0].strip()):
            return False
        is_fuller = len(row.cells) >= below[0].filled > row.filled > 1 and below[0].is_names
        return is_fuller and bool(_is_header(below[0], below[1:], _USUAL, False, False))

    def _is_title(self, row: Row, below: Sequence[Row]) -> bool:
        """Right above the first whole row, it may instead be a row with empty cells."""
        if len(row.cells) < len(below[0].cells):
            return True
        text = row.cells[0].strip()
        is_phrase = " " in text and self._settings[1:]
        is_alone = not (text.isalpha() and text.islower()) and all(r.filled > 1 for r in below)
        if is_title := bool(text and (is_phrase or is_alone) and not _SENTENCE.fullmatch(text)):
            self._skip(row, "a title")
        return is_title

    def _has_header(self, head: Row, below: Sequence[Row], is_one_column: bool) -> bool:
        if head.keys & self._given and not self._by_number:
            return True
        usual = self._known | _USUAL
        verdict: bool | None
        if is_one_column:
            verdict = None if self._by_number else bool(head.keys & usual) or None
        else:
            verdict = _is_header(head, below, usual, self._by_number, self._presumed)
        if verdict is None and not (self._may_lack or self._presumed):
            cells = [cell.strip()[:40] for cell in head.cells if cell.strip()]
            setting = self._settings[0]
            count = self._settings.count(setting)  # One may list several fields.
            numbers = ",".join(str(number + 1) for number in range(count))
            raise UserError(
                f"{self._name}, line {head.line}: cannot tell whether {head.shown!r} is "
                "a header or the first row. If it is a header, name the column to read, as in "
                f"--{setting}={','.join(cells[:count])!r}. If not, give the number of a column, as "
                f"in --{setting}={numbers}. In a config it is data.{setting}."
            )
        return self._presumed if verdict is None else verdict


def _is_header(
    head: Row, below: Sequence[Row], usual: set[str], by_number: bool, presumed: bool
) -> bool | None:
    """Whether the first row of several columns names them. None if it could be either."""
    columns = [(field_key(cell), _column(below, index)) for index, cell in enumerate(head.cells)]
    has_number, names = any(_are_figures([key]) for key in head.keys), head.keys & usual
    are_usual = len(head.keys) > 1 and all(_is_usual(key, usual) for key in head.keys)
    if (are_usual or len(names) > 1) and not has_number:
        return True
    # A cell that recurs below it, as a label does, names no column.
    fresh = [(k, v) for k, v in columns if clean_label(k) not in map(_as_label, set(v))]
    over_numbers = any(_are_figures(values) and _NAME.fullmatch(key) for key, values in fresh)
    over_numbers |= not columns[0][0] and are_numbers(columns[0][1])  # As pandas saves its index.
    if by_number:
        return head.is_names and over_numbers
    are_distinct, is_list = len(head.keys) == head.filled, _is_word_list(below)
    if are_distinct and any(key in usual and are_prose(values) for key, values in fresh):
        return True
    if [key for key, _ in columns if key] == list(map(str, range(head.filled))):
        return not all(are_numbers(values) for _, values in columns)  # As pandas names columns.
    if has_number or len(fresh) < len(columns):
        return False
    if over_numbers or any(key and len(values) > 1 and repeats(values) for key, values in columns):
        is_survey = over_numbers and any(key.endswith("?") for key in head.keys)
        return True if names or head.is_names or is_survey else None
    if names and head.is_names and are_distinct and not is_list:
        return True
    is_terse = below and _is_word_list([head]) and not is_list  # `Hallo,Hello` or `Frage,Antwort`?
    if is_terse and are_distinct and head.filled > 1:
        cells = [cell.strip() for cell in head.cells if cell.strip()]
        are_capitalised = all(value.lstrip()[0].isupper() for _, v in columns for value in v[:9])
        if all(map(_IDENTIFIER.fullmatch, cells)) or (are_capitalised and "".join(cells).islower()):
            return True
    return None if presumed or names or is_terse else False


def _column(rows: Sequence[Row], index: int) -> list[str]:
    return [cell for row in rows for cell in row.cells[index : index + 1] if cell.strip()]


def _are_data(above: Sequence[Row], row: Row) -> bool:
    """Whether these are too like a table's rows to be the title of one that begins at `row`."""
    wide = [r for r in above if r.filled >= row.filled and not r.cells[0].strip().endswith(":")]
    if not wide or wide[-1].line + 1 < row.line:
        return False
    return len(wide) > 1 or not wide[0].is_names


def _are_units(row: Row, below: Sequence[Row]) -> bool:
    """Such as `,,kg` above numbers, or `(free text),(1-5)`."""
    return (row.filled > 1 or not row.cells[0].strip()) and all(
        _UNIT.fullmatch(cell.strip())
        or (not re.search(r"\d", cell) and _are_figures(_column(below[:_TOP_LINES], index)))
        for index, cell in enumerate(row.cells)
    )


def _adds_up(line: int, cells: Sequence[str], sample: Sequence[Row]) -> bool:
    """After the word "Total" come gaps or numbers that no other row has, so it is no text."""
    rest = {(i, cell) for i, cell in enumerate(cells) if cell and cell not in _TOTALS}
    seen = {pair for row in sample if row.line != line for pair in enumerate(row.cells)}
    is_new = len(rest) + 1 < len(cells) or not rest & seen
    return bool(rest) and is_new and all(are_numbers([cell]) for _, cell in rest)


def _is_usual(key: str, usual: set[str]) -> bool:
    """So are `de`, `text_en` and `English sentence`."""
    words = re.split(r"[_/-]|(?<=\w{3}) (?=\w{3})", key)
    return key in usual or all(word in usual or word in _LANGUAGES for word in words)


def _are_figures(cells: Sequence[str]) -> bool:
    """Numbers, dates or times."""
    return mostly(_FIGURE.fullmatch)(cells) or are_numbers(cells)


def _as_label(cell: str) -> str:
    return clean_label(field_key(cell)) if len(cell) < 200 else cell


_is_word_list = mostly(lambda row: row.is_names and not any(" " in key for key in row.keys))


def table_records(rows: Sequence[Row], headers: Headers) -> Iterator[Record]:
    """The records of rows that have been cut into cells."""
    filled = [row for row in rows if row.filled]
    if not filled:
        return iter(())
    layout = headers.layout(filled[:2000])
    first = layout.start + bool(layout.header)
    return headers.records((row for row in filled if row.line >= first), layout)


def delimited_records(opened: Input, preferred: str, headers: Headers) -> Iterator[Record]:
    """Those of CSV or TSV. The `preferred` delimiter is taken where the content leaves a doubt."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    sample = [line + "\n" for line in opened.sample()]
    delimiter = find_delimiter(sample, preferred, headers)
    is_one_column, delimiter = not delimiter, delimiter or preferred.replace(",", _ONE_COLUMN)
    if not (top := _leniently(sample, delimiter)):
        return
    layout = headers.layout(top, is_one_column)
    skipped = layout.start - 1
    if layout.header:  # It may hold line breaks.
        skipped += 1 + "".join(layout.header).count("\n")
    lines = (line + "\n" for line in itertools.islice(opened, skipped, None))
    again = opened.sample() if opened.file.is_pipe else read_lines(opened.file)
    rows: Rows
    if delimiter == "\t" and not _is_well_quoted(again, skipped, len(layout.names)):
        warn_once(f"{opened.name} does not quote its cells, so its quotation marks are text.")
        cut = (line[:-1].split("\t") if line.strip() else [] for line in lines)
        rows = enumerate(cut, skipped + 1)
    else:
        # As in `id, text, label`. Otherwise a space at the start of a cell is part of it.
        padded = mostly(lambda name: name.startswith(" "))((layout.header or [])[1:])
        rows = _parse(lines, delimiter, padded, skipped + 1, opened.name)
    yield from headers.records(rows, layout, f"Put quotes round a cell that holds {delimiter!r}.")


def find_delimiter(sample: Sequence[str], preferred: str, headers: Headers) -> str:
    """The one by which the lines look most like a table, or "" if they are a single column."""
    sample = sample[:_TOP_LINES]

    def merits(delimiter: str) -> tuple[bool, int, int, bool, bool, str]:
        rows = _leniently(sample, delimiter) or [Row(1, [""])]
        titles = headers.top(rows)
        head, named = rows[titles], headers.named(rows[titles])
        fits = [len(row.cells) == len(head.cells) for row in rows[titles:]]
        is_regular = 2 * sum(fits) > len(fits) and titles <= sum(fits)
        # Below a line with no comma, a single column may well have some.
        is_prose = titles and (head.cells[-1].startswith(" ") or headers.named(rows[0]))
        is_table = named > bool(titles) or (is_regular and bool(named or not is_prose))
        is_decimal = delimiter == "," and all(map(_DECIMAL_COMMA.search, sample[head.line - 1 :]))
        is_table &= len(head.cells) > 1
        return is_table, bool(named), sum(fits), not is_decimal, delimiter == preferred, delimiter

    is_table, *_, delimiter = max(map(merits, _DELIMITERS))
    return delimiter if is_table else ""


def names_columns(sample: Sequence[str], delimiters: str, headers: Headers) -> bool:
    """Whether one of the first lines, of a file that may be prose, names one of several columns."""
    named = (
        row
        for rows in (_leniently(sample[:6], delimiter) for delimiter in delimiters)
        for row, after in zip(rows[:5], [*rows[1:], Row(0, [])], strict=False)
        if len(row.cells) > 1 and headers.named(row) and (row is rows[0] or after.cells[1:])
    )
    return any(not row.cells[1].startswith(" ") or row.keys <= _USUAL for row in named)


def _leniently(sample: Iterable[str], delimiter: str) -> list[Row]:
    reader, rows, line = csv.reader(sample, delimiter=delimiter), [], 1
    for cells in reader:
        if "".join(cells).strip() and not _EXCEL_HINT.fullmatch(delimiter.join(cells[:2])):
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def _parse(lines: Iterable[str], delimiter: str, padded: bool, first: int, name: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(name, line) from error
        raise UserError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). Close it, and "
            "double each quotation mark inside it."
        ) from error


def _is_well_quoted(lines: Iterable[str], skip: int, width: int) -> bool:
    """Whether quotation marks enclose this TSV's cells, as in CSV. Many writers let them stray."""
    record: list[str] = []
    quotes = size = 0
    doubted = proved = False
    for line in itertools.islice(lines, skip, None):
        if not record and '"' not in line:
            continue
        record.append(line + "\n")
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


def _distinct(header: Row) -> list[str]:
    """A name for each column. One that has none, or repeats another's, gets its number."""
    names: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, header.cells), 1):
        names[f"{name} ({number})" if name in names else name or str(number)] = None
    return list(names)
