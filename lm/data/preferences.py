"""Two responses to one prompt, of which one was chosen: as strings or as lists of messages."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from lm.data.chats import as_messages, is_messages
from lm.data.copies import every_tenth, share_of_copies
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import Record, Role, Table, are_prose, as_text, mostly
from lm.data.formats.files import Source, find_inputs, shown
from lm.data.formats.records import open_records
from lm.data.formats.texts import empty, holds_records
from lm.errors import UserError, require
from lm.text.chat import Message
from lm.text.tokenizer import separated

Text = str | Sequence[Message]

PROMPT = Role(
    "prompt",
    "text_field",
    (
        *("prompt", "messages", "conversations", "question", "instruction", "query", "problem"),
        *("input", "context"),
    ),
    needed=False,
)
SIDES = tuple(
    Role(f"{side} response", "label_field", (side, f"{side}_response", f"response_{side}"))
    for side in ("chosen", "rejected")
)

_SPEAKERS = {"user": "Human", "assistant": "Assistant"}  # In the transcripts of Bai et al. (2022).
_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Response(NamedTuple):
    """A prompt and what follows it: both strings, or both lists of messages."""

    prompt: Text
    text: Text
    is_split: bool = False  # The two were one string, and not a user's turn and the answer to it.
    tools: Any = None

    @classmethod
    def of(cls, prompt: Any, text: Any, place: str = "The input") -> "Response":
        """Either may be a string or messages. Messages in `text` may repeat the prompt's."""
        if not (is_messages(prompt) or is_messages(text)):
            return cls(as_text(prompt, place), as_text(text, place))
        asked = as_messages(prompt, place) if prompt else []
        turns = as_messages("" if text is None else text, place, "assistant")
        goes_on = [turn["role"] for turn in (*asked[-1:], turns[0])] == ["assistant", "user"]
        if goes_on and turns[0] not in asked:
            return cls([*asked, *turns[:-1]], turns[-1:])
        if turns[0]["role"] in ("system", "user"):  # It is the whole dialogue.
            system = [m for m in asked[:1] if m["role"] == "system" != turns[0]["role"]]
            return cls([*system, *turns[:-1]], turns[-1:])
        return cls(asked, turns)

    @property
    def whole(self) -> str:
        """As one string. Messages become a transcript, of `Human:` and `Assistant:` turns."""
        prompt, text = map(_transcript, self[:2])
        return prompt + (text if self.is_split else separated(prompt, text, " "))

    def as_chat(self) -> "Response | None":
        """With messages. None if it is one string, and no transcript."""
        if not isinstance(self.prompt, str):
            return self
        before, *parts = _TURN.split(self.whole)
        if not before and parts[:1] == ["Human"] and "Assistant" in parts[::2]:
            roles = {speaker: role for role, speaker in _SPEAKERS.items()}
            spoken = zip(parts[::2], parts[1::2], strict=True)
            turns = [{"role": roles[speaker], "content": text} for speaker, text in spoken]
            begun = _TURN.findall(self.prompt)
            given = min(len(begun) - (begun[-1:] == ["Assistant"]), len(turns) - 1)
            return Response(turns[:given], turns[given:])
        if self.is_split or not self.prompt:
            return None
        return Response.of([{"role": "user", "content": self.prompt}], self.text)


class Preference(NamedTuple):
    chosen: Response
    rejected: Response
    line: int = 0


@dataclasses.dataclass(frozen=True)
class Preferences:
    noun: ClassVar[str] = "pairs"

    rows: Sequence[Preference]
    name: str = "the input"

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def responses(self) -> list[Response]:
        """Each pair's chosen one, and then its rejected one."""
        return [response for row in self.rows for response in row[:2]]

    @property
    def has_messages(self) -> bool:
        return any(not isinstance(row.chosen.text, str) for row in self.rows)

    @functools.cached_property
    def digest(self) -> str:
        text = json.dumps(self.responses, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    def select(self, keep: Iterable[bool]) -> "Preferences":
        return dataclasses.replace(self, rows=list(itertools.compress(self.rows, keep)))

    def head(self, max_bytes: int) -> "Preferences":
        """Those that begin within the first `max_bytes`, so at least one."""
        sizes = (len((row.chosen.whole + row.rejected.whole).encode()) for row in self.rows)
        return self.select(start < max_bytes for start in itertools.accumulate(sizes, initial=0))

    def hold_out(self, group_copies: bool = True) -> tuple["Preferences", "Preferences"]:
        """Nine tenths to train on, and every tenth opening, with all its pairs, to validate on."""
        held = every_tenth(self.groups, group_copies, self.name, "prompts")
        return self.select(~held), self.select(held)

    def overlap(self, train: "Preferences") -> float:
        return share_of_copies(train.groups, self.groups)

    @property
    def groups(self) -> list[str]:
        """The user's first turn, since data sets hold a pair for each turn of one dialogue."""

        def opening(response: Response) -> str:
            chat = response.as_chat()
            asked = [m["content"] for m in chat.prompt if m["role"] == "user"] if chat else []  # type: ignore[index]
            return asked[0] if asked else response.whole

        return [opening(row.chosen) for row in self.rows]


def read_preferences(source: Source, text_field: str = "", label_field: str = "") -> Preferences:
    """Records with `chosen` and `rejected`. With no `prompt`, it is what the two begin with.

    Args:
      source: A file, a folder or a glob, or several.
      text_field: The field of the prompt, if it has no usual name.
      label_field: Likewise for the responses, as "CHOSEN,REJECTED".
    """
    roles = preference_roles(text_field, label_field)
    tables = (open_records(opened, *roles) for opened in open_inputs(source))
    rows = [row for table in tables for row in preferences_in(table)]
    if not rows:
        raise empty(shown(source))
    return Preferences(rows, shown(source))


def holds_preferences(source: Source, label_field: str | None = "") -> bool:
    """Whether its first record has the two responses that `label_field` names, or the usual two."""
    file = find_inputs(source)[0]
    if file.is_pipe or (label_field and "," not in label_field) or not holds_records(file, "any"):
        return False
    with contextlib.suppress(UserError):  # If it is unreadable, another reader says why.
        return has_sides(open_records(Input(file), *preference_roles("", label_field or "")))
    return False


def preference_roles(text_field: str = "", label_field: str = "") -> tuple[Role, ...]:
    fields = [field.strip() for field in label_field.split(",")] if label_field else ["", ""]
    require(
        len(fields) == 2, f"For preferences, label_field is CHOSEN,REJECTED, not {label_field!r}."
    )
    return PROMPT.given(text_field), *map(Role.given, SIDES, fields)


def has_sides(table: Table) -> bool:
    """Of a table that was opened with `preference_roles` first."""
    return all(table.present([r.asked] if r.asked else r.all_names) for r in table.roles[1:3])


def preferences_in(table: Table) -> Iterator[Preference]:
    """Of a table that was opened with `preference_roles` first."""
    if table.ahead(1) and not has_sides(table):
        raise UserError(
            f"{table.name}: a preference has the fields chosen and rejected, and these are "
            f"{', '.join(map(repr, table.names[:30]))}. Name two, as label_field=CHOSEN,REJECTED."
        )
    _, *sides = table.roles[:3]
    fields = [table.present([r.asked] if r.asked else r.all_names)[:1] for r in sides]
    if table.ahead(1) and not (table.roles[0].asked or table.present(PROMPT.names)):
        _require_no_other_prompt(table, *itertools.chain(*fields))
    for record in table:
        place = f"{table.name}, line {record.line}"
        values = [record.fields.get(field) for [field] in fields]
        for [field], value in zip(fields, values, strict=True):
            require(value not in (None, []), f"{place} has no {field}. Mend or remove the record.")
        tools = record.fields.get("tools") or None
        pair = _responses(prompt_in(table, record), values, place)
        chosen, rejected = (response._replace(tools=_parsed(tools, place)) for response in pair)
        yield Preference(chosen, rejected, record.line)


def _require_no_other_prompt(table: Table, chosen: str, rejected: str) -> None:
    """Responses that do not begin alike hold no prompt, so a further field of prose may be it."""
    known = chosen, rejected, *table.present(("system", "system_prompt", "tools"))
    others = [name for name in table.names if name not in known and are_prose(table.values(name))]
    pairs = list(zip(table.values(chosen), table.values(rejected), strict=False))
    begin_apart = mostly(lambda pair: _in_common(*(str(text).split() for text in pair)) < 3)
    if others and begin_apart(pairs):
        raise table.doubt(f"cannot tell whether {others[0]!r} holds the prompt", PROMPT.setting)


def prompt_in(table: Table, record: Record) -> Any:
    """The record's prompt, with any `input` after an `instruction` and any `system` before it."""
    asked = table.asked(table.roles[0].asked, PROMPT.setting)
    own = Table([record], table.name)

    def field(*names: str) -> Any:
        return next(filter(None, (record.fields[name] for name in own.present(names))), "")

    prompt, place = field(*[asked] if asked else PROMPT.names), f"{table.name}, line {record.line}"
    if isinstance(prompt, str) and prompt is field("instruction") and not asked:
        prompt = "\n\n".join(filter(None, [prompt, as_text(field("input", "context"), place)]))
    if system := field("system", "system_prompt"):
        turns = as_messages(prompt, place) if prompt else []
        has_one = any(turn["role"] == "system" for turn in turns)
        return turns if has_one else [*as_messages(system, place, "system"), *turns]
    return prompt


def _responses(prompt: Any, values: Sequence[Any], place: str) -> list[Response]:
    """Both with the same prompt: that which is given, or else all that they have in common."""
    if not any(map(is_messages, (prompt, *values))):
        prompt, *texts = (as_text(value, place) for value in (prompt, *values))
        if prompt and not all(text.startswith(prompt) for text in texts):
            return [Response(prompt, text) for text in texts]
        if not prompt:
            prompt = texts[0][: _in_common(*texts)]
            if _TURN.match(prompt):
                prompt = prompt[: list(_TURN.finditer(prompt))[-1].end()].rstrip(" ")
        return [Response(prompt, text[len(prompt) :], is_split=True) for text in texts]
    sides = (Response.of(prompt, as_messages(value, place, "assistant"), place) for value in values)
    chats: list[Any] = [(len(side.prompt), [*side.prompt, *side.text]) for side in sides]
    (first, chosen), (second, rejected) = chats
    given = min(first, second, _in_common(chosen, rejected))
    require(
        given or chosen[0]["role"] != "assistant",
        f"{place}: the responses have no prompt. Name its field as text_field or, if there is "
        "none, give them as strings.",
    )
    require(
        all(any(turn["role"] == "assistant" for turn in turns[given:]) for _, turns in chats),
        f"{place}: a dialogue does not end with the assistant's response. Mend or remove it.",
    )
    return [Response(turns[:given], turns[given:]) for _, turns in chats]


def _in_common(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many characters or messages the two begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _parsed(tools: Any, place: str) -> Any:
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except ValueError as error:
        raise UserError(f"{place}: its tools are not JSON ({error}). Mend them.") from error


def _transcript(text: Text) -> str:
    if isinstance(text, str):
        return text

    def line(turn: Mapping[str, Any]) -> str:
        calls = json.dumps(turn["tool_calls"], default=str) if "tool_calls" in turn else ""
        speaker = _SPEAKERS.get(turn["role"], turn["role"].capitalize())
        return f"\n\n{speaker}: {turn['content']}{calls}"

    return "".join(map(line, text))
