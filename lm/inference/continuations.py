"""The likelihood of texts after their contexts, with little spent on the contexts or on padding."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.data.batches.buckets import pad, tight_batches
from lm.errors import UserError, require_choice
from lm.inference.decoding.search import LONG_PROMPT, Decoding
from lm.inference.protocol import LanguageModel
from lm.inference.sliding import TOKEN_BUDGET, longest_prompt, score_sequences, unlimited
from lm.inference.text_model import TextModel
from lm.text.tokenizer import Continuation

_WALK_ROWS = 64
_SECONDS_PER_LINE = 30.0

_log = logging.getLogger(__name__)


class Likelihood(NamedTuple):
    logprob: float
    tokens: int
    greedy: bool | None = None  # Whether each token was the likeliest, if that is known.


def score_continuations(
    model: TextModel, pairs: Iterable[tuple[str, str]], long_prompt: str = Decoding.long_prompt
) -> list[Likelihood]:
    """Each continuation's likelihood after its context. Nothing is put between or after them."""
    endings = [model.tokenizer.continuations(context, [text])[0] for context, text in pairs]
    places = [f"Pair {number:,}" for number in range(1, len(endings) + 1)]
    return score_endings(model.model, fit_context(model, endings, places, long_prompt), greedy=True)


def fit_context(
    model: TextModel, endings: Sequence[Continuation], places: Sequence[str], long_prompt: str
) -> list[Continuation]:
    """Refuses a context that the model cannot hold or, with "cut", cuts its start and says so."""
    require_choice("long_prompt", long_prompt, LONG_PROMPT)
    size, fitted, cut = longest_prompt(model.model), [], {}
    for place, (ids, given) in zip(places, endings, strict=True):
        excess = 0 if size is None or given == 1 else max(len(ids) - 1 - size, 0)
        if excess:
            cut[place] = len(ids) - 1
        # A sliding window reads what does not fit even then, and all that a mixture is given.
        drop = excess if excess < given and model.model.context else 0
        fitted.append(Continuation(ids[drop:], given - drop))
    if cut:
        place, length = next(iter(cut.items()))
        problem = f"{place} has {length:,} tokens to read, and {model.name} holds {size:,}"
        if long_prompt != "cut":
            raise UserError(f"{problem}. Shorten it, or pass --long_prompt=cut.")
        _log.warning("%s. Cut the start off it, and off %d more.", problem, len(cut) - 1)
    return fitted


def score_endings(
    model: LanguageModel, endings: Sequence[Continuation], greedy: bool = False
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


def progress(total: int) -> Callable[[int, str], None]:
    """Takes how many of what are scored so far, and logs that now and then."""
    reported = time.monotonic()

    def report(done: int, what: str) -> None:
        nonlocal reported
        if time.monotonic() - reported > _SECONDS_PER_LINE and done < total:
            _log.info("Scored %s of %s %s.", f"{done:,}", f"{total:,}", what)
            reported = time.monotonic()

    return report


def _score_at(model: Any, endings: Sequence[Continuation]) -> list[Likelihood]:
    results, report = {}, progress(len(endings))
    lengths = [len(ending.ids) - 1 for ending in endings]
    for indices, rows, width in tight_batches(lengths, TOKEN_BUDGET):
        sequences = [endings[index].ids for index in indices]
        tokens, mask = pad(sequences, rows, min(width, model.context or width) + 1)
        given = np.resize([endings[index].given for index in indices], rows)
        chosen = mask & (np.arange(tokens.shape[1]) >= given[:, None])
        scores, likeliest = model.score_at(tokens, mask, chosen)
        for row, index in enumerate(indices):
            own = chosen[row, 1:]
            logprob = float(scores[row, own].sum(dtype=np.float64))
            results[index] = Likelihood(logprob, int(own.sum()), bool(likeliest[row, own].all()))
        report(len(results), "texts")
    return [results[index] for index in range(len(endings))]


def _score_whole(
    model: LanguageModel, endings: Sequence[Continuation], greedy: bool
) -> list[Likelihood]:
    scores = score_sequences(model, [ending.ids for ending in endings])
    verdicts: list[bool | None] = [None] * len(endings)
    for first in range(0, len(endings) if greedy else 0, _WALK_ROWS):
        part = slice(first, first + _WALK_ROWS)
        verdicts[part] = _are_greedy(unlimited(model), endings[part])
    return [
        Likelihood(float(row[given - 1 :].sum()), len(ids) - given, verdict)
        for (ids, given), row, verdict in zip(endings, scores, verdicts, strict=True)
    ]


def _are_greedy(model: LanguageModel, endings: Sequence[Continuation]) -> list[bool]:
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
