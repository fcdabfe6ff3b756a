"""What scoring, decoding and calibration ask of a model, and what follows from it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

# A NumPy or a jax array: counted models stay on the host, and neural ones on the device.
Array = Any
State = Any


class LanguageModel(Protocol):
    """A distribution over the next token. Each row is one document, or one stretch of one.

    A row begins with whatever it is conditioned on, usually the start token. `mask` is False on
    padding, which follows the row's tokens. All results are natural logarithms. The laws:

    - However a row is cut into calls of `extend`, it gets the predictions that `score` gathers.
    - Padding changes nothing, so a row that is all padding keeps its state.
    - Rows are independent, and every array of a state has them first. So `take_rows` and
      `put_rows` can reorder or replace them.
    - A state is a value. To roll back, extend the one that was kept with the accepted tokens.

    A subclass inherits `start` and `step`. A model may also have only those two, and no `extend`.

    A model that sets `traceable = True` is a pytree that jax can trace a step of. Decoding then
    runs in a compiled loop, to which the model's arrays are arguments. If it has `for_steps(rows)`,
    the loop steps the model that this gives. A model may also have `for_generation()`, which gives
    one that is quicker and less exact.
    """

    if TYPE_CHECKING:  # At run time a property would keep a subclass from setting these.

        @property
        def vocab_size(self) -> int: ...

        @property
        def context(self) -> int | None:
            """The most tokens that one prediction can be given, or None for no limit."""

    def score(self, tokens: Array, mask: Array) -> Array:
        """`[B, T]` -> `[B, T - 1]`: each token after the first, given those before; 0 if masked."""

    def empty(self, rows: int, capacity: int) -> State:
        """The state before any token, with room for `capacity` of them in each row."""

    def extend(
        self, state: State, tokens: Array, mask: Array, each: bool = False
    ) -> tuple[Array, State]:
        """Reads `[B, T]`. Predicts what follows a row's last token, `[B, V]`, or `each` of them,
        `[B, T, V]`. What it gives for padding means nothing.
        """

    def start(self, prompt: Array, mask: Array, capacity: int) -> tuple[Array, State]:
        """Reads `[B, T]` into an empty state. The prompt counts towards `capacity`."""
        return self.extend(self.empty(len(prompt), capacity), prompt, mask)

    def step(self, state: State, token: Array) -> tuple[Array, State]:
        """Reads one more token, `[B]`, and gives the next one's `[B, V]`."""
        return self.extend(state, np.asarray(token)[:, None], np.ones((len(token), 1), bool))


def for_generation(model: LanguageModel) -> LanguageModel:
    """What text is drawn from. No figure is computed with it."""
    return model.for_generation() if hasattr(model, "for_generation") else model


def for_steps(model: LanguageModel, rows: int) -> LanguageModel:
    """What reads so many tokens at a time the most quickly."""
    return model.for_steps(rows) if hasattr(model, "for_steps") else model


def extensible(model: LanguageModel) -> LanguageModel:
    """`model`, with `empty` and `extend` made from `start` and `step` if it has only those."""
    own = getattr(type(model), "extend", LanguageModel.extend)
    return _RowByRow(model) if own is LanguageModel.extend else model


@dataclasses.dataclass(frozen=True)
class _Row:
    capacity: int
    state: State = None  # Of a batch of one.
    started: bool = False


class _RowByRow(LanguageModel):
    vocab_size: int = 0
    context: int | None = None

    def __init__(self, model: LanguageModel):
        self._model, self.vocab_size, self.context = model, model.vocab_size, model.context

    def score(self, tokens: Array, mask: Array) -> Array:
        return self._model.score(tokens, mask)

    def empty(self, rows: int, capacity: int) -> np.ndarray:
        return np.array([_Row(capacity)] * rows)

    def extend(
        self, state: State, tokens: Array, mask: Array, each: bool = False
    ) -> tuple[np.ndarray, State]:
        if each:
            return token_by_token(self, state, tokens, mask)
        logprobs, state = np.zeros((len(state), self.vocab_size)), state.copy()
        for index in np.flatnonzero(np.any(mask, 1)):
            row, ids, real = state[index], tokens[index], mask[index]
            if row.started:
                own = row.state
                for token in ids[real]:
                    latest, own = self._model.step(own, token[None])
            else:
                latest, own = self._model.start(ids[None], real[None], row.capacity)
            logprobs[index], state[index] = latest[0], _Row(row.capacity, own, started=True)
        return logprobs, state


def token_by_token(
    model: LanguageModel, state: State, tokens: Array, mask: Array
) -> tuple[np.ndarray, State]:
    """`extend` with `each`, for a model that predicts one position at a time."""
    predictions = []
    for t in range(tokens.shape[1]):
        logprobs, state = model.extend(state, tokens[:, t, None], mask[:, t, None])
        predictions.append(logprobs)
    return np.stack(predictions, 1), state


def walk(
    model: LanguageModel, tokens: np.ndarray, given: int, capacity: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Each position of `tokens`, `[B, T]`, after the first `given`, and its prediction `[B, V]`."""
    logprobs, state = model.start(tokens[:, :given], np.ones((len(tokens), given), bool), capacity)
    yield given, np.asarray(logprobs)
    for position in range(given + 1, tokens.shape[1]):
        logprobs, state = model.step(state, tokens[:, position - 1])
        yield position, np.asarray(logprobs)


def take_rows(state: State, rows: Array) -> State:
    """The state of those rows, `[N]`, in that order."""
    return map_rows(lambda leaf: leaf[rows], state)


def put_rows(state: State, rows: Array, new: State) -> State:
    """`state` with its `rows`, `[N]`, replaced by the N of `new`, which has the same capacity."""

    def put(leaf: Array, part: Array) -> Array:
        if not isinstance(leaf, np.ndarray):
            return leaf.at[rows].set(part)
        leaf = leaf.copy()
        leaf[rows] = part
        return leaf

    return map_rows(put, state, new)


def map_rows(function: Callable[..., Array], *states: State, beams: bool = False) -> State:
    """`function` of each array of `states`. With `beams`, what a prompt's beams share is left."""
    if isinstance(states[0], np.ndarray):
        return function(*states)
    if type(states[0]) is tuple:
        return tuple(map_rows(function, *own, beams=beams) for own in zip(*states, strict=True))
    import jax  # Here, so that a counted model needs none.

    from lm.layers.context import Shared

    def is_left(part: State) -> bool:
        return beams and isinstance(part, Shared)

    return jax.tree.map(
        lambda *own: own[0] if is_left(own[0]) else function(*own), *states, is_leaf=is_left
    )
