"""Preferences as tokens: for a language model, which predicts them, and for a reward model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.preferences import Preference, Response
from lm.text import Tokenizer
from lm.text.chat import ChatTokens, encode_chat
from lm.text.tokenizer import common_prefix

SHARED, CHOSEN, REJECTED = 0, 1, 2

Encoded = Sequence[ChatTokens]  # The chosen and the rejected response, each after the prompt.


class PreferenceBatch(NamedTuple):
    """A pair to a row: the chosen response and then the rejected one. All but one are `[B, T]`."""

    inputs: np.ndarray
    targets: np.ndarray  # -1 in a prompt.
    positions: np.ndarray  # In the token's own dialogue, and -1 on padding.
    sides: np.ndarray  # `CHOSEN` or `REJECTED`, or `SHARED` in a prompt that is there only once.
    pairs: np.ndarray  # [B] a number for each pair, and -1 for a row of padding.


class RewardBatch(NamedTuple):
    tokens: np.ndarray  # [B, 2, T]: the chosen text and the rejected one.
    positions: np.ndarray  # [B, 2, T], -1 on padding.


def encode_preference(tokenizer: Tokenizer, pair: Preference) -> Encoded:
    """As chats, if they are messages or the tokenizer has a template. Each has an end token."""
    first, second = sides = pair[:2]
    if tokenizer.chat_template or not isinstance(first.text, str):
        chats = [chat for side in sides if (chat := side.as_chat())]
        if len(chats) == 2:
            return [_encode_chat(tokenizer, chat) for chat in chats]
    prompt = str(first.prompt)
    texts = [side.whole[len(prompt) :] for side in (first, second)]
    return [
        ChatTokens(np.append(ids, np.int32(tokenizer.eos_id)), np.arange(len(ids) + 1) >= given)
        for ids, given in tokenizer.continuations(prompt, texts)
    ]


def cut_preference(pair: Encoded, context: int) -> Encoded:
    """The prompt loses its beginning, down to half the context, and then a response its end.

    The first token stays, as it may be the start token.
    """
    excess = max(len(ids) for ids, _ in pair) - 1 - context
    lost = slice(1, 1 + max(min(excess, _given(pair) - max(context // 2, 1)), 0))
    return [ChatTokens(*(np.delete(x, lost)[: context + 1] for x in side)) for side in pair]


def preference_batches(
    pairs: Sequence[Encoded], batch_size: int, seed: int, share: bool, shapes: int, first: int = 0
) -> ExampleBatches:
    """With `share`, a prompt is in its row once. The pairs are numbered from `first`."""
    rows = [_row(pair, share) for pair in pairs]

    def collate(indices: np.ndarray, length: int) -> PreferenceBatch:
        fields = np.tile(
            np.array([0, -1, -1, SHARED], np.int32)[:, None, None], (len(indices), length)
        )
        for place in np.flatnonzero(indices >= 0):
            row = rows[indices[place]]
            fields[:, place, : row.shape[1]] = row
        inputs, targets, positions, sides = fields
        numbers = np.where(indices >= 0, first + indices, -1).astype(np.int32)
        return PreferenceBatch(inputs, targets, positions, sides, numbers)

    lengths = np.array([row.shape[1] for row in rows])
    return ExampleBatches(lengths, collate, batch_size, seed=seed, shapes=shapes)


def encode_scored(tokenizer: Tokenizer, response: Response, causal: bool) -> np.ndarray:
    """What a reward model reads. A decoder's ends with an end token, where it is scored."""
    if causal and tokenizer.chat_template and (chat := response.as_chat()):
        return _encode_chat(tokenizer, chat).ids
    ids = tokenizer.framed(response.whole)
    return np.append(ids, np.int32(tokenizer.eos_id)) if causal and not tokenizer.frame[1] else ids


def cut_scored(ids: np.ndarray, context: int) -> np.ndarray:
    """Its first token and its end, which holds the response."""
    return np.delete(ids, slice(1, 1 + max(len(ids) - context, 0)))


def reward_batches(
    texts: Sequence[np.ndarray], batch_size: int, seed: int, shapes: int
) -> ExampleBatches:
    """`texts` are each pair's chosen one, and then its rejected one."""

    def collate(indices: np.ndarray, length: int) -> RewardBatch:
        both = np.where(indices[:, None] >= 0, 2 * indices[:, None] + np.arange(2), -1)
        rows = padded_rows(texts, both.ravel(), length)
        return RewardBatch(*(x.reshape(-1, 2, length) for x in (rows.tokens, rows.positions)))

    lengths = np.reshape(list(map(len, texts)), (-1, 2)).max(1)
    return ExampleBatches(lengths, collate, batch_size, seed=seed, shapes=shapes)


def shapes_for(pairs: int, batch_size: int) -> int:
    """Each shape is a compilation, and needs enough pairs to mix them well."""
    return int(np.clip(pairs // (10 * batch_size), 1, 4))


def _encode_chat(tokenizer: Tokenizer, chat: Response) -> ChatTokens:
    turns: Any = [*chat.prompt, *chat.text]
    tools: Any = {"tools": chat.tools} if chat.tools else {}
    ids, mask = encode_chat(tokenizer, turns, given=len(chat.prompt), **tools)
    end = len(mask) - mask[::-1].argmax()  # What follows the last turn is never generated.
    return ChatTokens(ids[:end], mask[:end])


def _given(pair: Encoded) -> int:
    """How many tokens the two begin with that neither predicts."""
    starts = (int(mask.argmax()) if mask.any() else len(mask) for _, mask in pair)
    return min(common_prefix(pair[0].ids, pair[1].ids), *starts)


def _row(pair: Encoded, share: bool) -> np.ndarray:
    """`[4, T]`. The prompt's last token predicts a token of each response, so both have it."""
    shared, parts = max(_given(pair) - 1, 0) * share, []
    for side, (ids, mask) in zip((CHOSEN, REJECTED), pair, strict=True):
        positions = np.arange(len(ids) - 1)
        sides = np.where(positions < shared, SHARED, side)
        part = np.stack([ids[:-1], np.where(mask, ids, -1)[1:], positions, sides])
        parts.append(part if side == CHOSEN else part[:, shared:])
    return np.concatenate(parts, 1, dtype=np.int32)
