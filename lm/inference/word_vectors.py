"""A vector for each word, and what cosines say about them."""

import dataclasses
import difflib
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from lm.errors import UserError, require
from lm.text import Tokenizer

_CELLS = 1 << 24  # The most cosines held at a time.


class Neighbour(NamedTuple):
    word: str
    cosine: float


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays so, and has a cosine of 0 with all."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def token_words(tokenizer: Tokenizer) -> dict[int, str]:
    """A distinct name for each token but the special ones.

    A token that is a whole word after a space has that word's name. Any other keeps the name of
    its piece, after `##` if a word has taken it.
    """
    special = {tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id, tokenizer.mask_id}
    ids = [id for id in range(tokenizer.vocab_size) if id not in special]
    names = {}
    for id in ids:
        word = tokenizer.decode([id]).strip(" ")
        if len(word.encode().split()) == 1 and tokenizer.encode(f"a {word}")[-1] == id:
            names[id] = word
    taken = set(names.values())
    for id in (id for id in ids if id not in names):
        name = tokenizer.piece(id)
        while name in taken:
            name = f"##{name}"
        names[id] = name
        taken.add(name)
    return dict(sorted(names.items()))


@dataclasses.dataclass(frozen=True, eq=False)
class WordVectors:
    """A word is found as it is spelt or, failing that, as the first that differs only in case."""

    kind: ClassVar[str] = "word_vectors"

    words: Sequence[str]
    vectors: np.ndarray  # [N, D]
    name: str = "model"

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer, table: np.ndarray, name: str) -> "WordVectors":
        """The rows of an embedding table, by the names of `token_words`."""
        names = token_words(tokenizer)
        return cls(list(names.values()), np.asarray(table, np.float32)[list(names)], name)

    @property
    def parameters(self) -> int:
        return self.vectors.size

    @functools.cached_property
    def units(self) -> np.ndarray:
        return unit_length(self.vectors)

    def find(self, word: str) -> int | None:
        return self._exact.get(word, self._folded.get(word.casefold()))

    def rows(self, words: Sequence[str]) -> np.ndarray:
        """The index of each word, all of which must be known."""
        for word in words:
            if self.find(word) is None:
                near = "".join(difflib.get_close_matches(word, self.words, n=1))
                remedy = f"Did you mean {near!r}?" if near else "Try a commoner word."
                raise UserError(f"{self.name} has no vector for {word!r}. {remedy}")
        return np.array([self.find(word) for word in words], int)

    def similarity(self, first: str, second: str) -> float:
        one, other = self.units[self.rows([first, second])]
        return float(one @ other)

    def neighbours(self, word: str, top: int = 10) -> list[Neighbour]:
        (row,) = self.rows([word])
        cosines = self.units @ self.units[row]
        cosines[row] = -np.inf
        return self._best(cosines, top)

    def analogy(self, a: str, b: str, c: str, top: int = 10) -> list[Neighbour]:
        """`a` is to `b` as `c` is to these: the nearest to b - a + c, but for those three."""
        return self._best(self._offset_cosines(self.rows([a, b, c])[None])[0], top)

    def solves(self, questions: np.ndarray) -> np.ndarray:
        """For rows `[Q, 4]` of a, b, c and d, whether the best answer is d, in any letter case."""
        parts = np.array_split(questions[:, :3], 1 + len(questions) * len(self.words) // _CELLS)
        answers = np.concatenate([self._offset_cosines(part).argmax(1) for part in parts])
        return self._first_spelling[answers] == self._first_spelling[questions[:, 3]]

    def _offset_cosines(self, triples: np.ndarray) -> np.ndarray:
        a, b, c = self.units[triples.T]
        cosines = unit_length(b - a + c) @ self.units.T
        for given in self._first_spelling[triples.T]:
            cosines[given[:, None] == self._first_spelling] = -np.inf
        return cosines

    def _best(self, cosines: np.ndarray, top: int) -> list[Neighbour]:
        require(top >= 1, f"Ask for at least 1 neighbour, not {top}.")
        best = np.argsort(-cosines, kind="stable")[:top]
        return [Neighbour(self.words[i], float(cosines[i])) for i in best if cosines[i] > -np.inf]

    @functools.cached_property
    def _exact(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    @functools.cached_property
    def _folded(self) -> dict[str, int]:
        return {word.casefold(): row for word, row in reversed(self._exact.items())}

    @functools.cached_property
    def _first_spelling(self) -> np.ndarray:
        return np.array([self._folded[word.casefold()] for word in self.words], np.int32)
