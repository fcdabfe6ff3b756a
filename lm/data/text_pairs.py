"""Pairs of words or sentences, perhaps with a score for how alike they are, and word analogies."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from lm.data.formats.decoding import Input, read_lines
from lm.data.formats.fields import Role, Table, are_no_credits, are_numbers, as_text, number
from lm.data.formats.files import File, Source, find_inputs, find_regular
from lm.data.formats.records import open_records
from lm.data.formats.tables import Headers, Row, table_records
from lm.data.formats.texts import empty, holds_records
from lm.errors import UserError, require, warn_once

PAIR_NAMES = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "word")),
    *(("sentence_a", "sentence_b"), ("text_a", "text_b"), ("question", "answer")),
    *(("anchor", "positive"), ("query", "positive"), ("query", "passage"), ("query", "document")),
)
SCORE_NAMES = ("score", "similarity", "similarity_score", "relatedness_score", "label")

_TEXTS = (lambda values: not are_numbers(values), are_no_credits)


class TextPair(NamedTuple):
    first: str
    second: str
    score: float  # NaN if the file has no scores.

    @property
    def is_of_words(self) -> bool:
        return len(self.first.split()) == len(self.second.split()) == 1


def read_text_pairs(source: Source, fields: str = "", scored: bool = False) -> list[TextPair]:
    """Reads records, a table with or without a header, or lines such as `tiger cat 7.35`.

    Args:
      source: A file, a folder or a glob, or several.
      fields: "FIRST,SECOND" or "FIRST,SECOND,SCORE", as names or as numbers of columns. Unset,
        they are found if that is unambiguous.
      scored: Whether scores are needed.
    """
    asked = [field.strip() for field in fields.split(",")] if fields else []
    require(
        len(asked) in (0, 2, 3),
        f"For pairs, text_field is FIRST,SECOND or FIRST,SECOND,SCORE, and not {fields!r}.",
    )
    return [pair for file in find_inputs(source) for pair in _pairs(file, asked, scored)]


def holds_scored_pairs(source: Source, fields: str = "") -> bool:
    """Whether the first file is a table or records of two texts and a score, and not prose."""
    file = find_regular(source)[0]
    if file.format == "text" and "\t" not in next(content_lines(file), (0, ""))[1]:
        return False
    with contextlib.suppress(UserError):
        return bool(read_text_pairs(str(file), fields, scored=True))
    return False


def content_lines(file: File) -> Iterator[tuple[int, str]]:
    """Those that are neither blank nor comments."""
    for line, text in enumerate(read_lines(file), 1):
        text = text.strip(" \ufeff")
        if text.strip() and text != "#" and not text.startswith("# "):
            yield line, text


def _pairs(file: File, asked: list[str], scored: bool) -> Iterator[TextPair]:
    table = _open(file, asked)
    if not (records := table.ahead()):
        raise empty(table.name)
    texts, score_field = _text_fields(table), _score_field(table, scored)
    incomplete = []
    for line, fields in records:
        first, second = (
            as_text(fields.get(field), f"{file}, line {line}").strip() for field in texts
        )
        value = fields.get(score_field) if score_field else None
        if not (first and second) or (
            score_field and not str(value if value is not None else "").strip()
        ):
            incomplete.append(line)
        elif score_field and math.isnan(number(value)):
            raise UserError(
                f"{file}, line {line}: the score {str(value)[:40]!r} is not a number. Mend or "
                "remove the row."
            )
        else:
            yield TextPair(first, second, number(value))
    require(len(incomplete) < len(records), f"{file} has no whole pair. Give two texts to a row.")
    if incomplete:
        warn_once(
            f"{file}: leaving out {len(incomplete):,} row(s) that lack a text or a score, the "
            f"first on line {incomplete[0]}."
        )


def _open(file: File, asked: list[str]) -> Table:
    first, second, score = (*asked, "", "", "")[:3]
    firsts, seconds = zip(*PAIR_NAMES, strict=True)
    roles = (
        Role("first text", "text_field", firsts, _TEXTS, asked=first),
        Role("second text", "text_field", seconds, _TEXTS, asked=second),
        Role("score", "text_field", SCORE_NAMES, needed=False, asked=score),
    )
    if file.format != "text" or (not file.is_pipe and holds_records(file, "any")):
        return open_records(Input(file), *roles)
    rows = [Row(n, text.split("\t" if "\t" in text else None)) for n, text in content_lines(file)]
    return Table(table_records(rows, Headers(roles, file)), str(file), roles)


def _text_fields(table: Table) -> list[str]:
    """Their usual names count only in pairs."""
    usual = next((found for pair in PAIR_NAMES if len(found := table.present(pair)) == 2), ["", ""])
    return table.resolve(*(table.roles[i]._replace(names=(), usual=usual[i]) for i in (0, 1)))


def _score_field(table: Table, scored: bool) -> str:
    """One with a usual name, or the only field of numbers that does not count the rows."""
    first, second, score = table.roles
    if score.asked:
        return table.asked(score.asked, score.setting)
    numeric = [field for field in table.names if are_numbers(table.values(field))]
    scores = [field for field in table.present(SCORE_NAMES) if field in numeric]
    if not scores and (scored or not first.asked):
        scores = [f for f in numeric if f not in table.present([first.asked, second.asked])]
        if len(scores) > 1 or not scored:
            scores = [field for field in scores if not _counts_rows(table, field)]
    if len(scores) > 1 or (scored and not scores):
        raise table.doubt("cannot tell which field holds the score")
    return "".join(scores)


def _counts_rows(table: Table, field: str) -> bool:
    values = [number(record.fields.get(field)) for record in table.ahead()]
    return len(values) > 2 and bool(np.all(np.diff(values) == 1))


def holds_analogies(source: Source) -> bool:
    """Whether the first file begins with a `: section` heading, or with four bare words."""
    file = find_regular(source)[0]
    _, line = next(content_lines(file), (0, "")) if file.format == "text" else (0, "")
    words = line.split()
    return line.startswith(":") or (len(words) == 4 and all(map(str.isalpha, words)))


def read_analogies(source: Source) -> dict[str, list[list[str]]]:
    """For each `: section`, its lines of four words: the first is to the second as..."""
    sections: dict[str, list[list[str]]] = {}
    for file in find_inputs(source):
        section = PurePath(str(file)).stem
        for place, line in content_lines(file):
            if line.startswith(":"):
                section = line[1:].strip()
                continue
            require(
                len(line.split()) == 4,
                f"{file}, line {place}: an analogy is four words, such as 'man king woman "
                "queen'. Mend or remove the line.",
            )
            sections.setdefault(section, []).append(line.split())
    return sections
