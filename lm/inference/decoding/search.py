"""The one loop that feeds a model the tokens that a search chooses.

A search is a tuple of arrays with a pure function, `advance`, written with the operations that
NumPy and jax share. So one rule serves an n-gram on the host and a network in a compiled loop.
"""

import collections
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from lm.data.batches.buckets import bucket_length, pad
from lm.inference.decoding import host
from lm.inference.decoding.limits import Limits, roomy
from lm.inference.protocol import Array, LanguageModel, State
from lm.inference.sliding import in_view

_BURST = 8  # Steps between two looks from the host, which streams text and finds stop strings.
_SHORT_CONTEXT = 64  # Is read whole: that costs less than another program once the window slides.

DEAD_END = (
    "The model gives no token any probability after this text. Try another prompt, a smoothed "
    "model or a larger no_repeat_ngram_size; or, for a network, check that its weights are finite."
)


class Hypothesis(NamedTuple):
    tokens: np.ndarray  # Without the prompt, or the end token.
    logprob: float  # With the end token's, and after any repetition penalty.
    score: float  # What beams are ranked by. For a sample, `logprob` again.
    ended: bool  # By an end token, and not by the limit.

    @classmethod
    def of(cls, tokens: np.ndarray, logprob: float, score: float, ends: np.ndarray) -> Self:
        ended = len(tokens) > 0 and tokens[-1] in ends
        return cls(tokens[:-1] if ended else tokens, logprob, score, ended)


class Search(Protocol):
    """R rows for B prompts, with those of one prompt together."""

    @property
    def limits(self) -> Limits: ...
    @property
    def steps(self) -> Array: ...
    @property
    def tokens(self) -> Array: ...  # [R, L]
    @property
    def done(self) -> Array: ...  # [B]
    @property
    def parents(self) -> Array | None: ...  # [R] the row that each came from, unless its own.

    def advance(self, logprobs: Array, backend: ModuleType) -> Self:
        """Adds a token to each row, given `[R, V]`."""


S = TypeVar("S", bound=Search)
T = TypeVar("T")


def explore(model: LanguageModel, prompts: Sequence[np.ndarray], search: S) -> Iterator[S]:
    """`search` now and every few steps, until it is done. Past the context, the window slides."""
    backend = _backend(model)
    advance, extend = backend.compiled(_advance), backend.compiled(_extend, donated="state")
    prompts = [prompt if len(prompt) else np.zeros(1, np.int32) for prompt in prompts]
    width, most = len(search.tokens) // len(prompts), int(search.limits.lengths.max())
    stepper = model.for_steps(len(search.tokens)) if hasattr(model, "for_steps") else model
    yield search
    while not np.asarray(search.done).all():
        steps, rows = int(search.steps), prompts
        if steps:
            added = np.asarray(search.tokens)[:, :steps]
            rows = [np.append(prompts[row // width], new) for row, new in enumerate(added)]
        logprobs, state, room = _read(model, rows, most - steps)
        if width > 1 and not steps:  # A prompt is read once for all of its beams.
            logprobs, state = backend.repeat((logprobs, state), width)
        search = advance(search, logprobs, backend)
        yield search
        while not np.asarray(search.done).all() and (now := int(search.steps)) < steps + room:
            until = np.int32(min(now + _BURST, steps + room))
            search, state = extend(stepper, search, state, until, backend)
            yield search


def last(stages: Iterator[T]) -> T:
    return collections.deque(stages, maxlen=1)[0]


def written(tokens: Array, step: Array, token: Array, xp: ModuleType) -> Array:
    """`[..., L]` with `token`, `[...]`, at index `step`."""
    return xp.where(xp.arange(tokens.shape[-1]) == step, token[..., None], tokens)


def _backend(model: LanguageModel) -> ModuleType:
    if not getattr(model, "traceable", False):
        return host
    from lm.inference.decoding import device  # Here, so that a counted model needs no jax.

    return device


def _read(model: LanguageModel, rows: list[np.ndarray], wanted: int) -> tuple[Array, State, int]:
    """Starts `model` on `rows`. Also gives how many predictions it has room for."""
    rows, context = [in_view(model, row) for row in rows], model.context
    longest = max(map(len, rows))
    # Padding lets the prompts of a bucket share a program. A translator's are all the same.
    if getattr(model, "memory", None) is not None:
        padded = longest
    elif context and context <= _SHORT_CONTEXT:
        padded = context
    else:
        padded = bucket_length(longest, context)
    capacity = roomy(padded + wanted - 1)  # The last token is never read.
    capacity = min(capacity, context or capacity)
    return *model.start(*pad(rows, length=padded), capacity), capacity - longest + 1


def _advance(search: S, logprobs: Array, backend: ModuleType) -> S:
    return search.advance(backend.xp.asarray(logprobs), backend)


def _extend(
    model: LanguageModel, search: S, state: State, until: Array, backend: ModuleType
) -> tuple[S, State]:
    def going(carry: tuple[S, State]) -> Array:
        return (carry[0].steps < until) & ~carry[0].done.all()

    def step(carry: tuple[S, State]) -> tuple[S, State]:
        search, state = carry
        if search.parents is not None:
            state = backend.follow(state, search.parents)
        logprobs, state = model.step(state, search.tokens[:, search.steps - 1])
        return _advance(search, logprobs, backend), state

    return backend.loop(going, step, (search, state))
