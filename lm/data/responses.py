"""Reads prompts and their responses."""

import itertools
import logging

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
    require(any(answered), f"All the pairs of {pairs.name} have no response. Fill them in.")
    if not all(answered):
        _log.warning(
            "Left out %d of %d pairs of %s, which have no response. The first is on line %d.",
            *(answered.count(False), len(pairs), pairs.name),
            pairs.rows[answered.index(False)].line,
        )
    return pairs.select(answered)
