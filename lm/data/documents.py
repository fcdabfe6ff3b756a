"""Documents to search and queries to search for, with their ids; and a document's passages."""

import bisect
import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lm.data.answers import holds_squad, squad_records
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import LABEL, TEXT, Record, Role, Table, are_prose, mostly
from lm.data.formats.files import Source, shown
from lm.data.formats.records import open_table
from lm.data.formats.texts import empty, holds_records
from lm.data.labels import clean_label
from lm.errors import require_choice

SPLITS = ("lines", "paragraphs", "file")  # What a document of plain text is.
NO_FIELD = "-"
# The scripts that put no space between words: Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)

_IDS = ("_id", "id", "doc_id", "docid", "docno", "pid", "query_id", "query-id", "qid")
_ID = Role("id", "id_field", _IDS).optional()
_TITLE = Role("title", "title_field", ("title", "headline", "name")).optional()
_QUERY = TEXT._replace(names=("text", "query", "question", *TEXT.names[1:]))
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}[。！？、，」]*|[^\s{UNSPACED}]{{1,40}}")
_ENDS_SENTENCE = re.compile(r"""[.!?。！？।؟]["'”’)\]」]*\s*$""")
_WRAPPED_WIDTHS = range(40, 121)


class Document(NamedTuple):
    text: str
    id: str = ""
    title: str = ""
    file: str = ""
    line: int = 0  # Where it starts. In Parquet, the number of its row.
    is_plain: bool = False  # Whether the lines of its text are those of its file.

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class Reading(NamedTuple):
    """How files become documents. A field that is unset is found, and "-" says there is none."""

    text_field: str = ""
    id_field: str = ""
    title_field: str = ""
    split: str = ""  # One of `SPLITS`. Unset: paragraphs if the text is wrapped, and else lines.


def read_documents(opened: Input, reading: Reading, text: Role = TEXT) -> Iterator[Document]:
    """One for each record of a file, or for each part of its plain text. Blank ones are kept."""
    require_choice("split", reading.split or "lines", SPLITS)
    file = opened.file
    if file.is_pipe or holds_records(file, reading.text_field):
        named = {_ID: reading.id_field, _TITLE: reading.title_field}
        others = [role.given(field) for role, field in named.items() if field != NO_FIELD]
        roles = text.given(reading.text_field), LABEL.optional(), *others
        if holds_squad(opened):
            records = squad_records(opened) if text is _QUERY else _squad_paragraphs(opened)
            own = text.given(reading.text_field, "question" if text is _QUERY else "context")
            return _records(Table(records, opened.name, (own, *roles[1:])))
        if table := open_table(opened, *roles, narrow=True):
            return _records(table)
    if reading.split == "file":
        name = "/".join([*file.folders, opened.name.rpartition("/")[2]])
        return iter([Document("".join(opened.text()).rstrip(), name, "", opened.name, 1, True)])
    split = reading.split or ("paragraphs" if _is_wrapped(opened.sample()) else "lines")
    if split == "lines" and reading.id_field != NO_FIELD and _begin_with_ids(opened.sample()):
        rows = ((n, *line.partition("\t")) for n, line in enumerate(opened, 1) if line.strip())
        return (
            Document(rest if tab else id, id if tab else "", "", opened.name, n, True)
            for n, id, tab, rest in rows
        )
    lines: Iterable[tuple[int, str]] = enumerate(opened, 1)
    if split == "paragraphs":
        lines = ((own[0][0], "\n".join(line for _, line in own)) for own in _paragraphs(lines))
    return (Document(text, "", "", opened.name, line, True) for line, text in lines)


def read_queries(source: Source, text_field: str = "") -> Iterator[Document]:
    """Each line or record, as it arrives. One with no id goes by its number, from 1."""
    reading, number = Reading(text_field, "", NO_FIELD, "lines"), 0
    queries = (query for f in open_inputs(source) for query in read_documents(f, reading, _QUERY))
    for number, query in enumerate(queries, 1):
        yield query._replace(id=query.id or str(number))
    if not number:
        raise empty(shown(source))


def passage_spans(text: str, most: int) -> list[tuple[int, int]]:
    """Slices of `text` of about equal length, with at most `most` words. 0 leaves it whole.

    A passage ends with a sentence. If there is none to end with, it overlaps the next.
    """
    if not most or (text.isascii() and len(text) <= 20 * most and len(text.split()) <= most):
        return [(0, len(text))]
    words = [word.span() for word in _WORD.finditer(text)]
    if len(words) <= most:
        return [(0, len(text))]
    stops = [n for n, span in enumerate(words, 1) if _ENDS_SENTENCE.search(text, *span)]
    spans, first = [], 0
    while (left := len(words) - first) > most:
        size = -(-left // -(-left // most))
        near = stops[bisect.bisect(stops, first + size // 2) : bisect.bisect(stops, first + most)]
        gaps = [abs(stop - first - size) for stop in near]
        end = near[gaps.index(min(gaps))] if near else first + size
        spans.append((words[first][0], words[end - 1][1]))
        first = end if near else end - size // 8
    return [*spans, (words[first][0], words[-1][1])]


def _records(table: Table) -> Iterator[Document]:
    roles = {role.noun: role for role in table.roles}
    titled = [roles["title"]] if "title" in roles and _has_title(table, roles["title"]) else []
    body, label = table.roles[:2]
    if "title" in roles and not titled:
        body = body.given(body.asked, "".join(table.present(_TITLE.names)[:1]))
    text, _, title = [*table.resolve(body, label, *titled), ""][:3]
    id = _id_field(table, roles["id"], text) if "id" in roles and text else ""

    def optional(record: Record, field: str) -> str:
        is_there = field and field in record.fields
        return table.text(record, field, clean_label).strip() if is_there else ""

    for record in table:
        named = optional(record, id), optional(record, title)
        yield Document(table.text(record, text), *named, table.name, record.line)


def _has_title(table: Table, title: Role) -> bool:
    """In a list of titles with no other text, the title is the text."""
    text, own = table.roles[0], table.present(title.all_names)
    if title.asked or text.asked:
        return bool(title.asked) or table.find(text.asked) not in own
    others = (field for field in table.names if field not in own)
    return bool(table.present(text.all_names)) or any(are_prose(table.values(f)) for f in others)


def _id_field(table: Table, role: Role, text: str) -> str:
    """In a table with no header, such as MS MARCO's, it may be the first column."""
    named = table.asked(role.asked, role.setting) or "".join(table.present(role.names)[:1])
    if named or text == "1" or not table.find("1"):
        return named
    return "1" if _are_ids(list(map(str, table.values("1")))) else ""


def _begin_with_ids(sample: Sequence[str]) -> bool:
    """Whether each line is an id, a tab and a text, as in Anserini's topics."""
    rows = [line.partition("\t") for line in sample if line.strip()]
    return bool(rows) and all(tab for _, tab, _ in rows) and _are_ids([row[0] for row in rows])


def _are_ids(values: Sequence[str]) -> bool:
    return len(set(values)) == len(values) and all(re.fullmatch(r"\S*\d\S*", v) for v in values)


def _squad_paragraphs(opened: Input) -> Iterator[Record]:
    """The file is often one line, so each goes by its article's title and its number there."""
    counts = collections.Counter[str]()
    for line, fields in squad_records(opened, 2):
        counts[title := str(fields.get("title") or "")] += 1
        id = "_".join(f"{title}#{counts[title]}".split()) if title else ""
        yield Record(line, {"id": id, **fields})


def _paragraphs(lines: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    groups = itertools.groupby(lines, lambda numbered: bool(numbered[1].strip()))
    return (list(group) for is_text, group in groups if is_text)


def _is_wrapped(sample: Sequence[str]) -> bool:
    """Whether lines end where they are full, and sentences end where paragraphs do."""
    prose = [own for own in _paragraphs(enumerate(sample)) if len(own) > 1]
    is_full = mostly(lambda line: len(line) in _WRAPPED_WIDTHS and not _ENDS_SENTENCE.search(line))
    return (
        not all(map(str.strip, sample))
        and is_full([line for own in prose for _, line in own[:-1]])
        and mostly(_ENDS_SENTENCE.search)([own[-1][1] for own in prose])
    )
