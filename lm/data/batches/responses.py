"""Prompts and their responses as tokens, of which only the response's are to be predicted."""

from typing import NamedTuple

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.batches.windows import TokenBatch
from lm.data.parallel import Pairs
from lm.data.responses import filter_pairs
from lm.text import Tokenizer


class PromptedResponse(NamedTuple):
    ids: np.ndarray  # The prompt, the response and an end token.
    given: int  # How many of them are the prompt's: at least 1.


def encode_exchange(tokenizer: Tokenizer, prompt: str, response: str) -> PromptedResponse:
    """The prompt has the ids that `lm generate` gives it, with `--chat` if there is a template."""
    if not tokenizer.chat_template:
        given = tokenizer.prompt(prompt)
        ids = [*given, *tokenizer.encode_chunk(response, first=not prompt), tokenizer.eos_id]
        return PromptedResponse(np.array(ids, np.int32), len(given))
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    asked, whole = tokenizer.chat(turns[:1]), tokenizer.chat(turns, add_generation_prompt=False)
    # The response may merge with the prompt's last token, and is then learned from there.
    same = asked[: len(whole)] == whole[: len(asked)]
    start = max(int(np.cumprod(same).sum()), 1)
    ends = start + np.flatnonzero(np.isin(whole[start:], tokenizer.stop_ids))
    # What the template writes after the end of the turn is never generated.
    closed = whole[: ends[-1] + 1] if len(ends) else np.append(whole, tokenizer.eos_id)
    return PromptedResponse(closed.astype(np.int32), start)


def response_batches(
    pairs: Pairs, tokenizer: Tokenizer, batch_size: int, context: int, seed: int = 0
) -> ExampleBatches:
    """A pair to a row, with targets of -1 in its prompt. Longer pairs are left out and reported."""
    exchanges = [encode_exchange(tokenizer, *row[:2]) for row in pairs.rows]
    lengths = np.array([len(exchange.ids) - 1 for exchange in exchanges])
    fits, remedy = (lengths <= context).tolist(), f" For all, set data.context={lengths.max()}."
    filter_pairs(pairs, fits, f"are longer than the context of {context} tokens", remedy)
    exchanges = [exchange for exchange, fit in zip(exchanges, fits, strict=True) if fit]
    ids, given = [e.ids for e in exchanges], np.array([e.given for e in exchanges])

    def collate(indices: np.ndarray, length: int) -> TokenBatch:
        batch = TokenBatch.of(padded_rows(ids, indices, length + 1))
        learned = batch.positions + 1 >= given[indices, None]
        return batch._replace(targets=np.where(learned, batch.targets, -1))

    return ExampleBatches(lengths[fits], collate, batch_size, seed=seed)
