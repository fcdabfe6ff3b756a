"""Which rows a run trains on: all but a fold, all but the validation data, and a limit."""

import dataclasses
import zlib
from typing import Any, TypeVar

import numpy as np

from lm.data import Corpus, Labelled
from lm.data.copies import one_spelling
from lm.errors import require, warn_once
from lm.problem.protocol import Setup, Splits

Kind = TypeVar("Kind", bound=Splits[Any])


def split(
    setup: Setup,
    given: Any,
    valid: Any = None,
    kind: type[Kind] = Splits,  # type: ignore[assignment]
    **more: Any,
) -> Kind:
    """A problem's data, as `data.folds` and `data.limit` ask. Without `valid`, a tenth is held out.

    A part is a `Corpus`, or has `hold_out`, `groups` (a text for each row, whose copies stay in one
    fold), and either `rows` or `select(indices)`. `more` are further fields of `kind`.
    """
    data, fold = setup.data, None
    require(data.folds == 0 or data.folds >= 2, f"Give 2 or more folds, not {data.folds}.")
    require(data.limit >= 0, f"data.limit must be 0 (no limit) or more, not {data.limit}.")
    train = given
    if data.folds:
        train, fold = _without_fold(train, setup.seed % data.folds, data.folds, data.group_copies)
    whole = train if valid is None and not data.limit else None
    if valid is None:
        train, valid = train.hold_out(data.group_copies)
    if data.limit:
        train = _limited(train, data.limit, setup.seed)
    return kind(train, valid, fold=fold, whole=whole, is_split=True, **more)


def count_rows(part: Any) -> int:
    """What `data.limit` counts."""
    return part.count_rows() if isinstance(part, Corpus) else len(part)


def _without_fold(part: Any, index: int, count: int, group_copies: bool) -> tuple[Any, Any]:
    if isinstance(part, Corpus):
        return part.without_fold(index, count, group_copies)
    if isinstance(part, Labelled):
        folds = part.folds(count, group_copies)
    else:
        texts = one_spelling(part.groups, group_copies)
        distinct = sorted(set(texts), key=lambda text: (zlib.crc32(text.encode()), text))
        dealt = {text: turn % count for turn, text in enumerate(distinct)}
        folds = np.array([dealt[text] for text in texts])
    require(
        folds.max() == count - 1,
        f"{part.name} has too few distinct rows for {count} folds. Ask for fewer, or add rows.",
    )
    if lone := np.flatnonzero(folds < 0).tolist():  # To test none of these would flatter a model.
        texts = one_spelling(part.texts, group_copies)
        folds[lone] = [zlib.crc32(texts[row].encode()) % count for row in lone]
    return _rows(part, folds != index), _rows(part, folds == index)


def _limited(part: Any, limit: int, seed: int) -> Any:
    """A sample that the seed draws. It holds every smaller one of that seed."""
    if limit >= (size := count_rows(part)):
        if limit > size:
            warn_once(f"data.limit is {limit:,}, and there are only {size:,} rows to train on.")
        return part
    if isinstance(part, Corpus):
        return part.sample(limit, seed)
    turns = np.random.default_rng(seed).permutation(size)
    if isinstance(part, Labelled):
        classes = part.strata.targets(part.strata.classes)
        sizes = np.bincount(classes)
        require(
            limit >= len(sizes),
            f"data.limit={limit} cannot hold a row of each of the {len(sizes)} classes. Raise it.",
        )
        ranks = np.argsort(np.lexsort((turns, classes))) - (np.cumsum(sizes) - sizes)[classes]
        # Each class's first row leads, and the others are spread evenly through the order.
        turns = np.argsort(np.lexsort((turns, (ranks + 0.5) / sizes[classes] * (ranks > 0))))
    return _rows(part, turns < limit)


def _rows(part: Any, kept: np.ndarray) -> Any:
    indices = np.flatnonzero(kept).tolist()
    if hasattr(part, "rows"):
        return dataclasses.replace(part, rows=[part.rows[index] for index in indices])
    return part.select(indices)
