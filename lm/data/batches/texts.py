"""Whole texts as an encoder reads them: in passages that fit its context, alone or in pairs."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.errors import require, require_choice
from lm.text import Tokenizer
from lm.text.tokenizer import TwoTexts

TOO_LONG = ("split", "cut")  # A long text is read whole, in passages, or only its beginning is.

_log = logging.getLogger(__name__)


class Prompts(NamedTuple):
    """What a sentence encoder reads before a text, as sentence-transformers defines it."""

    named: Mapping[str, str] = {}
    default_name: str = ""
    pooled: bool = True  # Whether a prompt's own tokens count in the text's vector.

    @property
    def default(self) -> str:
        return self.named.get(self.default_name, "")

    @property
    def query(self) -> str:
        return self.named.get("query", self.default)

    @property
    def document(self) -> str:
        own = [self.named[name] for name in ("document", "passage", "corpus") if name in self.named]
        return next(filter(None, own), "") if own else self.default

    def unpooled(self, prompt: str, tokenizer: Tokenizer) -> int:
        """How many of a passage's first tokens the pooling leaves out."""
        if self.pooled or not prompt:
            return 0
        return len(tokenizer.frame[0]) + len(tokenizer.encode(prompt))


class LabelBatch(NamedTuple):
    tokens: np.ndarray  # [B, T]
    positions: np.ndarray  # [B, T], -1 on padding.
    labels: np.ndarray  # [B] or [B, K]. -1 for padding, and for a label that the model lacks.
    inputs: Mapping[str, np.ndarray] = {}  # For the network too, by keyword.


class Passages(NamedTuple):
    tokens: list[np.ndarray]  # Each within the tokenizer's frame.
    owners: np.ndarray  # The index of each one's text.

    @property
    def lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.tokens)))

    def batches(
        self,
        labels: np.ndarray,
        batch_size: int,
        seed: int = 0,
        shapes: int = 1,
        separator: int | None = None,
    ) -> ExampleBatches:
        """Of `LabelBatch`es. Each passage is an example, with the label of its text."""

        def collate(indices: np.ndarray, length: int) -> LabelBatch:
            rows = padded_rows(self.tokens, indices, length)
            own = np.where(indices >= 0, labels[self.owners[indices]].T, -1).T
            return LabelBatch(rows.tokens, rows.positions, own, segments_of(rows.tokens, separator))

        return ExampleBatches(self.lengths, collate, batch_size, seed=seed, shapes=shapes)


def segments_of(tokens: np.ndarray, separator: int | None) -> dict[str, np.ndarray]:
    """The keyword for an encoder that marks all after a row's first `separator` as second."""
    if separator is None:
        return {}
    ends = tokens == separator
    return {"segments": (ends.cumsum(1) > ends).astype(np.int32)}


def cut_passages(
    texts: Sequence[str],
    tokenizer: Tokenizer,
    context: int,
    too_long: str = "split",
    prompt: str = "",
) -> Passages:
    """As few passages as will hold each text, of about equal length. Each starts with `prompt`.

    Of `TwoTexts`, each passage holds a part of both. If `too_long` is "cut", a text has one
    passage, which is what `transformers` leaves of it.
    """
    require_choice("too_long", too_long, TOO_LONG)
    lead = tokenizer.encode(prompt.rstrip()).tolist()
    before, after = tokenizer.frame
    room = context - len(before) - len(after)
    least = context - room + len(lead) + 1
    require(context >= least, f"data.context must be at least {least}, not {context}.")
    tokens, counts, long = [], [], 0
    for text in texts:
        if isinstance(text, TwoTexts):
            own, fits = _pair_passages(text, tokenizer, context, too_long)
        else:
            whole = tokenizer.framed(prompt + text)
            ids = whole[len(before) : len(whole) - len(after)].tolist()
            fits, parts = len(ids) <= room, [ids[:room]]
            if not fits and too_long == "split":
                shared = lead if ids[: len(lead)] == lead else []
                parts = [shared + part for part in _split(ids[len(shared) :], room - len(shared))]
            own = [[*before, *part, *after] for part in parts]
        tokens += [np.array(ids, np.int32) for ids in own]
        counts.append(len(own))
        long += not fits
    if long:
        fate = "Each is read whole, in passages" if too_long == "split" else "They are cut"
        _log.info("%d of %d texts have over %d tokens. %s.", long, len(texts), context, fate)
    return Passages(tokens, np.repeat(np.arange(len(texts)), counts))


def _split(ids: list[int], room: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(ids, -(-len(ids) // room))] if ids else [[]]


def _pair_passages(
    pair: TwoTexts, tokenizer: Tokenizer, context: int, too_long: str
) -> tuple[list[list[int]], bool]:
    """Each part of one text with each part of the other, and whether they fitted as they were."""
    before, between, after, _ = tokenizer.pair_frame
    room = context - len(before) - len(between) - len(after)
    require(room >= 2, f"For pairs, data.context must be at least {context - room + 2}.")
    texts = [tokenizer.encode(text).tolist() for text in (pair.first, pair.second)]
    shorter = min(*map(len, texts), room // 2)
    rooms = [shorter, room - shorter][:: 1 if len(texts[0]) <= len(texts[1]) else -1]
    parts = (
        _split(ids, own) if too_long == "split" else [ids[:own]]
        for ids, own in zip(texts, rooms, strict=True)
    )
    joined = [[*before, *a, *between, *b, *after] for a, b in itertools.product(*parts)]
    return [ids or [tokenizer.bos_id] for ids in joined], sum(map(len, texts)) <= room


class PairBatch(NamedTuple):
    tokens: np.ndarray  # [B, 2, T]
    positions: np.ndarray  # [B, 2, T], -1 on padding.
    texts: np.ndarray  # [B, 2] a number that equal texts share, and -1 in a row of padding.
    unpooled: np.ndarray  # [B, 2], as `Prompts.unpooled`.


def pair_batches(
    pairs: Sequence[tuple[str, str]],
    tokenizer: Tokenizer,
    batch_size: int,
    context: int,
    seed: int = 0,
    too_long: str = "split",
    prompts: Prompts = Prompts(),  # noqa: B008
) -> ExampleBatches:
    """Of queries and documents. A pair is an example for each passage of its longer text."""
    numbers: dict[str, int] = {}
    texts = np.array([[numbers.setdefault(text, len(numbers)) for text in pair] for pair in pairs])
    both = prompts.query, prompts.document
    first, second = (
        cut_passages([pair[side] for pair in pairs], tokenizer, context, too_long, prompt)
        for side, prompt in enumerate(both)
    )
    counts = np.stack([np.bincount(first.owners), np.bincount(second.owners)], 1)
    starts = counts.cumsum(0) - counts + [0, len(first.tokens)]
    owners = np.repeat(np.arange(len(pairs)), counts.max(1))
    turns = np.arange(len(owners)) - owners.searchsorted(owners)
    examples = starts[owners] + turns[:, None] % counts[owners]
    sequences = first.tokens + second.tokens
    unpooled = np.array([prompts.unpooled(prompt, tokenizer) for prompt in both], np.int32)

    def collate(indices: np.ndarray, length: int) -> PairBatch:
        real, shape = indices[:, None] >= 0, (len(indices), 2, length)
        rows = padded_rows(sequences, np.where(real, examples[indices], -1).ravel(), length)
        own = np.where(real, texts[owners[indices]], -1).astype(np.int32)
        tokens, positions = rows.tokens.reshape(shape), rows.positions.reshape(shape)
        return PairBatch(tokens, positions, own, real * unpooled)

    lengths = np.array(list(map(len, sequences)))[examples].max(1)
    # A pair is told apart only from those of its own shape, so a shape needs many.
    shapes = min(max(len(examples) // (10 * batch_size), 1), 3)
    return ExampleBatches(lengths, collate, batch_size, seed=seed, shapes=shapes)
