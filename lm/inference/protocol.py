"""What scoring, sampling and calibration ask of a model."""

from typing import Any, Protocol

# A NumPy or a jax array: counted models stay on the host, and neural ones on the device.
Array = Any
State = Any


class LanguageModel(Protocol):
    """A distribution over the next token. Each row is one document, or one stretch of one.

    A row begins with whatever it is conditioned on, usually the start token. `mask` is False on
    padding, which follows the row's tokens and changes nothing. All results are natural logarithms.
    The law: `score` equals the values gathered from `start` and `step`.

    A model that sets `traceable = True` is a pytree whose `step` jax can trace. Decoding then runs
    in a compiled loop, to which the model's arrays are arguments. If it has `for_steps(rows)`,
    the loop steps the model that this gives. A model may also have `for_generation()`, which gives
    one that is quicker and less exact.
    """

    @property
    def vocab_size(self) -> int: ...

    @property
    def context(self) -> int | None:
        """The most tokens that one prediction can be given, or None for no limit."""

    def score(self, tokens: Array, mask: Array) -> Array:
        """`[B, T]` -> `[B, T - 1]`: each token after the first, given those before; 0 if masked."""

    def start(self, prompt: Array, mask: Array, capacity: int) -> tuple[Array, State]:
        """`[B, T]` -> the next token's `[B, V]`, and a state with room for `capacity` tokens.

        The prompt counts towards `capacity`. Every leaf of the state has the batch first.
        """

    def step(self, state: State, token: Array) -> tuple[Array, State]:
        """Reads one more token, `[B]`, and gives the next one's `[B, V]`."""


def for_generation(model: LanguageModel) -> LanguageModel:
    """What text is drawn from. No figure is computed with it."""
    return model.for_generation() if hasattr(model, "for_generation") else model
