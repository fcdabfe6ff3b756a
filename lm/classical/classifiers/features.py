"""Texts as sparse vectors of word and character n-grams."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lm.classical.ngram import ABSENT, find
from lm.errors import require
from lm.text.terms import split_terms

SHORTEST_CHARACTERS = 2
_BASE = 1 << 32  # Above any word's id or code point.
_BLOCK_ROWS = 2000  # Whose characters are multiplied out at a time, to bound memory.


class Ragged(NamedTuple):
    """Sequences, end to end."""

    items: np.ndarray  # [T]
    lengths: np.ndarray  # [N]

    @property
    def rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """`[N, F]`: the word n-grams and then the character n-grams of `N` texts.

    A word always has the same characters, so their part is kept as `words @ spellings`. That is
    several times smaller than the product, and as much quicker to multiply by.
    """

    ngrams: sparse.csr_array  # [N, G]
    words: sparse.csr_array  # [N, W], over the words of these texts.
    spellings: sparse.csr_array  # [W, F - G]

    @property
    def shape(self) -> tuple[int, int]:
        return self.ngrams.shape[0], self.ngrams.shape[1] + self.spellings.shape[1]

    def __getitem__(self, rows: np.ndarray) -> "Matrix":
        return Matrix(self.ngrams[rows], self.words[rows], self.spellings)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """`[F, K]` -> `[N, K]`."""
        of_words, of_characters = np.split(weights, [self.ngrams.shape[1]])
        return self.ngrams @ of_words + self.words @ (self.spellings @ of_characters)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """`[N, K]` -> `[F, K]`."""
        return np.concatenate([self.ngrams.T @ values, self.spellings.T @ (self.words.T @ values)])


@dataclasses.dataclass(frozen=True)
class NGramIndex:
    """Numbers the n-grams of sequences. A key is `prefix * _BASE + symbol`, as in a trie."""

    keys: Sequence[np.ndarray]  # For each length from 1, ascending.
    rarity: np.ndarray  # float32, for all keys in turn. An n-gram that is not used has 0.

    def count(self, sequences: Ragged) -> sparse.csr_array:
        """`[N, G]`, for the n-grams that are used."""
        return _count(sequences, len(self.keys), self.keys)[0][:, self.rarity > 0]

    def symbols(self, columns: np.ndarray) -> Iterable[list[int]]:
        """What each of these columns of `count` stands for."""
        starts = np.cumsum([0, *map(len, self.keys)])
        for number in np.flatnonzero(self.rarity)[columns]:
            level = np.searchsorted(starts, number, "right") - 1
            index, symbols = number - starts[level], []
            for keys in reversed(self.keys[: level + 1]):
                index, symbol = divmod(int(keys[index]), _BASE)
                symbols.append(symbol)
            yield symbols[::-1]


@dataclasses.dataclass(frozen=True)
class Features:
    vocabulary: Sequence[str]
    words: NGramIndex
    characters: NGramIndex  # Within a word, with a space on either side.
    tfidf: bool  # Or else an n-gram is 1 if it is there.

    def matrix(self, texts: Sequence[str]) -> tuple[Matrix, list[str]]:
        """The vectors of `texts`, and the words that `Matrix.words` counts."""
        present, sequences = _read(texts)
        ids = np.array([self._ids.get(word, len(self._ids)) for word in present], np.int64)
        ngrams = self.words.count(sequences._replace(items=ids[sequences.items]))
        spellings = self.characters.count(_spelled(present))
        return self._weighted(ngrams, _bags(sequences, len(present)), spellings), present

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word: id for id, word in enumerate(self.vocabulary)}

    def _weighted(
        self, ngrams: sparse.csr_array, words: sparse.csr_array, spellings: sparse.csr_array
    ) -> Matrix:
        for counts in (ngrams, words):
            counts.data = 1 + np.log(counts.data) if self.tfidf else np.ones_like(counts.data)
        if self.tfidf:
            for counts, index in ((ngrams, self.words), (spellings, self.characters)):
                counts.data *= index.rarity[index.rarity > 0][counts.indices]
            blocks = range(0, words.shape[0], _BLOCK_ROWS)
            _divide(
                words, np.hstack([_norms(words[i : i + _BLOCK_ROWS] @ spellings) for i in blocks])
            )
            _divide(ngrams, _norms(ngrams))
        return Matrix(ngrams, words, spellings)


def fit_features(
    texts: Sequence[str], words: int, characters: int, tfidf: bool, limit: int
) -> tuple[Features, Matrix]:
    """N-grams of up to so many words and characters, and the vectors of `texts`.

    Of each kind, at most the `limit` commonest are kept. With `tfidf`, each kind has length 1.
    """
    require(0 <= words <= 8, f"model.words, the longest n-gram, must be 0 to 8, not {words}.")
    require(
        SHORTEST_CHARACTERS <= characters <= 16 or (characters == 0 and words),
        f"model.characters, the longest n-gram, must be 2 to 16, or 0 if there are words, not "
        f"{characters}.",
    )
    vocabulary, sequences = _read(texts)
    require(vocabulary, "Every text is blank. Check that text_field names the texts.")
    bags = _bags(sequences, len(vocabulary))
    ngrams, word_keys = _count(sequences, words)
    spellings, character_keys = _count(_spelled(vocabulary), characters)
    # How many texts hold each n-gram. For characters, a text counts once for each word with them.
    holders = _holders(spellings, _holders(bags)).clip(max=len(texts))
    holders[: sum(map(len, character_keys[: SHORTEST_CHARACTERS - 1]))] = 0
    of_words = NGramIndex(word_keys, _rarity(_holders(ngrams), len(texts), limit))
    of_characters = NGramIndex(character_keys, _rarity(holders, len(texts), limit))
    features = Features(vocabulary, of_words, of_characters, tfidf)
    ngrams, spellings = ngrams[:, of_words.rarity > 0], spellings[:, of_characters.rarity > 0]
    return features, features._weighted(ngrams, bags, spellings)


def _read(texts: Sequence[str]) -> tuple[list[str], Ragged]:
    """The words that occur, and each text as indices of them."""
    # What lies between spaces repeats, so each such piece is cut into words only once.
    pieces, of_texts = _numbered(map(str.split, texts))
    words, of_pieces = _numbered(map(split_terms, pieces))
    sizes, ends = of_pieces.lengths[of_texts.items], of_pieces.lengths.cumsum()[of_texts.items]
    places = np.repeat(ends - sizes.cumsum(), sizes) + np.arange(sizes.sum())
    lengths = np.bincount(of_texts.rows, sizes, len(texts)).astype(np.int64)
    return words, Ragged(of_pieces.items[places], lengths)


def _numbered(lists: Iterable[list[str]]) -> tuple[list[str], Ragged]:
    numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    items: list[int] = []
    ends = [0]
    for strings in lists:
        items += map(numbers.__getitem__, strings)
        ends.append(len(items))
    return list(numbers), Ragged(np.array(items, np.int64), np.diff(ends))


def _spelled(words: Sequence[str]) -> Ragged:
    points = np.frombuffer("".join(f" {word} " for word in words).encode("utf-32-le"), "<u4")
    return Ragged(points.astype(np.int64), np.array([len(word) + 2 for word in words], np.int64))


def _count(
    sequences: Ragged, longest: int, known: Sequence[np.ndarray] = ()
) -> tuple[sparse.csr_array, list[np.ndarray]]:
    """Counts the n-grams that are `known`, or else all. Gives their keys too."""
    rows, size = sequences.rows, len(sequences.lengths)
    ends = np.arange(len(rows))  # Of each occurrence of an n-gram.
    prefixes = np.zeros(len(rows), np.int64)
    levels, counts = [], [sparse.csr_array((size, 0), dtype=np.float32)]
    for level in range(longest):
        keys, found = np.unique(prefixes * _BASE + sequences.items[ends], return_inverse=True)
        if known:
            keys, found = (
                known[level],
                find(known[level], keys // _BASE, keys % _BASE, _BASE)[found],
            )
            ends, found = ends[found != ABSENT], found[found != ABSENT]
        levels.append(keys)
        counts.append(_bags(Ragged(found, np.bincount(rows[ends], minlength=size)), len(keys)))
        goes_on = np.append(rows[1:] == rows[:-1], False)[ends]
        ends, prefixes = ends[goes_on] + 1, found[goes_on]
    return sparse.hstack(counts, format="csr"), levels


def _bags(sequences: Ragged, columns: int) -> sparse.csr_array:
    bounds = np.append(0, sequences.lengths.cumsum()).astype(np.int32)
    parts = np.ones(len(sequences.items), np.float32), sequences.items.astype(np.int32), bounds
    bags = sparse.csr_array(parts, shape=(len(sequences.lengths), columns))
    bags.sum_duplicates()
    return bags


def _holders(counts: sparse.csr_array, weights: np.ndarray | None = None) -> np.ndarray:
    """How many rows have each column, or the sum of those rows' `weights`."""
    each = None if weights is None else np.repeat(weights, np.diff(counts.indptr))
    return np.bincount(counts.indices, each, counts.shape[1])


def _rarity(holders: np.ndarray, texts: int, limit: int) -> np.ndarray:
    """The inverse document frequency, smoothed as in scikit-learn."""
    rarity = np.where(holders > 0, 1 + np.log((1 + texts) / (1 + holders)), 0)
    rarity[np.argsort(-holders, kind="stable")[limit:]] = 0
    return rarity.astype(np.float32)


def _norms(rows: sparse.csr_array) -> np.ndarray:
    squares = sparse.csr_array((rows.data**2, rows.indices, rows.indptr), shape=rows.shape)
    return np.sqrt(squares.sum(1))


def _divide(rows: sparse.csr_array, by: np.ndarray) -> None:
    rows.data /= np.repeat(np.where(by > 0, by, 1), np.diff(rows.indptr))
