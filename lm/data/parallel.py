"""Sources and their targets, held in memory: two line-aligned files, or records."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from lm.data.copies import every_tenth, share_of_copies
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import SOURCE, TARGET, Record, Role, Table
from lm.data.formats.files import Source, find_regular, shown
from lm.data.formats.records import open_records, open_table
from lm.data.formats.texts import NO_FIELDS, Fields, align, empty, holds_records, read_targets
from lm.errors import UserError, require

WITH_INPUT = "+input"  # At the end of a `text_field`: an instruction, and any input after it.
INSTRUCTION = Role("instruction", "text_field", ("instruction",), needed=False)
_INPUTS = ("input", "context", "article", "document")

_log = logging.getLogger(__name__)


class Pair(NamedTuple):
    source: str
    target: str = ""
    line: int = 0


@dataclasses.dataclass(frozen=True)
class Pairs:
    noun: ClassVar[str] = "pairs"

    rows: Sequence[Pair]
    name: str = "the input"
    fields: Fields = NO_FIELDS  # The names that the records gave the two sides, if any.

    @classmethod
    def of(cls, sources: Iterable[str], targets: Iterable[str] | None = None) -> "Pairs":
        sides = [list(sources)] if targets is None else [list(sources), list(targets)]
        require(
            len(sides[0]) == len(sides[-1]),
            f"There are {len(sides[0]):,} sources and {len(sides[-1]):,} targets. Give one each.",
        )
        rows = (Pair(*texts) for texts in zip(*sides, strict=True))
        return cls([row._replace(line=line) for line, row in enumerate(rows, 1)])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sources(self) -> list[str]:
        return [row.source for row in self.rows]

    @property
    def targets(self) -> list[str]:
        return [row.target for row in self.rows]

    @functools.cached_property
    def digest(self) -> str:
        texts = (text.encode() for row in self.rows for text in row[:2])
        return hashlib.sha256(b"\xff".join(texts)).hexdigest()

    def select(self, keep: Iterable[bool]) -> "Pairs":
        return dataclasses.replace(self, rows=list(itertools.compress(self.rows, keep)))

    def head(self, max_bytes: int) -> "Pairs":
        """Those that begin within the first `max_bytes`, so at least one."""
        sizes = (len((row.source + row.target).encode()) for row in self.rows)
        return self.select(start < max_bytes for start in itertools.accumulate(sizes, initial=0))

    @property
    def groups(self) -> list[str]:
        """For each pair, the text whose copies stay on one side of a split."""
        return self.sources

    def hold_out(self, group_copies: bool = True) -> tuple["Pairs", "Pairs"]:
        """Nine tenths to train on, and every tenth source, with all its copies, to validate on."""
        held = every_tenth(self.sources, group_copies, self.name, "pairs")
        return self.select(~held), self.select(held)

    def overlap(self, train: "Pairs") -> float:
        return share_of_copies(train.sources, self.sources)


def read_pairs(
    data: Source,
    targets: Source | None = None,
    text_field: str = "",
    label_field: str = "",
    encoding: str = "",
) -> Pairs:
    """Every pair, blank ones too. Only a line feed ends a line, so nothing shifts the alignment.

    Args:
      data: The sources, one to a line; or, with no `targets`, records that hold both sides.
      targets: The target of each line or record of `data`.
      text_field: The field that holds the source, or its number. Unset, it is found if plain.
      label_field: Likewise for the target.
      encoding: That of a file that is not Unicode.
    """
    if not targets:
        return _read(data, _source_role(text_field), TARGET.given(label_field), encoding)
    sources = read_sources(data, text_field, encoding=encoding)
    others = read_targets(targets, label_field, encoding)
    rows, others = align(list(sources.rows), sources.sources, others)
    require(
        len(rows) == len(others),
        f"{sources.name} has {len(rows):,} lines, but {shown(targets)} has {len(others):,}. Each "
        "line of one must go with the same line of the other: look for a missing or a broken line.",
    )
    return Pairs([r._replace(target=t) for r, t in zip(rows, others, strict=True)], sources.name)


def read_sources(data: Source, text_field: str = "", usual: str = "", encoding: str = "") -> Pairs:
    """A pair with a blank target for each line, blank ones too, or each record. "-" is stdin.

    `usual` is a model's field, which is taken if it is there and no other is set.
    """
    return _read(data, _source_role(text_field, usual), TARGET._replace(needed=False), encoding)


def stream_pairs(data: Source, asked: Fields, usual: Fields, targets: bool) -> Iterator[Pair]:
    """The rows of `read_pairs`, or without `targets` of `read_sources`, as they arrive."""
    source = _source_role(asked.text, usual.text)
    target = TARGET.given(asked.label, usual.label)._replace(needed=targets)
    return (row for row, _ in _rows(open_inputs(data), source, target, shown(data)))


def holds_responses(source: Source, text_field: str = "", label_field: str = "") -> bool:
    """Whether its first record has both fields or, with none named, the usual two and no `text`."""
    file, prompt = find_regular(source)[0], text_field.removesuffix(WITH_INPUT)
    if not holds_records(file, prompt):
        return False
    if label_field.isdecimal():  # A table with no header has no names to go by.
        return True
    with contextlib.suppress(UserError):  # If it is unreadable, the reader of plain text says why.
        roles = SOURCE.given("", prompt or "prompt"), TARGET.given(label_field)
        table = open_records(Input(file), *roles, INSTRUCTION)
        is_instructed = table.find("instruction") and not file.reading.former
        responses = ["response", "completion", *["output"] * bool(is_instructed)]
        has_prompt = table.find(prompt) if prompt else table.find("prompt") or is_instructed
        is_text = not label_field and table.find("text")
        return bool(
            not is_text
            and has_prompt
            and table.present([label_field] if label_field else responses)
        )
    return False


def read_responses(
    data: Source, targets: Source | None = None, text_field: str = "", label_field: str = ""
) -> Pairs:
    """As `read_pairs`, less those that are not `answered`."""
    return answered(read_pairs(data, targets, text_field, label_field))


def answered(pairs: Pairs) -> Pairs:
    """Less those with a blank response, which are counted and reported."""
    kept = [bool(text.strip()) for text in pairs.targets]
    require(any(kept), f"All the {pairs.noun} of {pairs.name} have no response. Fill them in.")
    if not all(kept):
        _log.warning(
            "Left out %d of %d %s of %s, which have no response. The first is on line %d.",
            *(kept.count(False), len(pairs), pairs.noun, pairs.name),
            pairs.rows[kept.index(False)].line,
        )
    return pairs.select(kept)


def _source_role(asked: str, usual: str = "") -> Role:
    return SOURCE.given(*("" if field.endswith(WITH_INPUT) else field for field in (asked, usual)))


def _read(data: Source, source: Role, target: Role, encoding: str) -> Pairs:
    rows, fields = zip(
        *_rows(open_inputs(data, encoding), source, target, shown(data)), strict=True
    )
    return Pairs(list(rows), shown(data), fields[-1])


def _rows(
    files: Iterable[Input], source: Role, target: Role, name: str
) -> Iterator[tuple[Pair, Fields]]:
    """Each row, with the names of its fields if it has any."""
    row = None
    for opened in files:
        if table := _open(opened, source, target):
            rows = record_pairs(table, source, target, bool(opened.file.reading.former))
        else:
            require(
                not target.needed or opened.is_blank(),
                f"{opened.name} holds no targets. Give a file of them (--targets, or in a config "
                "data.train_targets and data.valid_targets), or pairs as .tsv, .csv or .jsonl.",
            )
            rows = ((Pair(line, "", number), Fields()) for number, line in enumerate(opened, 1))
        for row in rows:
            yield row
    if row is None:
        raise empty(name)


def record_pairs(
    table: Table, source: Role, target: Role, is_former: bool = False
) -> Iterator[tuple[Pair, Fields]]:
    """The pair in each record, with the names of its fields."""
    inputs: tuple[str, ...] = ()
    names = ["instruction", *(["prompt"] if table.present(_INPUTS) else [])]
    if table.present(names) and not (source.asked or table.find(source.usual) or is_former):
        # Beside anything but a `target`, a `source` says where the record came from.
        inputs = (*_INPUTS, "source") if table.find("target") else _INPUTS
        given = Role("input", "text_field", inputs, needed=False)
        first, second, _ = table.resolve(
            INSTRUCTION._replace(names=names, needed=True), target, given
        )
        inputs = tuple(
            field for field in dict.fromkeys([*table.present(inputs), *inputs]) if field != second
        )
    else:
        first, second = table.resolve(source, target)
    second = second if target.needed else ""
    fields = Fields() if first.isdecimal() else Fields(first + WITH_INPUT * bool(inputs), second)
    for record in table:
        text = table.text(record, first)
        if inputs:
            parts = [text, *(table.text(record, f) for f in inputs if f in record.fields)]
            text = "\n\n".join(filter(str.strip, parts))
        yield Pair(text, second and table.text(record, second), record.line), fields


def _open(opened: Input, source: Role, target: Role) -> Table | None:
    """In a file of sources alone, tabs and braces are text unless a field is named."""
    file, field = opened.file, source.asked or source.usual
    is_tatoebas = "\tCC-BY" in "".join(opened.sample()[:1]) if file.format == "text" else False
    if not (target.needed or is_tatoebas or file.is_pipe or holds_records(file, field)):
        return None
    table = open_table(opened, source, target, INSTRUCTION)
    return table and Table(map(_flattened, table), table.name, table.roles)


def _flattened(record: Record) -> Record:
    """Hugging Face's data sets nest the two sides: `{"translation": {"de": ..., "en": ...}}`."""
    fields: dict[str, Any] = {}
    for key, value in record.fields.items():
        fields |= value if isinstance(value, Mapping) else {key: value}
    return Record(record.line, fields)
