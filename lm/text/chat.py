"""A chat as ids, and as a mask of those that the assistant writes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.errors import require
from lm.text.tokenizer import Tokenizer, common_prefix

Message = Mapping[str, Any]  # A `role` and its `content`, and perhaps `tool_calls`.

# It needs no new token, whose embedding LoRA could not learn: the end token ends a turn.
DEFAULT_TEMPLATE = r"""
{{- bos_token }}
{%- if tools %}{{ 'Tools:\n' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {{- message.content or '' }}
            {%- for call in message.tool_calls or [] %}
                {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
            {%- endfor %}
            {{- eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
""".lstrip()


class ChatTokens(NamedTuple):
    ids: np.ndarray  # [T]
    mask: np.ndarray  # [T]: true for the assistant's tokens, with the one that ends each turn.


@functools.lru_cache(8)
def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with its template or else the default, and stopping where that ends a turn."""
    if not tokenizer.chat_template:
        end = "eos_token" if "eos_token" in tokenizer.roles else repr(_end_name(tokenizer))
        return tokenizer.with_template(DEFAULT_TEMPLATE.replace("eos_token", end))
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ids = tokenizer.chat(turns, False)
    closing = ids[_end_of_content(tokenizer, turns, 1, ids, False) :].tolist()
    ends = [id for id in closing if id in tokenizer.special_ids - {tokenizer.unk_id}][:1]
    if set(ends) <= set(tokenizer.stop_ids):
        return tokenizer
    return tokenizer.with_template(tokenizer.chat_template, ends)


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    add_generation_prompt: bool = False,
    given: int = 0,
    **variables: Any,
) -> ChatTokens:
    """The ids that `transformers`' `apply_chat_template` gives, and which are to be predicted.

    An assistant's turn runs from where the template would ask for it to its first end token, so the
    template needs no `{% generation %}` marks. If it leaves the last turn open, an end token is
    added. Text that spells a special token stays text.

    Args:
      tokenizer: One with no template gets the default, as in `for_chat`.
      messages: One whose `weight` is 0 is not predicted.
      add_generation_prompt: End by asking for the assistant's next turn.
      given: So many messages are a prompt, and are not predicted.
      **variables: The template's own, such as `tools`.
    """
    tokenizer = for_chat(tokenizer)
    _require_tools(tokenizer, messages, variables)
    ids = tokenizer.chat(messages, add_generation_prompt, **variables)
    mask = np.zeros(len(ids), bool)
    turns = [i for i, turn in enumerate(messages) if i >= given and turn["role"] == "assistant"]
    whole = ids, add_generation_prompt
    starts = [_start_of_turn(tokenizer, messages, i, *whole, **variables) for i in turns]
    is_stop = np.isin(ids, tokenizer.stop_ids)
    for turn, start, limit in zip(turns, starts, [*starts[1:], len(ids)], strict=False):
        if is_stop[start:limit].any():
            end = start + int(is_stop[start:limit].argmax()) + 1
        elif turn == len(messages) - 1 and not add_generation_prompt:
            ids, mask = np.append(ids, np.int32(tokenizer.eos_id)), np.append(mask, False)
            end = len(ids)
        else:  # Some templates end only the last turn with a token that stops generation.
            end = _end_of_content(tokenizer, messages, turn, *whole, **variables)
            end += end < len(ids) and ids[end] in tokenizer.special_ids
        mask[max(start, 1) : end] = messages[turn].get("weight") != 0
    return ChatTokens(ids, mask)


def _start_of_turn(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    turn: int,
    ids: np.ndarray,
    asks: bool,
    **variables: Any,
) -> int:
    """Where in `ids` the model's own tokens begin."""
    if turn == 0:  # Few templates can render no messages at all.
        other = [{**messages[0], "content": _unlike(messages[0], 0)}, *messages[1:]]
        return common_prefix(ids, tokenizer.chat(other, asks, **variables))
    asked = tokenizer.chat(messages[:turn], True, **variables)
    if common_prefix(asked, ids) == len(asked):
        return len(asked)
    # A template may rewrite earlier turns, so compare only what follows the message before.
    header = asked[
        _end_of_content(tokenizer, messages[:turn], turn - 1, asked, True, **variables) :
    ]
    after = _end_of_content(tokenizer, messages, turn - 1, ids, asks, **variables)
    return after + common_prefix(header, ids[after:])


def _end_of_content(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    turn: int,
    ids: np.ndarray,
    asks: bool,
    **variables: Any,
) -> int:
    """Where in `ids` a message's text ends: no token from there on changes if the text grows."""
    changed, text = list(messages), messages[turn].get("content") or ""
    changed[turn] = {**messages[turn], "content": f"{text}{_unlike(messages[turn], -1)}"}
    other = tokenizer.chat(changed, asks, **variables)
    return len(ids) - common_prefix(ids[::-1], other[::-1])


def _unlike(message: Message, place: int) -> str:
    """A character that the message's text does not have at its start (0) or its end (-1)."""
    return "b" if (str(message.get("content")).strip() or " ")[place].lower() == "a" else "a"


def _end_name(tokenizer: Tokenizer) -> str:
    return tokenizer.piece(tokenizer.eos_id)


def _require_tools(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any]
) -> None:
    require(
        "tool_calls" in tokenizer.chat_template or not any(m.get("tool_calls") for m in messages),
        "The model's chat template has no tool calls, and would leave them out. Use a model whose "
        "template has them, or a base model.",
    )
    require(
        "tools" in tokenizer.chat_template or not variables.get("tools"),
        "The model's chat template cannot list tools. Describe them in a system message instead.",
    )
