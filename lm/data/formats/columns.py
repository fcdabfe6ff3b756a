"""Finds the text and the label among the fields of records."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lm.data.formats.decoding import warn_once
from lm.data.formats.records import Record, find_field
from lm.data.formats.texts import USUAL_FIELDS, list_fields
from lm.data.labels import clean_label
from lm.errors import UserError

TEXT_NAMES = (*USUAL_FIELDS, "review", "message", "tweet", "comment")
LABEL_NAMES = (
    *("label", "labels", "class", "category", "target", "y"),
    *("sentiment", "topic", "intent", "rating", "stars"),
)

_SAMPLE_ROWS = 5000
_LETTER = re.compile(r"[^\W\d_]")


class Fields(NamedTuple):
    text: str = ""
    label: str = ""


class Columns:
    """A field is the one asked for, the only one with a usual name, or the only one that fits."""

    def __init__(self, records: Sequence[Record], name: str):
        self._name = name
        # From all over the file, since it may be sorted.
        self._sample = records[:: len(records) // _SAMPLE_ROWS + 1]
        fields = dict.fromkeys(itertools.chain.from_iterable(r.fields for r in records))
        self._header = Record(records[0].line, fields)

    def find(self, asked: Fields, usual: Fields) -> Fields:
        """A model's `usual` ones count as asked for if they are there. One in doubt is empty."""
        text_field, label_field = (
            name or find_field(self._header, other) or ""
            for name, other in zip(asked, usual, strict=True)
        )
        label = self._named(label_field, LABEL_NAMES, "label_field")
        text = self._named(text_field, [n for n in TEXT_NAMES if n != label], "text_field")
        if text == label and not label_field:
            label = ""
        text = text or self._only([_has_words, _is_prose, _varies], besides=label)
        several = sum(bool(find_field(self._header, name)) for name in LABEL_NAMES) > 1
        if text and not label and not several:
            label = self._only([_could_be_labels, _repeats], besides=text)
        return Fields(text, label)

    def require(self, field: str, role: str, asked: str) -> None:
        """Refuses a field that is in doubt, and reports one that was a guess."""
        if not field:
            raise UserError(
                f"{self._name}: cannot tell which field holds the {role}. "
                + list_fields(self._header, f"{role}_field")
            )
        if field.casefold() not in (role, asked.casefold()):
            warn_once(
                f"Reading the {role} from the field {field[:40]!r} of {self._name}. Set "
                f"{role}_field for another."
            )

    def _named(self, asked: str, usual: Sequence[str], setting: str) -> str:
        if asked and (field := find_field(self._header, asked)) is None:
            raise UserError(
                f"{self._name}: there is no field {asked!r}. {list_fields(self._header, setting)}"
            )
        if asked or (field := find_field(self._header, usual[0])):
            return str(field)
        present = [field for name in usual if (field := find_field(self._header, name))]
        return present[0] if len(present) == 1 else ""

    def _only(self, tests: Sequence[Callable[[list[Any]], bool]], besides: str) -> str:
        """Applies `tests` in turn to the fields' values, until only one field is left."""
        left = [field for field in self._header.fields if field != besides]
        for test in tests:
            left = [field for field in left if (values := self._values(field)) and test(values)]
            if len(left) == 1:
                return left[0]
        return ""

    def _values(self, field: str) -> list[Any]:
        values = (record.fields.get(field) for record in self._sample)
        return [v for v in values if isinstance(v, str | int | float) and clean_label(v)]


def _has_words(values: list[Any]) -> bool:
    return 2 * sum(isinstance(v, str) and bool(_LETTER.search(v)) for v in values) > len(values)


def _is_prose(values: list[Any]) -> bool:
    return 2 * sum(" " in v.strip() or not v.isascii() for v in map(str, values)) > len(values)


def _varies(values: list[Any]) -> bool:
    return not _repeats(values)


def _could_be_labels(values: list[Any]) -> bool:
    return 1 < len(set(map(clean_label, values))) < len(values)


def _repeats(values: list[Any]) -> bool:
    return 2 * len(set(map(clean_label, values))) <= len(values)
