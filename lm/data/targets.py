"""Texts with several labels, or with a number. Both are `Labelled`, and split as it does."""

import ast
import collections
import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lm.data.copies import one_spelling
from lm.data.formats.fields import LABEL, LETTER, Record, Table, are_numbers, number
from lm.data.formats.files import Source, shown
from lm.data.formats.texts import (
    BETWEEN_LABELS,
    NO_FIELDS,
    Example,
    Fields,
    align,
    read_examples,
    read_targets,
)
from lm.data.labelled import Labelled, labelled_rows
from lm.data.labels import clean_label, in_order, is_missing, unify
from lm.errors import UserError, require, warn_once

MOST_CELLS = 100_000_000  # Rows times labels.
LABELS = LABEL._replace(
    names=("label labels", "tags tag categories category genres genre topics topic classes class"),
    tests=(),
)
NUMBER = LABEL._replace(
    names=("label", "score target y value rating stars labels"), tests=(are_numbers,)
)
_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
_UNMARKED = {"-1", *_MISSING}  # In a column for each label: the row was not labelled.
_MARKS = _YES | _NO | _UNMARKED
_SLOT = re.compile(rf"({'|'.join(LABELS.all_names)})[ _.-]?\d*", re.IGNORECASE)  # As "Tag 2".
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POINTED = re.compile(r"[-+]?[1-9]\d{0,2}([. ]\d{3})+(,\d+)?")  # As 1.250,5 or 1 250,5.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MultiLabelled(Labelled):
    """Each of `labels` is a row's labels with tabs between. They may be given as lists."""

    def __post_init__(self) -> None:
        joined = [x if isinstance(x, str) else _joined(map(clean_label, x)) for x in self.labels]
        object.__setattr__(self, "labels", joined)
        super().__post_init__()

    @functools.cached_property
    def sets(self) -> list[list[str]]:
        return [label.split(BETWEEN_LABELS) if label else [] for label in self.labels]

    @functools.cached_property
    def classes(self) -> list[str]:
        return in_order(label for own in self.sets for label in own)

    @functools.cached_property
    def strata(self) -> Labelled:
        """By each row's rarest label."""
        sizes = collections.Counter(label for own in self.sets for label in own)
        rarest = [min(own, key=sizes.__getitem__, default="") for own in self.sets]
        return Labelled(self.texts, rarest)

    def folds(self, count: int, group_copies: bool = True) -> np.ndarray:
        """No fold holds all the rows of a label, so every model of them knows every label."""
        folds, spelt = super().folds(count, group_copies), one_spelling(self.texts, group_copies)
        rows = collections.defaultdict[str, list[int]](list)
        for row, own in enumerate(self.sets):
            for label in own:
                rows[label].append(row)
        needed = {min(spelt[i] for i in own) for own in rows.values() if not np.ptp(folds[own])}
        return np.where([text in needed for text in spelt], -1, folds)

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """float32 `[N, K]`: 1 where a row has a label."""
        index = {label: i for i, label in enumerate(classes)}
        truth = np.zeros((len(self), len(classes)), np.float32)
        for row, own in enumerate(self.sets):
            truth[row, [index[label] for label in own if label in index]] = 1
        return truth

    def require_classes(self) -> None:
        require(
            len(set(self.labels)) > 1,
            f"{self.name}: all rows have the same labels. Check that label_field names them.",
        )
        require(
            len(self) * len(self.classes) <= MOST_CELLS,
            f"{self.name} has {len(self):,} rows and {len(self.classes):,} labels, and their "
            f"product may be at most {MOST_CELLS:,}. Check label_field, or drop the rarest labels.",
        )


@dataclasses.dataclass(frozen=True)
class Rated(Labelled):
    """Each of `labels` is a number, written out. They may be given as numbers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", [repr(float(x)) for x in self.labels])
        super().__post_init__()

    @functools.cached_property
    def classes(self) -> list[str]:
        return ["value"]

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.array(self.labels, float)

    @functools.cached_property
    def strata(self) -> Labelled:
        """By quartile."""
        quartiles = np.quantile(self.values, [0.25, 0.5, 0.75] if len(self) >= 20 else [])
        return Labelled(self.texts, list(map(str, quartiles.searchsorted(self.values))))

    def targets(self, classes: Sequence[str] = ()) -> np.ndarray:
        """`[N, 1]`."""
        return self.values[:, None]

    def require_classes(self) -> None:
        require(
            np.ptp(self.values),
            f"{self.name}: every row has the number {self.labels[0]}. Check that label_field "
            "names the numbers.",
        )


def read_rated(
    source: Source,
    text_field: str = "",
    label_field: str = "",
    targets: Source | None = None,
    usual: Fields = NO_FIELDS,
    pairs: bool = True,
) -> Rated:
    """As `read_labelled`, with a number for each text."""
    name, asked = shown(source), Fields(text_field, "" if targets else label_field)
    mode: Any = "unread" if targets else "needed"
    rows = list(read_examples(source, asked, usual, mode, pairs=pairs, role=NUMBER))
    cells = [row.label for row in rows]
    if targets:
        rows, cells = align(rows, [row.text for row in rows], read_targets(targets, label_field))
    values = numbers_in(cells, [row.line for row in rows], shown(targets or source))
    return labelled_rows(Rated, rows, [None if np.isnan(x) else x for x in values], name)


def numbers_in(cells: Sequence[str], lines: Sequence[int], name: str) -> np.ndarray:
    """NaN for one that is missing. The other cells say whether the comma of 1,250 is decimal."""
    cells = [clean_label(cell).replace("\u2212", "-") for cell in cells]
    if any("," in cell and _POINTED.fullmatch(cell) for cell in cells):
        cells = [re.sub("[. ]", "", x) if _POINTED.fullmatch(x) else x for x in cells]
    elif (commas := [cell for cell in cells if "," in cell]) and all(
        map(_GROUPED.fullmatch, commas)
    ):
        require(
            any(
                "." in cell or cell.count(",") > 1 or re.search(r"^\d\d+$", cell) for cell in cells
            ),
            f"{name}, line {lines[cells.index(commas[0])]}: the comma of {commas[0]} may mark "
            "decimals or thousands. Write the numbers with a point, and no commas.",
        )
        cells = [cell.replace(",", "") for cell in cells]
    values = np.array(list(map(number, cells)))
    for row in np.flatnonzero(np.isnan(values)).tolist():
        require(
            is_missing(cells[row]),
            f"{name}, line {lines[row]}: {cells[row][:40]!r} is not a finite number. Mend it, or "
            "set label_field. For classes, use --config=classify.",
        )
    return values


def read_multilabelled(
    source: Source,
    text_field: str = "",
    label_field: str = "",
    targets: Source | None = None,
    known: Sequence[str] = (),
    usual: Fields = NO_FIELDS,
    separator: str = "",
    pairs: bool = True,
) -> MultiLabelled:
    """As `read_labelled`, with any number of labels for each text.

    They are a list, a cell with a `separator` between them, a column for each (`label_field` may
    list those, with commas between), or a row for each. A blank cell means that none applies.
    """
    name, are_columns = shown(source), "," in label_field
    asked = Fields(text_field, "" if targets or are_columns else label_field)
    mode: Any = "unread" if targets else "optional"
    found = read_examples(source, asked, usual, mode, known, pairs=pairs, role=LABELS, several=True)
    rows, sets = list(found), list[Any]()
    if targets:
        rows, cells = align(rows, [row.text for row in rows], read_targets(targets, label_field))
        sets = label_sets(cells, known, separator)
    elif rows[0].fields is None:
        sets = label_sets([row.label for row in rows], known, separator)
    else:
        fields, sets = _from_fields(rows, name, label_field, usual.label, known, separator)
        rows[0] = rows[0]._replace(found=Fields(rows[0].found.text, ",".join(fields)))
    require(any(sets), f"No row of {name} has a label. Fill them in, or set label_field.")
    every = [label for own in sets for label in own or ()]
    spelt = dict(zip(every, unify(every, known, name), strict=True))
    sets = [own and [spelt[label] for label in own] for own in sets]
    if all(len(own or ()) <= 1 for own in sets):
        rows, sets = _gathered(rows, sets, name)
    return labelled_rows(MultiLabelled, rows, sets, name)


def label_sets(cells: Sequence[str], known: Sequence[str], separator: str) -> list[list[str]]:
    """The labels in each cell. Unset, `separator` is a semicolon, a bar or a comma."""
    distinct, whole = set(cells), set(known)
    lists = {cell: _listed(cell) for cell in distinct}
    plain = [cell for cell in distinct if lists[cell] is None and cell not in whole]
    if any(BETWEEN_LABELS in cell for cell in plain):
        separator = separator or BETWEEN_LABELS
    guessed = "" if separator else next((x for x in ";|" if any(x in c for c in plain)), "")
    separator = separator or guessed
    if not separator:  # A comma is often part of a name, whose parts then occur nowhere else.
        parts = (set(map(str.strip, cell.split(","))) for cell in {*plain, *whole})
        uses = collections.Counter(part for own in parts for part in own)
        separator = "," if max(uses.values(), default=0) > 1 else BETWEEN_LABELS
    for cell in distinct:
        own = lists[cell]
        if own is None:
            own = (
                [cell]
                if cell in whole
                else cell.replace(BETWEEN_LABELS, separator).split(separator)
            )
        lists[cell] = list(filter(None, map(clean_label, own)))
    names = {label for own in lists.values() for label in own or ()} | whole
    beside = {label for own in lists.values() if own and own[1:] for label in own}
    for cell in plain:
        own = list(map(str.strip, re.split("[;|,]", cell)))
        if guessed and names.issuperset(own):  # Typed with another separator than the rest.
            lists[cell] = own
        if cell.lower() in _MISSING and (beside or whole) and cell not in beside:
            lists[cell] = []  # As R and others write a blank.
    sets: list[Any] = [lists[cell] for cell in cells]
    # Lists such as [0, 1, 0] mark the labels by their places.
    is_marks = len(set(map(len, sets))) == 1 and all(set(own) <= {"0", "1"} for own in sets)
    if is_marks and any(len(set(own)) < len(own) for own in sets):
        return [[str(i) for i, mark in enumerate(own) if mark == "1"] for own in sets]
    return sets


def _listed(cell: str) -> list[Any] | None:
    """A list as Python or JSON writes it into a table's cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        if ("," in cell or " " not in cell) and not isinstance(x := ast.literal_eval(cell), dict):
            return list(x)
    quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)  # NumPy puts no commas between.
    return list(map("".join, quoted)) or cell[1:-1].split("," if "," in cell else None)


def _from_fields(
    rows: Sequence[Example], name: str, asked: str, usual: str, known: Sequence[str], separator: str
) -> tuple[list[str], list[Any]]:
    """The fields that hold the labels, and each row's labels, or None if it was not labelled."""
    table = Table((Record(row.line, row.fields or {}) for row in rows), name)
    records, found = table.ahead(), rows[0].found
    others = [field for field in table.names if field not in (found.text, *found.text.split(","))]

    @functools.cache
    def marks(field: str) -> list[str]:
        return [clean_label(record.fields.get(field)).lower() for record in records]

    def is_marks(field: str) -> bool:
        """But for a few slips, which must not make the column vanish."""
        filled = list(filter(None, marks(field)))
        return 10 * sum(x not in _MARKS for x in filled) < len(filled) and bool(
            {*filled} - _MISSING
        )

    def are_names(fields: Sequence[str]) -> bool:
        cells = {cell for field in fields for cell in marks(field)} - _MISSING - {""}
        return len(fields) > 1 and 2 * sum(bool(LETTER.search(x)) for x in cells - _MARKS) > len(
            cells
        )

    def lines(value: Any, cell: str) -> str:
        """In a spreadsheet's cell, each label may have a line of its own."""
        if not isinstance(value, str) or "\n" not in value or _listed(cell) is not None:
            return cell
        return (separator or ";").join(clean_label(x).rstrip(",;|") for x in value.splitlines())

    stems = {field: slot[1].lower() for field in others if (slot := _SLOT.fullmatch(field))}
    columns = [table.asked(field, "label_field") for field in asked.split(",") if "," in asked]
    if not asked and len(own := table.present(usual.split(","))) > 1:
        columns = [table.asked(field, "label_field") for field in usual.split(",")]
    elif not asked and len(set(stems.values())) == 1 and are_names(list(stems)):
        columns = list(stems)
    elif not asked and (not found.label or is_marks(found.label)):
        own = list(filter(is_marks, others))
        if (len(own) > 1 and len({row.text for row in rows}) > 0.9 * len(rows)) or len(own) > 2:
            columns = own
            warn_once(f"Reading a label from each of these columns of {name}: {', '.join(own)}.")
    if are_names(columns) and not any(map(is_marks, columns)):
        named = ((clean_label(record.fields.get(x)) for x in columns) for record in records)
        return columns, [[x for x in own if x and x.lower() not in _MISSING] for own in named]
    if columns:
        for field in (field for field in columns if set(marks(field)) - _MARKS):
            row = next(i for i, x in enumerate(marks(field)) if x not in _MARKS)
            raise UserError(
                f"{name}, line {rows[row].line}: {field!r} holds {marks(field)[row][:40]!r}, and a "
                "label's column holds 1 or 0. Mend it, or set label_field."
            )
        names = list(map(clean_label, columns))
        return columns, [
            None
            if _UNMARKED & {*own}
            else [x for x, m in zip(names, own, strict=True) if m in _YES]
            for own in zip(*map(marks, columns), strict=True)
        ]
    if found.label:
        cells = [lines((row.fields or {}).get(found.label), row.label) for row in rows]
        return [found.label], label_sets(cells, known, separator)
    listed = [f for f in others if any(isinstance(r.fields.get(f), list) for r in records)]
    if len(candidates := listed or others) != 1:
        raise table.doubt("cannot tell which field or columns hold the labels", "label_field")
    values = (record.fields.get(candidates[0]) for record in records)
    cells = [repr(x) if isinstance(x, list) else lines(x, clean_label(x)) for x in values]
    return candidates, label_sets(cells, known, separator)


def _gathered(
    rows: Sequence[Example], sets: Sequence[Any], name: str
) -> tuple[list[Example], list[Any]]:
    """With a row for each label, the rows of one text are one example."""
    blank = [row.line for row, own in zip(rows, sets, strict=True) if own and not row.text.strip()]
    if len(blank) > max(1, len(rows) / 20):
        raise UserError(
            f"{name}, line {blank[0]}: {len(blank):,} rows have a label and no text, as merged "
            "cells leave them. Repeat the text in each of its rows, or remove them."
        )
    firsts, labels = dict[str, Example](), dict[str, Any]()
    for row, own in zip(rows, sets, strict=True):
        firsts.setdefault(text := " ".join(row.text.split()), row)
        earlier = labels.get(text)
        labels[text] = earlier if own is None else [*(earlier or ()), *own]
    if len(firsts) < len(rows):
        _log.info("The %d rows have one label each, and hold %d texts.", len(rows), len(firsts))
    return list(firsts.values()), list(labels.values())


def _joined(labels: Iterable[str]) -> str:
    return BETWEEN_LABELS.join(in_order(filter(None, labels)))
