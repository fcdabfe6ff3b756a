"""Chats, as people publish them."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import SOURCE, TARGET, Record, Role, Table, clean
from lm.data.formats.files import Source, find_regular, shown
from lm.data.formats.records import open_records
from lm.data.formats.texts import empty, holds_records
from lm.data.parallel import INSTRUCTION, Pairs, answered, record_pairs
from lm.errors import UserError, require
from lm.text.chat import Message

_CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
_PROMPTS, _RESPONSES = ("instruction", "prompt", "question"), ("response", "completion", "output")
_SYSTEMS = ("system", "system_prompt")
_CHAT = Role("chat", "text_field", _CHATS)
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "function_call": "assistant",
}


class Conversation(NamedTuple):
    """As a `Pair`, its `source` is all that it is given, and its `target` all that it learns."""

    source: str
    target: str
    line: int
    messages: Sequence[Message]
    given: int  # So many messages are a prompt, even if some are the assistant's.
    variables: Mapping[str, Any]  # For the template, such as `tools`.

    @classmethod
    def of(cls, messages: Sequence[Message], line: int = 0, given: int = 0) -> "Conversation":
        texts: tuple[list[str], list[str]] = [], []
        for index, turn in enumerate(messages):
            is_learned = index >= given and turn["role"] == "assistant" and turn.get("weight") != 0
            calls = json.dumps(turn["tool_calls"], default=str) if "tool_calls" in turn else ""
            texts[is_learned].append(turn["content"] + calls)
        return cls("\n".join(texts[0]), "\n".join(texts[1]), line, messages, given, {})


@dataclasses.dataclass(frozen=True)
class Chats(Pairs):
    noun: ClassVar[str] = "chats"

    rows: Sequence[Conversation]  # type: ignore[assignment]

    @functools.cached_property
    def digest(self) -> str:
        content = json.dumps([row[3:] for row in self.rows], default=str)
        return hashlib.sha256(content.encode()).hexdigest()


def holds_chats(
    source: Source, text_field: str = "", label_field: str = "", over_text: bool = True
) -> bool:
    """Whether its records have messages, an instruction, or a pair with a system's message.

    Without `over_text`, records that also have a `text` are taken for plain text.
    """
    file = find_regular(source)[0]
    if file.reading.former or not holds_records(file, text_field or "messages"):
        return False
    with contextlib.suppress(UserError):  # If it is unreadable, the reader of plain text says why.
        table = _open(Input(file), text_field, label_field)
        if table.find("text") and not (over_text or text_field or label_field):
            return False
        prompt, response = _fields(table, text_field, label_field)
        is_instructed = prompt == table.find("instruction") and not (text_field or label_field)
        has_system = any(map(table.values, table.present(_SYSTEMS)))
        is_pair = prompt and response and (is_instructed or has_system)
        return bool(is_pair or _has_messages(table, prompt) or _has_messages(table, response))
    return False


def read_chats(data: Source, text_field: str = "", label_field: str = "") -> Chats:
    """The `Chats` of files that `holds_chats`, less any in which the assistant says nothing.

    `text_field` names a field of messages or, with `label_field`, the prompt's.
    """
    chats = Chats(list(_conversations(data, text_field, label_field)), shown(data))
    return cast(Chats, answered(chats))


def _conversations(data: Source, text_field: str, label_field: str) -> Iterator[Conversation]:
    for opened in open_inputs(data):
        table = _open(opened, text_field, label_field)
        if not (records := table.ahead()):
            raise empty(table.name)
        for record, (prompt, rest) in zip(
            records, _turns(table, text_field, label_field), strict=True
        ):
            yield conversation_in(table.name, record, prompt, rest)


def _open(opened: Input, text_field: str, label_field: str) -> Table:
    roles = SOURCE.given(text_field), TARGET.given(label_field), INSTRUCTION, _CHAT
    return open_records(opened, *roles)


def _has_messages(table: Table, field: str) -> bool:
    return any(is_messages(record.fields.get(field)) for record in table.ahead(100)[:100])


def _has_replies(table: Table, field: str) -> bool:
    """Whether any of its first chats ends with the assistant's turn."""
    chats = (_parsed(record.fields.get(field)) for record in table.ahead(100)[:100])
    return any(_role(chat[-1]) == "assistant" for chat in chats if chat and isinstance(chat, list))


def _fields(table: Table, text_field: str, label_field: str) -> tuple[str, str]:
    """Those of the prompt and the response. A whole chat is a response with no prompt."""
    if not label_field:
        named = table.present([text_field] if text_field else _CHATS)
        if whole := [field for field in named if _has_messages(table, field)]:
            responses = table.present(_RESPONSES)
            is_prompt = responses and (
                _has_messages(table, responses[0]) or not _has_replies(table, whole[0])
            )
            return (whole[0], responses[0]) if is_prompt else ("", whole[0])
        if text_field:
            return "", ""
    prompts = table.present([text_field] if text_field else _PROMPTS)
    responses = table.present([label_field] if label_field else _RESPONSES)
    return (prompts[0], responses[0]) if prompts and responses else ("", "")


def _turns(
    table: Table, text_field: str, label_field: str
) -> Iterator[tuple[list[Message], list[Message]]]:
    """For each record, the messages that are given, and the rest."""
    prompt, response = _fields(table, text_field, label_field)
    if not response:
        raise table.doubt("cannot tell which field holds the messages")
    if not (_has_messages(table, prompt) or _has_messages(table, response)):
        spare = {"text", *table.present(_SYSTEMS), "tools", "history"} - {prompt, response}
        records = (
            Record(line, {name: value for name, value in fields.items() if name not in spare})
            for line, fields in table.ahead()
        )
        roles = SOURCE.given(text_field, "" if prompt == table.find("instruction") else prompt)
        for pair, _ in record_pairs(Table(records, table.name), roles, TARGET.given(response)):
            yield [_said("user", pair.source)], [_said("assistant", pair.target)]
        return
    for line, fields in table.ahead():

        def read(field: str, role: str) -> list[Message]:
            place, value = f"{table.name}, line {line}, field {field!r}", fields.get(field)  # noqa: B023
            require(value is not None, f"{place} is missing. Mend or remove the record.")
            require(
                prompt or value == [] or is_messages(value),
                f'{place} is no list of messages, such as {{"role": "user", "content": "..."}}.',
            )
            return as_messages(value, place, role)

        given, rest = read(prompt, "user") if prompt else [], read(response, "assistant")
        yield given, rest[len(given) :] if rest[: len(given)] == given else rest


def conversation_in(
    name: str, record: Record, prompt: list[Message], rest: list[Message]
) -> Conversation:
    """With what the record has beside its turns: a system's message, a history, and tools."""
    place, table = f"{name}, line {record.line}", Table([record], name)
    before: list[Message] = []
    system = "".join(table.text(record, field) for field in table.present(_SYSTEMS)[:1])
    if system.strip() and all(turn["role"] != "system" for turn in [*prompt, *rest][:1]):
        before.append(_said("system", system))
    given = len(before) + len(prompt)
    if prompt and isinstance(history := _parsed(record.fields.get("history")), list) and history:
        require(
            all(isinstance(pair, list) and len(pair) == 2 for pair in history),
            f"{place}: a history is a list of pairs, each a message and its reply. Mend it.",
        )
        for asked, replied in history:
            before += [_said("user", str(asked)), _said("assistant", str(replied))]
        given = 0
    variables = _parsed(record.fields.get("chat_template_kwargs")) or {}
    tools = _parsed(record.fields.get("tools")) or []
    require(
        isinstance(variables, dict) and isinstance(tools, list),
        f"{place}: tools must be a list, and chat_template_kwargs an object. Mend them.",
    )
    chat = Conversation.of([*before, *prompt, *rest], record.line, given)
    return chat._replace(variables=variables | ({"tools": tools} if tools else {}))


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def is_messages(value: Any) -> bool:
    """Whether a field holds a message or a list of them, perhaps as JSON in a table's cell."""
    parsed = _parsed(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if isinstance(value, str):  # A text may well be other JSON with such a key.
        return bool(_role(first) and first.keys() & {"content", "value", "tool_calls"})
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def _role(turn: Any) -> str | None:
    speaker = isinstance(turn, Mapping) and (turn.get("role") or turn.get("from"))
    return _ROLES.get(str(speaker).strip().lower())


def as_messages(value: Any, place: str, role: str = "user") -> list[Message]:
    """A field's messages, in OpenAI's spelling or ShareGPT's. A plain text is one from `role`.

    `place` names the file, the line and the field, for errors.
    """
    if isinstance(value, str) and not is_messages(value):
        return [_said(role, clean(value))]
    value = _parsed(value)
    turns = value if isinstance(value, list) else [value]
    return [_message(turn, f"{place}, message {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: Any, place: str) -> Message:
    require(
        isinstance(turn, Mapping) and is_messages(turn),
        f"{place}: found {str(turn)[:60]!r} where a message belongs. Write it as "
        '{"role": "user", "content": "..."}.',
    )
    # Parquet gives every message the keys of all the others, and templates look for keys.
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    require(
        speaker in _ROLES,
        f"{place}: the role {speaker[:40]!r} is none of system, user, assistant and tool. Mend it.",
    )
    if not rest.get("tool_calls"):
        rest.pop("tool_calls", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if speaker == "function_call":
        calls = _parsed(content)
        calls, content = calls if isinstance(calls, list) else [calls], ""
        rest["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    require(
        content is not None or "tool_calls" in rest or turn.keys() & {"content", "value"},
        f"{place} has no content. Give its text under that name.",
    )
    return {"role": _ROLES[speaker], "content": _text(content, _ROLES[speaker], place), **rest}


def _text(content: Any, role: str, place: str) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and "type" in p for p in content):
        if others := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
            raise UserError(f"{place} has a part of type {others[0]!r}, and lm reads only text.")
        return clean("".join(part["text"] for part in content))
    if isinstance(content, list | Mapping):
        require(role == "tool", f"{place}: its content is not a text. Mend it.")
        return json.dumps(content, ensure_ascii=False)
    return "" if content is None else clean(str(content))


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, str) and value.startswith("[{'"):  # As pandas writes a list in a CSV.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value
