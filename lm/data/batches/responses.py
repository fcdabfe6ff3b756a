"""Prompts and their responses as tokens, of which only the response's are to be predicted."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.batches.windows import TokenBatch
from lm.data.formats.files import Source, find_files
from lm.data.formats.records import Record, find_field, read_records
from lm.data.formats.texts import holds_records
from lm.data.parallel import Pairs, read_pairs
from lm.errors import require
from lm.text import Tokenizer

_RESPONSES = ["response", "completion"]

_log = logging.getLogger(__name__)


class Exchange(NamedTuple):
    ids: np.ndarray  # The prompt, the response and an end token.
    given: int  # How many of them are the prompt's: at least 1.


def holds_responses(source: Source, text_field: str = "", label_field: str = "") -> bool:
    """Whether its first record has both fields or, with none named, the usual two and no `text`."""
    path = find_files(source)[0]
    if not holds_records(path, text_field):
        return False
    prompt, responses = text_field or "prompt", [label_field] if label_field else _RESPONSES
    if label_field.isdecimal():  # A table with no header has no names to go by.
        return True
    first = next(read_records(path, [prompt, *responses]), Record(0, {}))
    if not label_field and find_field(first, "text"):
        return False
    return bool(find_field(first, prompt)) and any(find_field(first, name) for name in responses)


def read_responses(
    data: Source, targets: Source | None = None, text_field: str = "", label_field: str = ""
) -> Pairs:
    """As `read_pairs`, less those with a blank response, which are counted and reported."""
    pairs = read_pairs(data, targets, text_field, label_field)
    return _kept(pairs, [bool(text.strip()) for text in pairs.targets], "have no response", "")


def encode_exchange(tokenizer: Tokenizer, prompt: str, response: str) -> Exchange:
    """The prompt has the ids that `lm generate` gives it, with `--chat` if there is a template."""
    if not tokenizer.chat_template:
        given = [*tokenizer.frame[0], *tokenizer.encode(prompt)] or [tokenizer.bos_id]
        ids = [*given, *tokenizer.encode_chunk(response, first=not prompt), tokenizer.eos_id]
        return Exchange(np.array(ids, np.int32), len(given))
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    asked, whole = tokenizer.chat(turns[:1]), tokenizer.chat(turns, add_generation_prompt=False)
    # The response may merge with the prompt's last token, and is then learned from there.
    same = asked[: len(whole)] == whole[: len(asked)]
    start = max(int(np.cumprod(same).sum()), 1)
    ends = start + np.flatnonzero(np.isin(whole[start:], tokenizer.stop_ids))
    # What the template writes after the end of the turn is never generated.
    closed = whole[: ends[-1] + 1] if len(ends) else np.append(whole, tokenizer.eos_id)
    return Exchange(closed.astype(np.int32), start)


def response_batches(
    pairs: Pairs, tokenizer: Tokenizer, batch_size: int, context: int, seed: int = 0
) -> ExampleBatches:
    """A pair to a row, with targets of -1 in its prompt. Longer pairs are left out and reported."""
    exchanges = [encode_exchange(tokenizer, *row[:2]) for row in pairs.rows]
    lengths = np.array([len(exchange.ids) - 1 for exchange in exchanges])
    fits, remedy = (lengths <= context).tolist(), f" For all, set data.context={lengths.max()}."
    _kept(pairs, fits, f"are longer than the context of {context} tokens", remedy)
    exchanges = [exchange for exchange, fit in zip(exchanges, fits, strict=True) if fit]
    ids, given = [e.ids for e in exchanges], np.array([e.given for e in exchanges])

    def collate(indices: np.ndarray, length: int, seed: tuple[int, ...]) -> TokenBatch:
        tokens, mask = padded_rows(ids, indices, length + 1)
        steps = np.arange(length, dtype=np.int32)
        learned = mask[:, 1:] & (steps + 1 >= given[indices, None])
        targets, positions = np.where(learned, tokens[:, 1:], -1), np.where(mask[:, 1:], steps, -1)
        return TokenBatch(tokens[:, :-1], targets, positions)

    return ExampleBatches(lengths[fits], collate, batch_size, seed=seed)


def _kept(pairs: Pairs, keep: Sequence[bool], trouble: str, remedy: str) -> Pairs:
    require(any(keep), f"All the pairs of {pairs.name} {trouble}.{remedy or ' Fill them in.'}")
    if not all(keep):
        _log.warning(
            "Left out %d of %d pairs of %s, which %s. The first is on line %d.%s",
            *(keep.count(False), len(pairs), pairs.name, trouble),
            *(pairs.rows[keep.index(False)].line, remedy),
        )
    return pairs.select(keep)
