"""Finds the fields that a reader needs among those of a file's records. All readers do it here."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from lm.data.labels import clean_label
from lm.errors import UserError, require, warn_once
from lm.text.tokenizer import prepare

LETTER = re.compile(r"[^\W\d_]")
CREDIT = re.compile(r"CC[- ]BY")  # Tatoeba's pairs have a third column of these.

_DATE = re.compile(r"\s*\d{1,4}([-/.])\d{1,2}\1\d{1,4}")
_RECORDS_AHEAD, _SAMPLE_VALUES = 100, 5000
_SHOWN_FIELDS, _SHOWN_CHARACTERS = 30, 40

Test = Callable[[Sequence[Any]], bool]  # Of a field's values.


class Record(NamedTuple):
    line: int  # Where it starts, counting from 1. In Parquet, the number of its row.
    fields: Mapping[str, Any]


class Role(NamedTuple):
    """What a reader looks for. `Table.resolve` says how it is found."""

    noun: str  # For messages.
    setting: str  # The one that names its field.
    names: Sequence[str] = ()  # The usual ones, best first. Those in one string are equally good.
    tests: Sequence[Test] = ()
    needed: bool = True
    asked: str = ""  # By the user, so it must be there.
    usual: str = ""  # A model's, which is taken if it is there.

    def given(self, asked: str | None, usual: str = "") -> Self:
        return self._replace(asked=asked or "", usual=usual)

    def optional(self, by_name_only: bool = True) -> Self:
        return self._replace(needed=False, tests=() if by_name_only else self.tests)

    @property
    def all_names(self) -> list[str]:
        return " ".join(self.names).split()


def field_key(name: str) -> str:
    """What two spellings of one field's name have in common."""
    return name.strip(' \t\n\xa0"\ufeff').casefold()


def number(value: Any) -> float:
    """NaN for what is no finite number. A decimal comma will do."""
    try:
        found = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return found if math.isfinite(found) else math.nan


def mostly(condition: Callable[[Any], object]) -> Test:
    return lambda values: 2 * sum(bool(condition(value)) for value in values) > len(values)


def repeats(values: Sequence[Any]) -> bool:
    return 2 * len(set(map(clean_label, values))) <= len(values)


are_numbers = mostly(lambda value: not math.isnan(number(value)))
are_prose = mostly(lambda value: " " in str(value).strip() or not str(value).isascii())
are_no_credits = mostly(lambda value: not CREDIT.match(str(value)))

TEXT = Role(
    "text",
    "text_field",
    ("text", "content sentence body document", "review message tweet comment"),
    (
        mostly(lambda v: isinstance(v, str) and LETTER.search(v)),
        are_prose,
        lambda v: not repeats(v),
    ),
)
LABEL = Role(
    "label",
    "label_field",
    ("label", "labels class category target y sentiment topic intent rating stars"),
    (
        lambda values: 1 < len(set(map(clean_label, values))) < len(values),
        repeats,
        mostly(lambda value: not _DATE.match(str(value))),
    ),
)
_SIDE = (bool, lambda v: any(isinstance(x, str) and re.search(r"\D", x) for x in v), are_no_credits)
SOURCE = Role(
    "source",
    "text_field",
    ("source", "src", "input", "prompt", "article", "document", "text"),
    _SIDE,
)
TARGET = Role(
    "target",
    "label_field",
    (
        *("target", "tgt", "trg", "output", "response", "completion"),
        *("summary", "highlights", "translation", "reference"),
    ),
    _SIDE,
)


class Table:
    """The records of one file. They are read once, as late as can be."""

    def __init__(
        self,
        records: Iterable[Record],
        name: str,
        roles: Sequence[Role] = (),
        declared: Mapping[str, Sequence[str]] | None = None,
    ):
        self.name, self.roles = name, roles
        self.declared = declared or {}  # For a field of numbers, the name of each.
        self._rest, self._seen = iter(records), list[Record]()

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain(self._seen, self._rest)

    def ahead(self, count: int | None = None) -> list[Record]:
        """At least the first `count` records, or all. Fields are found among all that are seen."""
        self._seen += itertools.islice(self._rest, count and max(count - len(self._seen), 0))
        return self._seen

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain.from_iterable(r.fields for r in self.ahead(1))))

    def present(self, names: Iterable[str]) -> list[str]:
        """The records' own spelling of each of `names` that they have."""
        own = self.names
        spelled = {field_key(name): name for name in reversed(own)}
        found = (name if name in own else spelled.get(field_key(name)) for name in names if name)
        return [name for name in found if name]

    def find(self, name: str) -> str:
        return "".join(self.present([name]))

    def asked(self, name: str, setting: str) -> str:
        """The field that the user named in `setting`, which must be there. "" if none was."""
        if name and not self.find(name):
            raise self.doubt(f"there is no field {name!r}", setting)
        return self.find(name)

    def values(self, field: str) -> list[Any]:
        """A sample of its texts and numbers."""
        records = self.ahead(_RECORDS_AHEAD)
        values = (r.fields.get(field) for r in records[:: len(records) // _SAMPLE_VALUES + 1])
        return [v for v in values if isinstance(v, str | int | float) and v == v and str(v).strip()]

    def resolve(self, *roles: Role) -> list[str]:
        """The field of each role, or "" for one that is not needed and not found.

        It is the one that was asked for; or the model's; or one with a usual name; or the only one
        whose values pass the role's tests, taken in turn. Roles with the same tests share what
        passes, in order. Otherwise the file is ambiguous.
        """
        roles = roles or tuple(self.roles)
        if not self.ahead(1):
            return [""] * len(roles)
        found = [self.asked(role.asked, role.setting) for role in roles]
        is_numbered = all(map(str.isdecimal, self.names))  # A model's number fits no header.
        for index, role in enumerate(roles):
            usual = self.find(role.usual) if is_numbered or not role.usual.isdecimal() else ""
            found[index] = found[index] or ("" if usual in found else usual)
        given, tied = list(found), []
        for index, role in enumerate(roles):
            named = [found[index]] if found[index] else self._named(role, found)
            found[index] = named[0] if len(named) == 1 else ""
            tied.append(len(named) > 1)
        by_name = list(found)
        for index, role in enumerate(roles):
            peers = [i for i, r in enumerate(roles) if r.tests is role.tests and not found[i]]
            needed = [roles[peer] for peer in peers if roles[peer].needed]
            if not (found[index] or tied[index]):
                fitting = self._fitting(role, found, len(needed), len(peers))
                for peer, field in zip(peers, fitting, strict=False):
                    found[peer] = field
            if role.needed and not found[index]:
                nouns = " and the ".join(peer.noun for peer in needed)
                which = "fields hold" if len(needed) > 1 else "field holds"
                settings = " and ".join(dict.fromkeys(peer.setting for peer in needed))
                raise self.doubt(f"cannot tell which {which} the {nouns}", settings)
        for (one, field), (other, same) in itertools.combinations(
            zip(roles, found, strict=True), 2
        ):
            require(
                not field or field != same,
                f"{self.name}: the {one.noun} and the {other.noun} cannot both be {field!r}.",
            )
        if not any(given):
            self._report(roles, found, is_guess=found != by_name)
        return found

    def text(self, record: Record, field: str, spell: Callable[[Any], str] = str) -> str:
        """The text of a field that `record` must have."""
        value = record.fields.get(field)
        if isinstance(value, str):
            return clean(value)
        place = f"{self.name}, line {record.line}"
        field = Table([record], place).asked(field, "text_field or label_field")
        return as_text(record.fields[field], f"{place}, field {field!r}", spell)

    def doubt(self, cause: str, setting: str = "text_field") -> UserError:
        shown = [repr(name[:_SHOWN_CHARACTERS]) for name in self.names]
        listed = ", ".join(shown[:_SHOWN_FIELDS]) + (", ..." if len(shown) > _SHOWN_FIELDS else "")
        return UserError(
            f"{self.name}: {cause}. The fields present are: {listed or 'none'}. Set {setting} to "
            "one of them or, for a table with no header, to the number of a column."
        )

    def _named(self, role: Role, taken: Sequence[str]) -> list[str]:
        for names in role.names:
            if free := [field for field in self.present(names.split()) if field not in taken]:
                return free if len(free) == 1 else list(filter(self.values, free))
        return []

    def _fitting(self, role: Role, taken: Sequence[str], least: int, most: int) -> list[str]:
        left = {f: self.values(f) for f in self.names if f not in taken and role.tests}
        for test in role.tests:
            left = {field: values for field, values in left.items() if values and test(values)}
            if max(least, 1) <= len(left) <= most:
                return list(left)
        return []

    def _report(self, roles: Sequence[Role], found: Sequence[str], is_guess: bool) -> None:
        """Says which fields are read, unless that is plain, and which texts are not."""
        unread = [
            repr(field[:_SHOWN_CHARACTERS])
            for field, value in self._seen[0].fields.items()
            if field not in found and isinstance(value, str) and not CREDIT.match(value)
            if len(value.split(None, 2)) > 2 and LETTER.search(value)
        ]
        read = [(role, field) for role, field in zip(roles, found, strict=True) if field]
        is_plain = all(field_key(field) == role.noun or field.isdecimal() for role, field in read)
        if unread or (not is_plain and (is_guess or len(self.names) > len(read))):
            said = (f"the {role.noun} from the field {field[:40]!r}" for role, field in read)
            settings = " or ".join(dict.fromkeys(role.setting for role, _ in read))
            warn_once(
                f"Reading {' and '.join(said)} of {self.name}"
                f"{', and not ' if unread else ''}{', '.join(unread)}. Set {settings} for another."
            )


def clean(text: str) -> str:
    """`text` as a file would have given it: LF line ends, no mark, no half surrogate pair."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else prepare(text.lstrip("\ufeff"), lowercase=False)


def as_text(value: Any, place: str, spell: Callable[[Any], str] = str) -> str:
    """A field's text, or a number as `spell` writes it. One that is missing is empty."""
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{place}: found {str(value)[:60]} where one text or number belongs. Mend the record, "
            "or name another field."
        )
    return clean(value) if isinstance(value, str) else "" if value is None else spell(value)
