"""Scores the last tokens of many sequences, and spends little on the rest or on padding."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.data.batches.buckets import pad
from lm.inference.protocol import LanguageModel
from lm.inference.sliding import TOKEN_BUDGET, score_sequences, unlimited
from lm.text.tokenizer import Continuation as Ending

_WALK_ROWS = 64
_SECONDS_PER_LINE = 30.0

_log = logging.getLogger(__name__)


class Likelihood(NamedTuple):
    logprob: float
    tokens: int
    greedy: bool | None = None  # Whether each token was the likeliest, if that is known.


def score_endings(
    model: LanguageModel, endings: Sequence[Ending], greedy: bool = False
) -> list[Likelihood]:
    """Equal endings are scored once, so they tie exactly. One too long for the context slides.

    `greedy` asks for that field of the results, which some models must work out token by token.
    """
    keys = [(ending.ids.tobytes(), ending.given) for ending in endings]
    distinct = dict(zip(keys, endings, strict=True))
    # A network can leave out its output layer at the given tokens.
    limit = (model.context or math.inf) + 1 if hasattr(model, "score_at") else 0
    direct = {key: ending for key, ending in distinct.items() if len(ending.ids) <= limit}
    others = {key: ending for key, ending in distinct.items() if key not in direct}
    results = dict(zip(direct, _score_at(model, list(direct.values())), strict=True))
    results.update(zip(others, _score_whole(model, list(others.values()), greedy), strict=True))
    return [results[key] for key in keys]


def tight_batches(lengths: Sequence[int]) -> Iterator[tuple[list[int], int, int]]:
    """The indices of each batch, longest first, and the rows and width to pad it to.

    A new shape is a new compilation, so one is kept until its padding adds up to a whole batch.
    """
    order = np.argsort(np.negative(lengths), kind="stable").tolist()
    first, width, wasted = 0, 0, TOKEN_BUDGET
    while first < len(order):
        if wasted >= TOKEN_BUDGET:
            longest = max(lengths[order[first]], 1)
            step = 1 << max(longest.bit_length() - 4, 0)  # Eight widths to each doubling.
            width, wasted = -(-longest // step) * step, 0
        rows = min(max(TOKEN_BUDGET // width, 1), 1 << (len(order) - 1).bit_length())
        indices = order[first : first + rows]
        yield indices, rows, width
        first += rows
        wasted += sum(width - lengths[index] for index in indices)


def _score_at(model: Any, endings: Sequence[Ending]) -> list[Likelihood]:
    results, reported = {}, time.monotonic()
    for indices, rows, width in tight_batches([len(ending.ids) - 1 for ending in endings]):
        sequences = [endings[index].ids for index in indices]
        tokens, mask = pad(sequences, rows, min(width, model.context or width) + 1)
        given = np.resize([endings[index].given for index in indices], rows)
        chosen = mask & (np.arange(tokens.shape[1]) >= given[:, None])
        scores, likeliest = model.score_at(tokens, mask, chosen)
        for row, index in enumerate(indices):
            own = chosen[row, 1:]
            logprob = float(scores[row, own].sum(dtype=np.float64))
            results[index] = Likelihood(logprob, int(own.sum()), bool(likeliest[row, own].all()))
        if time.monotonic() - reported > _SECONDS_PER_LINE and len(results) < len(endings):
            _log.info("Scored %s of %s texts.", f"{len(results):,}", f"{len(endings):,}")
            reported = time.monotonic()
    return [results[index] for index in range(len(endings))]


def _score_whole(model: LanguageModel, endings: Sequence[Ending], greedy: bool) -> list[Likelihood]:
    scores = score_sequences(model, [ending.ids for ending in endings])
    verdicts: list[bool | None] = [None] * len(endings)
    for first in range(0, len(endings) if greedy else 0, _WALK_ROWS):
        part = slice(first, first + _WALK_ROWS)
        verdicts[part] = _are_greedy(unlimited(model), endings[part])
    return [
        Likelihood(float(row[given - 1 :].sum()), len(ids) - given, verdict)
        for (ids, given), row, verdict in zip(endings, scores, verdicts, strict=True)
    ]


def _are_greedy(model: LanguageModel, endings: Sequence[Ending]) -> list[bool]:
    prompts, mask = pad([ids[:given] for ids, given in endings])
    targets, real = pad([ids[given:] for ids, given in endings])
    logprobs, state = model.start(prompts, mask, prompts.shape[1] + targets.shape[1])
    greedy = np.ones(len(endings), bool)
    for t, target in enumerate(targets.T):
        values = np.asarray(logprobs)
        greedy &= ~real[:, t] | (values[np.arange(len(target)), target] == values.max(1))
        if not real[greedy, t + 1 :].any():
            break
        logprobs, state = model.step(state, target)
    return list(greedy.tolist())
