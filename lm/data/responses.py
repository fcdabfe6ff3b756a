"""Reads prompts and their responses."""

import itertools
import logging
from collections.abc import Sequence

from lm.data.formats.columns import Columns
from lm.data.formats.files import Source, find_files
from lm.data.formats.records import read_records
from lm.data.formats.texts import holds_records
from lm.data.parallel import Pairs, read_pairs
from lm.errors import require

_RESPONSES = ["response", "completion"]

_log = logging.getLogger(__name__)


def holds_responses(source: Source, text_field: str = "", label_field: str = "") -> bool:
    """Whether its first record has both fields or, with none named, the usual two and no `text`."""
    path = find_files(source)[0]
    if not holds_records(path, text_field):
        return False
    prompt, responses = text_field or "prompt", [label_field] if label_field else _RESPONSES
    if label_field.isdecimal():  # A table with no header has no names to go by.
        return True
    columns = Columns(list(itertools.islice(read_records(path, [prompt, *responses]), 1)), "")
    is_text = not label_field and columns.find("text")
    return bool(not is_text and columns.find(prompt) and columns.present(responses))


def read_responses(
    data: Source, targets: Source | None = None, text_field: str = "", label_field: str = ""
) -> Pairs:
    """As `read_pairs`, less those with a blank response, which are counted and reported."""
    pairs = read_pairs(data, targets, text_field, label_field)
    answered = [bool(text.strip()) for text in pairs.targets]
    return filter_pairs(pairs, answered, "have no response", "")


def filter_pairs(pairs: Pairs, keep: Sequence[bool], trouble: str, remedy: str) -> Pairs:
    """Those to `keep`. The others, which have this `trouble`, are reported."""
    require(any(keep), f"All the pairs of {pairs.name} {trouble}.{remedy or ' Fill them in.'}")
    if not all(keep):
        _log.warning(
            "Left out %d of %d pairs of %s, which %s. The first is on line %d.%s",
            *(keep.count(False), len(pairs), pairs.name, trouble),
            *(pairs.rows[keep.index(False)].line, remedy),
        )
    return pairs.select(keep)
