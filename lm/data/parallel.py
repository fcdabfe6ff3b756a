"""Sources and their targets, held in memory: two line-aligned files, or records."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm.data.copies import one_spelling, share_of_copies
from lm.data.formats.files import Source, find_inputs, shown
from lm.data.formats.pair_records import Fields, read_pair_records
from lm.data.formats.texts import read_inputs
from lm.errors import require


class Pair(NamedTuple):
    source: str
    target: str = ""
    line: int = 0


@dataclasses.dataclass(frozen=True)
class Pairs:
    rows: Sequence[Pair]
    name: str = "the input"
    fields: Fields = ("", "")  # The names that the records gave the two sides, if any.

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

    def hold_out(self, group_copies: bool = True) -> tuple["Pairs", "Pairs"]:
        """Nine tenths to train on, and every tenth source, with all its copies, to validate on."""
        sources = one_spelling(self.sources, group_copies)
        held = set(list(dict.fromkeys(sources))[9::10])
        require(held, f"{self.name} has too few pairs to hold a tenth out. Set data.valid.")
        return self.select(s not in held for s in sources), self.select(s in held for s in sources)

    def overlap(self, train: "Pairs") -> float:
        return share_of_copies(train.sources, self.sources)


def read_pairs(
    data: Source, targets: Source | None = None, text_field: str = "", label_field: str = ""
) -> Pairs:
    """Every pair, blank ones too. Only a line feed ends a line, so nothing shifts the alignment.

    Args:
      data: The sources, one to a line; or, with no `targets`, records that hold both sides.
      targets: The target of each line or record of `data`.
      text_field: The field that holds the source, or its number. Unset, it is found if plain.
      label_field: Likewise for the target.
    """
    if not targets:
        return _read(data, text_field, label_field)
    sources, others = read_sources(data, text_field), list(read_inputs(targets, label_field))
    require(
        len(sources) == len(others),
        f"{sources.name} has {len(sources):,} lines, but {shown(targets)} has {len(others):,}. "
        "Each line of one must go with the same line of the other: look for a missing or a "
        "broken line, or a blank one at the end.",
    )
    rows = [row._replace(target=other) for row, other in zip(sources.rows, others, strict=True)]
    return Pairs(rows, sources.name)


def read_sources(data: Source, text_field: str = "") -> Pairs:
    """A pair with a blank target for each line, blank ones too, or each record. "-" is stdin."""
    return _read(data, text_field, None)


def _read(data: Source, text_field: str, label_field: str | None) -> Pairs:
    rows: list[Pair] = []
    for path in find_inputs(data):
        found, fields = read_pair_records(path, text_field, label_field)
        rows += map(Pair._make, found)
    require(rows, f"{shown(data)} is empty. Give a file that holds text.")
    return Pairs(rows, shown(data), fields)
