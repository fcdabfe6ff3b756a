"""Prompts and their responses as tokens, of which only the response's are to be predicted."""

from collections.abc import Sequence

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.batches.windows import TokenBatch
from lm.text import Tokenizer
from lm.text.tokenizer import Continuation, common_prefix, separated


def encode_exchange(
    tokenizer: Tokenizer, prompt: str, response: str, join: bool = True
) -> Continuation:
    """The prompt, the response and an end token, as a chat if the tokenizer has a template.

    Otherwise they are joined as `lm choose` joins them, or without `join` tokenized apart.
    """
    if tokenizer.chat_template:
        return _encode_chat(tokenizer, prompt, response)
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


def _encode_chat(tokenizer: Tokenizer, prompt: str, response: str) -> Continuation:
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    asked, whole = tokenizer.chat(turns[:1]), tokenizer.chat(turns, add_generation_prompt=False)
    # The response may merge with the prompt's last token, and is then learned from there.
    start = max(common_prefix(asked, whole), 1)
    ends = start + np.flatnonzero(np.isin(whole[start:], tokenizer.stop_ids))
    # What the template writes after the end of the turn is never generated.
    closed = whole[: ends[-1] + 1] if len(ends) else np.append(whole, tokenizer.eos_id)
    return Continuation(closed.astype(np.int32), start)
