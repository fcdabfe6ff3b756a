"""Prompts for a model to answer, each with its record's other fields."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lm.data.chats import as_messages, is_messages
from lm.data.copies import every_tenth, share_of_copies
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import SOURCE, Role
from lm.data.formats.files import Source, shown
from lm.data.formats.records import open_table
from lm.data.formats.texts import empty, holds_records
from lm.errors import require

PROMPT = Role(
    "prompt",
    "text_field",
    ("prompt", "question problem query", "messages conversations", "text"),
    SOURCE.tests,
)


class Prompt(NamedTuple):
    content: str | list[Any]  # A text, or messages.
    fields: Mapping[str, Any]
    file: str
    line: int

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(turn.get("content") or "" for turn in self.content)


@dataclasses.dataclass(frozen=True)
class Prompts:
    rows: Sequence[Prompt]
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @functools.cached_property
    def fields(self) -> list[str]:
        """The names of all the other fields that any record has."""
        return list(dict.fromkeys(name for row in self.rows for name in row.fields))

    @functools.cached_property
    def digest(self) -> str:
        rows = [row[:2] for row in self.rows]
        return hashlib.sha256(json.dumps(rows, sort_keys=True, default=str).encode()).hexdigest()

    def select(self, keep: Iterable[bool]) -> "Prompts":
        return Prompts(list(itertools.compress(self.rows, keep)), self.name)

    @property
    def groups(self) -> list[str]:
        """For each row, the text whose copies stay on one side of a split."""
        return self.texts

    def hold_out(self, group_copies: bool = True) -> tuple["Prompts", "Prompts"]:
        """Nine tenths to train on, and every tenth prompt, with all its copies, to validate on."""
        held = every_tenth(self.texts, group_copies, self.name, "prompts")
        return self.select(~held), self.select(held)

    def overlap(self, train: "Prompts") -> float:
        return share_of_copies(train.texts, self.texts)


def read_prompts(data: Source, text_field: str = "") -> Prompts:
    """Records whose prompt is a text or a list of messages, or plain text with one to a line."""
    if not (rows := [row for file in open_inputs(data) for row in _prompts(file, text_field)]):
        raise empty(shown(data))
    return Prompts(rows, shown(data))


def _prompts(opened: Input, text_field: str) -> Iterator[Prompt]:
    has_records = opened.file.is_pipe or holds_records(opened.file, text_field)
    if not (table := has_records and open_table(opened, PROMPT.given(text_field))):
        lines = enumerate(opened, 1)
        yield from (Prompt(text, {}, opened.name, line) for line, text in lines if text.strip())
        return
    [field] = table.resolve()
    for record in table:
        place, value = f"{table.name}, line {record.line}", record.fields.get(field)
        require(value is not None, f"{place}: there is no {field!r}. Mend or remove the record.")
        content = as_messages(value, place) if is_messages(value) else table.text(record, field)
        require(
            isinstance(content, str) or content[-1]["role"] != "assistant",
            f"{place}: the prompt ends with the assistant's turn, which is the model's to write. "
            "Move that turn to another field.",
        )
        others = {name: x for name, x in record.fields.items() if name != field}
        yield Prompt(content, others, table.name, record.line)
