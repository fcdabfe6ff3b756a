"""Chats, as people publish them."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from lm.data.formats.fields import clean
from lm.errors import UserError, require
from lm.text.chat import Message

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "function_call": "assistant",
}


def is_messages(value: Any) -> bool:
    """Whether a field holds a message or a list of them, perhaps as JSON in a table's cell."""
    value = _parsed(value)
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def as_messages(value: Any, place: str, role: str = "user") -> list[Message]:
    """A field's messages, in OpenAI's spelling or ShareGPT's. A plain text is one from `role`.

    `place` names the file, the line and the field, for errors.
    """
    if isinstance(value, str) and not is_messages(value):
        return [{"role": role, "content": clean(value)}]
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
    return value
