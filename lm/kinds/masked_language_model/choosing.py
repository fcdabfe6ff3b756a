"""Choosing by pseudo-log-likelihood (Salazar et al., 2020): each token is hidden in its turn."""

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.data import Question
from lm.data.batches.word_rows import WordRow, packed_batches
from lm.errors import require
from lm.inference.choosing import Asking, encode_choices
from lm.inference.continuations import Likelihood, progress
from lm.text import Tokenizer

_TOKENS_AT_ONCE = 1 << 18


class Marked(NamedTuple):
    ids: tuple[int, ...]
    scored: tuple[int, ...]  # Indices in `ids`.


def marked_choices(
    question: Question, tokenizer: Tokenizer, context: int, asking: Asking
) -> list[Marked]:
    """Each choice within its frame, and which of its tokens count."""
    before, after = map(list, tokenizer.frame)
    if question.context or question.ending:
        encoded = encode_choices(tokenizer, question, asking.separator)
        texts = [([*ids.tolist(), *after], given) for ids, given in encoded]
    else:
        texts = [(tokenizer.framed(choice).tolist(), len(before)) for choice in question.choices]
    marked = []
    for ids, given in texts:
        excess = max(len(ids) - context, 0)
        can_cut = excess <= given - len(before)
        require(
            not excess or (can_cut and asking.long_prompt == "cut"),
            f"{question.place} has {len(ids):,} tokens, and the model reads at most {context:,}. "
            f"Shorten it{', or pass --long_prompt=cut' if can_cut else ''}.",
        )
        del ids[len(before) : len(before) + excess]
        marked.append(Marked(tuple(ids), tuple(range(given - excess, len(ids) - len(after)))))
    return _shared(marked, question.place) if question.shared else marked


def _shared(texts: Sequence[Marked], place: str) -> list[Marked]:
    """With only the tokens that two texts have in common, as in CrowS-Pairs."""
    require(len(texts) == 2, f"{place} is not a pair, so it has no shared tokens to score.")
    blocks = difflib.SequenceMatcher(None, texts[0].ids, texts[1].ids).get_matching_blocks()
    common = ({b[side] + step for b in blocks for step in range(b.size)} for side in (0, 1))
    return [
        Marked(text.ids, tuple(sorted(own.intersection(text.scored))))
        for text, own in zip(texts, common, strict=True)
    ]


def pseudo_likelihoods(
    texts: Sequence[Marked], mask_id: int, context: int, logprobs_at: Callable[..., Any]
) -> list[Likelihood]:
    """`logprobs_at(tokens, positions, places, targets)` takes `[B, T]` twice and `[B, K]` twice.

    The copies of the texts share rows, so little is padding. Equal texts tie exactly.
    """
    distinct = sorted(set(texts), key=lambda text: (-len(text.ids), text))
    work = np.cumsum([len(text.ids) * len(text.scored) for text in distinct], dtype=int)
    sums, report, done = np.zeros(len(distinct)), progress(sum(len(t.scored) for t in distinct)), 0
    # Each part has long texts and short ones, which fill the rows between them.
    parts = 1 + work[-1:].sum() // _TOKENS_AT_ONCE
    for part in range(parts):
        own = [(index, distinct[index]) for index in range(part, len(distinct), parts)]
        batches = list(
            packed_batches(list(itertools.chain(*(_copies(*x, mask_id) for x in own))), context)
        )
        for _, alike in itertools.groupby(batches, lambda batch: batch.tokens.shape):
            group = list(alike)
            most = -(-max((batch.tagged >= 0).sum(1).max() for batch in group) // 4) * 4
            for batch in group:
                places = np.argsort(batch.tagged < 0, axis=1, kind="stable")[:, :most]
                owners, targets = (np.take_along_axis(x, places, 1) for x in batch[2:])
                found = np.asarray(logprobs_at(batch.tokens, batch.positions, places, targets))
                np.add.at(sums, owners[targets >= 0], found[targets >= 0])
                report(done := done + int(np.sum(targets >= 0)), "hidden tokens")
    totals = dict(zip(distinct, sums.tolist(), strict=True))
    return [Likelihood(totals[text], len(text.scored)) for text in texts]


def _copies(index: int, text: Marked, mask_id: int) -> Iterator[WordRow]:
    """One for each scored token, with a mask in its place. `tagged` holds what was hidden."""
    ids = np.array(text.ids, np.int32)
    positions, owners = np.arange(len(ids), dtype=np.int32), np.full(len(ids), index, np.int32)
    for place in text.scored:
        hidden = positions == place
        yield WordRow(np.where(hidden, mask_id, ids), positions, owners, np.where(hidden, ids, -1))
