"""Writes CSV that a spreadsheet opens as text and numbers, and never as formulas."""

import codecs
import csv
import json
import re
import tempfile
from collections.abc import Iterable, Mapping

from lm import storage
from lm.errors import require

# Some programs skip leading spaces, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?", re.ASCII)


def require_new_csv(path: storage.PathLike) -> None:
    file = storage.as_path(path)
    require(file.suffix.lower() == ".csv", f"{path} would be a CSV file. End its name in .csv.")
    storage.new_file(path)


def write_csv(path: storage.PathLike, records: Iterable[Mapping[str, object]]) -> None:
    """A column for each key. The byte-order mark is what tells Excel that it is UTF-8."""
    names: dict[str, None] = {}
    # A late record may bring a new column, so the rows wait on disk for the header.
    with tempfile.TemporaryFile("w+", encoding="ascii") as rows:
        for record in records:
            names |= dict.fromkeys(record)
            print(json.dumps({name: inert(value) for name, value in record.items()}), file=rows)
        rows.seek(0)
        with storage.output_file(path) as file:
            text = codecs.getwriter("utf-8-sig")(file, "replace")
            writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(inert, names))
            writer.writerows(map(json.loads(row).get, names) for row in rows)


def extended(record: Mapping[str, object], added: Mapping[str, object]) -> dict[str, object]:
    """A user's record with new columns, none of which takes the place of one of its own."""
    both = dict(record)
    for name, value in added.items():
        while name in both:  # The input may be an earlier output.
            name += " (new)"
        both[name] = value
    return both


def inert(value: object) -> object:
    """A cell that is no formula. A leading apostrophe marks it as text."""
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
