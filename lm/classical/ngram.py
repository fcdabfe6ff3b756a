"""An n-gram model in back-off form, held in sorted arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lm import storage
from lm.classical.archive import load_arrays, save_arrays
from lm.errors import require

FORMAT = 1
ARRAYS_FILE = "ngram.npz"
ABSENT = -1


class Level(NamedTuple):
    """The n-grams of one length. An n-gram's context is all of it but the last token.

    The key of an n-gram is `context * vocab_size + token`, where `context` is an index into the
    level below. So the levels form a trie, and the n-grams of one context lie side by side.
    The first level lists every token, under the empty context, 0.
    """

    keys: np.ndarray  # int64 [N], ascending.
    log_probs: np.ndarray  # float32 [N]: of the token, given the context.
    log_backoffs: np.ndarray  # float32 [contexts]: the weight of a token that is not listed.


def find(keys: np.ndarray, contexts: np.ndarray, tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """The index in `keys` of each context followed by its token, or `ABSENT`."""
    if not len(keys):
        return np.full(contexts.shape, ABSENT, np.int64)
    wanted = contexts.astype(np.int64) * vocab_size + tokens  # Negative for an absent context.
    nearest = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return np.where(keys[nearest] == wanted, nearest, ABSENT)


def find_all(
    keys: Sequence[np.ndarray], tokens: np.ndarray, before: np.ndarray | None = None
) -> list[np.ndarray]:
    """For each level's `keys`, the index of the n-gram that ends at each of `tokens`, `[B, T]`.

    `before`, `[B, order]`, has those of the n-grams that end just before the first token.
    """
    found = [tokens]
    for n, level_keys in enumerate(keys[1:]):
        contexts = np.empty(tokens.shape, np.int64)
        contexts[:, :1] = ABSENT if before is None else before[:, n, None]
        contexts[:, 1:] = found[-1][:, :-1]
        found.append(find(level_keys, contexts, tokens, len(keys[0])))
    return found


class NGram:
    """A `LanguageModel` in NumPy. Log-probabilities are float64, and -inf where there is none.

    `p(w | h)` is listed, or else it is `backoff(h) * p(w | h less its first token)`. A context
    that is not listed has a weight of 1. The state is int64 `[B, order]`: the index of the last
    token, of the last two, and so on, in their levels.
    """

    context = None

    def __init__(self, levels: Sequence[Level]):
        self.levels = tuple(levels)
        self.order = len(levels)
        self.vocab_size = len(levels[0].keys)

    @property
    def parameters(self) -> int:
        """How many probabilities and back-off weights the model lists."""
        sizes = [len(level.keys) for level in self.levels]
        return sum(sizes) + sum(sizes[:-1])

    def score(self, tokens: ArrayLike, mask: ArrayLike) -> np.ndarray:
        found = self._find_all(tokens, mask)
        scores = self.levels[0].log_probs[found[0][:, 1:]].astype(np.float64)
        for level, shorter, longer in zip(self.levels[1:], found, found[1:], strict=False):
            contexts, ngrams = shorter[:, :-1], longer[:, 1:]
            known, listed = contexts != ABSENT, ngrams != ABSENT
            scores[known] += level.log_backoffs[contexts[known]]
            scores[listed] = level.log_probs[ngrams[listed]]
        return np.where(np.asarray(mask)[:, 1:], scores, 0.0)

    def empty(self, rows: int, capacity: int) -> np.ndarray:
        return np.full((rows, self.order), ABSENT, np.int64)

    def extend(
        self, state: np.ndarray, tokens: ArrayLike, mask: ArrayLike, each: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        found = np.stack(self._find_all(tokens, mask, state), axis=-1)  # [B, T, order]
        states = np.concatenate([state[:, None], found], 1)
        state = states[np.arange(len(state)), np.sum(mask, 1)]
        if each:
            return np.stack([self._predict(row) for row in found]), state
        return self._predict(state), state

    def start(
        self, prompt: ArrayLike, mask: ArrayLike, capacity: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.extend(self.empty(np.shape(prompt)[0], capacity), prompt, mask)

    def step(self, state: np.ndarray, token: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return self.extend(state, np.reshape(token, (-1, 1)), np.ones((len(state), 1), bool))

    def save(self, directory: storage.PathLike) -> None:
        path = storage.as_path(directory) / ARRAYS_FILE
        arrays = {
            f"{field}_{n}": array
            for n, level in enumerate(self.levels, 1)
            for field, array in level._asdict().items()
        }
        save_arrays(path, arrays, {"format": FORMAT})

    @classmethod
    def load(cls, directory: storage.PathLike) -> "NGram":
        arrays, _ = load_arrays(storage.as_path(directory) / ARRAYS_FILE, FORMAT)
        orders = range(1, len(arrays) // len(Level._fields) + 1)
        return cls([Level(*(arrays[f"{name}_{n}"] for name in Level._fields)) for n in orders])

    def _predict(self, state: np.ndarray) -> np.ndarray:
        """`[B, order]` -> `[B, V]`, from the shortest context to the longest."""
        size = self.vocab_size
        log_probs = np.tile(self.levels[0].log_probs.astype(np.float64), (len(state), 1))
        for row, contexts in zip(log_probs, state.tolist(), strict=True):
            for level, context in zip(self.levels[1:], contexts, strict=False):
                if context != ABSENT:
                    first, last = level.keys.searchsorted([context * size, (context + 1) * size])
                    row += level.log_backoffs[context]
                    row[level.keys[first:last] - context * size] = level.log_probs[first:last]
        return log_probs

    def _find_all(
        self, tokens: ArrayLike, mask: ArrayLike, before: np.ndarray | None = None
    ) -> list[np.ndarray]:
        ids = np.where(mask, tokens, 0).astype(np.int64)
        require(
            ((ids >= 0) & (ids < self.vocab_size)).all(),
            f"A token id is outside this model's vocabulary of {self.vocab_size:,}. "
            "Encode the text with the model's own tokenizer.",
        )
        return find_all([level.keys for level in self.levels], ids, before)
