"""Texts with one label each, held in memory."""

import collections
import dataclasses
import functools
import hashlib
import logging
import zlib
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np

from lm.data.copies import one_spelling, share_of_copies
from lm.data.formats.fields import clean
from lm.data.formats.files import Source, encoded_as, shown
from lm.data.formats.texts import NO_FIELDS, Example, Fields, align, read_examples, read_targets
from lm.data.labels import clean_label, in_order, settle, unify
from lm.errors import UserError, require
from lm.text.tokenizer import TwoTexts

_ENOUGH_HELD_OUT = 200
_MOST_LONE_LABELS = 100

Rows = TypeVar("Rows", bound="Labelled")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Labelled:
    texts: Sequence[str]  # A pair is `TwoTexts`, and may be given as a tuple.
    labels: Sequence[str]
    name: str = "the examples"
    text_field: str = ""  # As found in the file.
    label_field: str = ""
    first_line: int = 1
    unlabelled: int = 0  # The rows that were left out.

    def __post_init__(self) -> None:
        if len(self.texts) and not isinstance(self.texts[0], str):
            object.__setattr__(self, "texts", list(map(as_input, self.texts)))
        texts, labels = len(self.texts), len(self.labels)
        require(
            texts == labels,
            f"{self.name}: there are {texts:,} texts and {labels:,} labels. Give one for each.",
        )

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def is_paired(self) -> bool:
        return any(isinstance(text, TwoTexts) for text in self.texts[:1])

    @functools.cached_property
    def classes(self) -> list[str]:
        return in_order(self.labels)

    @property
    def fields(self) -> Fields:
        return Fields(self.text_field, self.label_field)

    @property
    def strata(self) -> "Labelled":
        """With the classes that a split deals out evenly."""
        return self

    @functools.cached_property
    def digest(self) -> str:
        parts = (part.encode() for part in (*self.labels, *self.texts))
        return hashlib.sha256(b"\xff".join(parts)).hexdigest()

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """Each label's index in `classes`, or -1."""
        index = {label: i for i, label in enumerate(classes)}
        return np.array([index.get(label, -1) for label in self.labels], np.int32)

    def select(self, rows: Sequence[int] | np.ndarray) -> Self:
        texts, labels = ([part[row] for row in rows] for part in (self.texts, self.labels))
        return dataclasses.replace(self, texts=texts, labels=labels)

    def with_unlabelled(self, texts: Sequence[str]) -> "Labelled":
        labels = [*self.labels, *[""] * len(texts)]
        return dataclasses.replace(self, texts=[*self.texts, *texts], labels=labels)

    def folds(self, count: int, group_copies: bool = True) -> np.ndarray:
        """Each row's fold, from 0. The rows' order has no say.

        Each class is dealt out evenly, and copies of a text stay together. The only text of its
        class is in no fold, -1, so that it is always trained on.
        """
        spelt, strata = one_spelling(self.texts, group_copies), self.strata
        pairs = sorted(set(zip(spelt, strata.labels, strict=True)))
        owners = dict(pairs)
        members: dict[str, list[str]] = {label: [] for label in strata.classes}
        for text in sorted(owners, key=lambda text: zlib.crc32(text.encode())):
            members[owners[text]].append(text)
        needed = {text for text, label in pairs if len(members[label]) < 2}
        dealt = (text for texts in members.values() for text in texts if text not in needed)
        fold = {text: turn % count for turn, text in enumerate(dealt)}
        return np.array([fold.get(text, -1) for text in spelt])

    def hold_out(self, group_copies: bool = True) -> tuple["Labelled", "Labelled"]:
        """Nine tenths of each class to train on, and a tenth to validate on."""
        held = self.folds(10, group_copies) == 0
        require(
            held.any(),
            f"{self.name} has one text for each label, so none can be held out. Check that "
            "label_field names the labels; add rows; or set data.valid.",
        )
        return self._split(held)

    def overlap(self, train: "Labelled") -> float:
        return share_of_copies(train.texts, self.texts)

    def trials(self, valid: "Labelled", more: bool = False) -> list[tuple["Labelled", "Labelled"]]:
        """Pairs to fit and test on: these and `valid`, and if those are few or `more`, 5 folds."""
        # Each row has a score for every class, so with many classes fewer rows say enough.
        enough = _ENOUGH_HELD_OUT if len(self.classes) < 100 else _ENOUGH_HELD_OUT // 4
        if not more and (len(valid) >= enough or len(self) >= 10 * enough):
            return [(self, valid)]
        folds = self.folds(5)
        return [(self, valid), *(self._split(folds == fold) for fold in range(folds.max() + 1))]

    def _split(self, held: np.ndarray) -> tuple["Labelled", "Labelled"]:
        return self.select(np.flatnonzero(~held)), self.select(np.flatnonzero(held))

    def require_classes(self) -> None:
        require(
            len(self.classes) > 1,
            f"{self.name}, line {self.first_line}: this row and all others have the label "
            f"{self.labels[0]!r}, and a classifier needs two classes. Add rows of another, or "
            "check that label_field names the labels.",
        )
        lone = [label for label, rows in collections.Counter(self.labels).items() if rows == 1]
        require(
            len(lone) <= max(_MOST_LONE_LABELS, len(self) / 2),
            f"{self.name}: most rows have a label of their own. Check that label_field names the "
            "labels.",
        )
        if lone:
            shown = ", ".join(repr(label[:40]) for label in lone[:10])
            _log.warning(
                "Labels with only one row in %s, perhaps by mistake: %s.", self.name, shown
            )


def as_input(text: str | Sequence[str]) -> str:
    """A text or a pair of them from Python, as a file would have given it."""
    if isinstance(text, TwoTexts):
        text = text.first, text.second
    if isinstance(text, str):
        return clean(text)
    parts = text if isinstance(text, tuple | list | np.ndarray) else ()
    if len(parts) != 2 or not all(isinstance(part, str) for part in parts):
        raise UserError(f"An input is a text, or a tuple of two, and not {str(text)[:80]}.")
    return TwoTexts(*map(clean, text))


def read_labelled(
    source: Source,
    text_field: str = "",
    label_field: str = "",
    targets: Source | None = None,
    known: Sequence[str] = (),
    usual: Fields = NO_FIELDS,
    encoding: str = "",
    relabel: str = "",
    numbered: bool = False,
    pairs: bool = True,
) -> Labelled:
    """Reads texts and their labels. Rows with no label are left out, counted and reported.

    Args:
      source: A file, a folder or a glob.
      text_field: The field that holds the text, or its number. Unset, it is found if it is plain.
      label_field: Likewise for the label.
      targets: A file with the label of each text on a line, if `source` has none.
      known: A model's labels, whose spelling is followed.
      usual: A model's fields, which are taken if they are there and no others are set.
      encoding: That of a file that is not Unicode.
      relabel: What settles labels that are in doubt: any `OLD=NEW`, and "exact" or "merge".
      numbered: Whether the order of `known` says which number stands for each.
      pairs: Whether to read two texts, if `text_field` is "FIRST,SECOND" or they have usual names.
    """
    name, asked = shown(source), Fields(text_field, "" if targets else label_field)
    mode: Literal["unread", "needed"] = "unread" if targets else "needed"
    rows = list(read_examples(source, asked, usual, mode, known, encoding=encoding, pairs=pairs))
    labels = [row.label for row in rows]
    if targets:
        rows, labels = align(
            rows, [row.text for row in rows], read_targets(targets, label_field, encoding)
        )
        labels = list(map(clean_label, labels))
    with encoded_as("") as reading:
        if reading.former:
            labels = unify(labels, known, name, numbered=True, merge=True)
        else:
            labels = settle(labels, [row.line for row in rows], known, name, relabel, numbered)
    return labelled_rows(Labelled, rows, [label or None for label in labels], name)


def labelled_rows(kind: type[Rows], rows: list[Example], labels: list[Any], name: str) -> Rows:
    """Those whose label is not None. The others are counted and reported."""
    require(
        len({isinstance(row.text, TwoTexts) for row in rows}) == 1,
        f"Only some files of {name} hold pairs of texts. Give one sort, or set text_field.",
    )
    require(
        len(rows) == len(labels),
        f"{name}: there are {len(rows):,} texts and {len(labels):,} labels. Give one for each.",
    )
    kept = [index for index, label in enumerate(labels) if label is not None]
    require(kept, f"No row of {name} has a label. Fill them in, or set label_field.")
    if unlabelled := len(rows) - len(kept):
        line = next(row.line for row, label in zip(rows, labels, strict=True) if label is None)
        _log.warning(
            "Left out %d of the %d rows of %s, which have no label. The first is on line %d.",
            *(unlabelled, len(rows), name, line),
        )
    texts, own = [rows[index].text for index in kept], [labels[index] for index in kept]
    return kind(texts, own, name, *rows[0].found, rows[kept[0]].line, unlabelled)


def read_unlabelled(source: Source, text_field: str = "", usual: str = "") -> list[Example]:
    """A row for each line or record. Any labels are taken off the texts. "-" is stdin."""
    return list(read_examples(source, Fields(text_field), Fields(usual), pairs=True))
