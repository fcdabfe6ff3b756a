"""Reads prompts and their responses."""

import contextlib
import logging

from lm.data.formats.decoding import Input
from lm.data.formats.fields import SOURCE, TARGET
from lm.data.formats.files import Source, find_regular
from lm.data.formats.records import open_records
from lm.data.formats.texts import holds_records
from lm.data.parallel import Pairs, read_pairs
from lm.errors import UserError, require

_RESPONSES = ["response", "completion"]

_log = logging.getLogger(__name__)


def holds_responses(source: Source, text_field: str = "", label_field: str = "") -> bool:
    """Whether its first record has both fields or, with none named, the usual two and no `text`."""
    file = find_regular(source)[0]
    if not holds_records(file, text_field):
        return False
    prompt, responses = text_field or "prompt", [label_field] if label_field else _RESPONSES
    if label_field.isdecimal():  # A table with no header has no names to go by.
        return True
    with contextlib.suppress(UserError):  # If it is unreadable, the reader of plain text says why.
        table = open_records(Input(file), SOURCE.given(prompt), TARGET.given(label_field))
        is_text = not label_field and table.find("text")
        return bool(not is_text and table.find(prompt) and table.present(responses))
    return False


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
