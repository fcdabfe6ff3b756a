"""The whole distribution at each position of a given text."""

from collections.abc import Iterator

import numpy as np

from lm.inference.protocol import LanguageModel


def walk(
    model: LanguageModel, tokens: np.ndarray, given: int, capacity: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Each position of `tokens`, `[B, T]`, after the first `given`, and its prediction `[B, V]`."""
    logprobs, state = model.start(tokens[:, :given], np.ones((len(tokens), given), bool), capacity)
    yield given, np.asarray(logprobs)
    for position in range(given + 1, tokens.shape[1]):
        logprobs, state = model.step(state, tokens[:, position - 1])
        yield position, np.asarray(logprobs)
