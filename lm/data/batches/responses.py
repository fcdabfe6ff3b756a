"""Chats, or prompts and responses, as tokens, of which only the responses are predicted."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.batches.windows import TokenBatch
from lm.data.chats import Conversation
from lm.data.parallel import Pairs
from lm.errors import UserError
from lm.text import Tokenizer
from lm.text.chat import ChatTokens, encode_chat
from lm.text.tokenizer import Continuation, common_prefix, separated


def encode_responses(tokenizer: Tokenizer, pairs: Pairs, join: bool = True) -> Iterator[ChatTokens]:
    """Each chat or pair, up to the last token that it has to predict."""
    for row in pairs.rows:
        try:
            if isinstance(row, Conversation):
                ids, mask = encode_chat(tokenizer, row.messages, False, row.given, **row.variables)
            else:
                ids, given = encode_exchange(tokenizer, row.source, row.target, join)
                mask = np.arange(len(ids)) >= given
        except UserError as error:
            raise UserError(f"{pairs.name}, line {row.line}: {error}") from error
        yield _trimmed(ChatTokens(ids, mask))


def encode_exchange(
    tokenizer: Tokenizer, prompt: str, response: str, join: bool = True
) -> Continuation:
    """The prompt, the response and an end token, as a chat if the tokenizer has a template.

    Otherwise they are joined as `lm choose` joins them, or without `join` tokenized apart.
    """
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        if not join:
            return _as_release_0_1(tokenizer, turns)
        ids, mask = _trimmed(encode_chat(tokenizer, turns))
        return Continuation(ids, int(mask.argmax()))
    if join:
        [(ids, given)] = tokenizer.continuations(prompt, [separated(prompt, response, " ")])
    else:
        asked = tokenizer.prompt(prompt)
        ids, given = np.append(asked, tokenizer.encode_chunk(response, not prompt)), len(asked)
    return Continuation(np.append(ids, tokenizer.eos_id).astype(np.int32), given)


def cut_exchange(exchange: Continuation, context: int) -> Continuation:
    """The prompt loses its beginning, down to half the context, and then the response its end.

    The first token stays, as it may be the start token. A response that is cut has no end token.
    """
    ids, given = exchange
    lost = max(min(len(ids) - 1 - context, given - max(context // 2, 1)), 0)
    return Continuation(np.delete(ids, slice(1, 1 + lost))[: context + 1], given - lost)


def response_batches(
    exchanges: Sequence[Continuation], batch_size: int, seed: int = 0
) -> ExampleBatches:
    """An exchange to a row, with targets of -1 in its prompt."""
    ids, given = [e.ids for e in exchanges], np.array([e.given for e in exchanges])

    def collate(indices: np.ndarray, length: int) -> TokenBatch:
        batch = TokenBatch.of(padded_rows(ids, indices, length + 1))
        learned = batch.positions + 1 >= given[indices, None]
        return batch._replace(targets=np.where(learned, batch.targets, -1))

    return ExampleBatches(np.array([len(row) - 1 for row in ids]), collate, batch_size, seed=seed)


def cut_chat(chat: ChatTokens, context: int) -> ChatTokens:
    """As `cut_exchange`, for which all before the assistant's first turn is the prompt."""
    first = int(chat.mask.argmax())
    ids, given = cut_exchange(Continuation(chat.ids, first), context)
    return _trimmed(ChatTokens(ids, chat.mask[first - given :][: len(ids)]))


def packed_batches(
    chats: Sequence[ChatTokens], batch_size: int, length: int, seed: int = 0
) -> ExampleBatches:
    """Whole chats, packed into rows of `length`. Each begins at position 0, so sees no other.

    Longer chats have longer rows, and fewer to a batch. The packing is best fit decreasing (Ding et
    al., 2024).
    """
    sizes = [len(chat.ids) - 1 for chat in chats]
    rows: list[list[int]] = []
    widths: list[int] = []
    gaps: list[tuple[int, int]] = []  # Each row's free tokens and its number, in order.
    for index in np.argsort(np.negative(sizes), kind="stable").tolist():
        size = sizes[index]
        if (best := bisect.bisect_left(gaps, (size, 0))) < len(gaps):
            gap, row = gaps.pop(best)
        else:
            # One width for each halving, since each is a compilation.
            is_alike = widths and 2 * size > widths[-1]
            gap, row = length if size <= length else widths[-1] if is_alike else size, len(rows)
            rows.append([])
            widths.append(gap)
        rows[row].append(index)
        if gap > size:
            bisect.insort(gaps, (gap - size, row))

    def collate(indices: np.ndarray, width: int) -> TokenBatch:
        shape = len(indices), width
        batch = TokenBatch(*(np.full(shape, blank, np.int32) for blank in (0, -1, -1)))
        for row in np.flatnonzero(indices >= 0):
            start = 0
            for ids, mask in (chats[index] for index in rows[indices[row]]):
                span = row, slice(start, start := start + len(ids) - 1)
                batch.inputs[span], batch.positions[span] = ids[:-1], np.arange(len(ids) - 1)
                batch.targets[span] = np.where(mask[1:], ids[1:], -1)
        return batch

    return ExampleBatches(np.array(widths), collate, batch_size, 0, seed, [length], common=length)


def _trimmed(chat: ChatTokens) -> ChatTokens:
    """What the template writes after the end of the last turn is never generated."""
    end = len(chat.mask) - int(chat.mask[::-1].argmax())
    return ChatTokens(chat.ids[:end], chat.mask[:end])


def _as_release_0_1(tokenizer: Tokenizer, turns: list[dict[str, str]]) -> Continuation:
    """A run that it stored goes on learning up to the turn's last end token."""
    asked, whole = tokenizer.chat(turns[:1]), tokenizer.chat(turns, add_generation_prompt=False)
    # The response may merge with the prompt's last token, and is then learned from there.
    start = max(common_prefix(asked, whole), 1)
    ends = start + np.flatnonzero(np.isin(whole[start:], tokenizer.stop_ids))
    closed = whole[: ends[-1] + 1] if len(ends) else np.append(whole, tokenizer.eos_id)
    return Continuation(closed.astype(np.int32), start)
