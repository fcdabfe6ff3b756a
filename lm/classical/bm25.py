"""BM25 as Lucene has it, on `bm25s`, and the terms that it counts in a text of any language."""

import bisect
import dataclasses
import functools
import importlib
import itertools
import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import Stemmer

from lm.classical.archive import Packed
from lm.data.documents import UNSPACED
from lm.errors import require_choice

_LEAST_STOP_WORDS = 0.2  # As a share of a text's words. In prose they are a third or more.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
_WORD = re.compile(rf"[\w{_MARKS}]+")  # Alone, \w would cut a Hindi word at each vowel sign.
_RUN = re.compile(f"[{UNSPACED}\uac00-\ud7a3]+")  # Korean joins its particles to the word.
_ACCENT = re.compile("[\u0300-\u036f]")


def words_of(text: str) -> list[str]:
    """In lower case. Chinese, Japanese and their like give each character, and each pair."""
    if not text.isascii():
        text = _RUN.sub(_characters_and_pairs, unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.casefold().replace("i\u0307", "i").replace("_", " "))


def require_language(language: str) -> None:
    require_choice("language", language or "none", ["none", *Stemmer.algorithms()])


def detect_language(texts: Iterable[str]) -> str:
    """By its stop words, or else by its script. Names and titles in ASCII count as English.

    Chinese and its like need no stemmer, and so have no say.
    """
    spaced = (word for text in texts for word in words_of(_RUN.sub(" ", text)))
    if not (words := [word for word in spaced if not word.isdecimal()]):
        return "none"
    lists = {name: _stop_words(name) for name in Stemmer.algorithms()}
    lists["english"] = frozenset(_bm25s().stopwords.STOPWORDS_EN_PLUS)
    counts = {name: sum(map(own.__contains__, words)) for name, own in lists.items() if own}
    best = max(counts, key=lambda name: (counts[name], name == "english"))
    if counts[best] > _LEAST_STOP_WORDS * len(words):
        return best
    if sum(map(str.isascii, words)) >= 0.95 * len(words):
        return "english"
    scripts = [unicodedata.name(word[0], "?").split()[0].lower() for word in words]
    script = max(sorted(set(scripts)), key=scripts.count).replace("devanagari", "hindi")
    return script if script in lists else "none"


@dataclasses.dataclass(frozen=True, eq=False)
class BM25:
    """Each term's weight in each passage, as a sparse matrix with a column for each term."""

    language: str
    passages: int
    terms: Packed  # Sorted, so that a query finds its own without reading the rest.
    columns: np.ndarray  # That of each of `terms`.
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    @classmethod
    def fit(cls, texts: Iterable[str], language: str) -> Self:
        columns = {"": 0}  # Stop words have column 0, which stays empty.

        @functools.cache
        def column(word: str) -> int:
            return columns.setdefault(_term(word, language), len(columns))

        ids = [list(filter(None, map(column, words_of(text)))) for text in texts]
        library = _bm25s().BM25(csc_backend="scipy")
        with np.errstate(invalid="ignore"):  # The mean length is 0 if no text has a term.
            library.index((ids, columns), show_progress=False)
        terms, matrix = sorted(columns), [library.scores[k] for k in ("data", "indices", "indptr")]
        order = np.array([columns[term] for term in terms], np.int32)
        return cls(language, len(ids), Packed.of(terms), order, *matrix)

    def scores(self, query: str) -> np.ndarray:
        """float32 `[passages]`, with 0 for one that has no term of the query."""
        terms: Sequence[str] = self.terms  # type: ignore[assignment]
        asked = [_term(word, self.language) for word in words_of(query)]
        rows = [(bisect.bisect(terms, term) - 1, term) for term in asked]
        known = [self.columns[row] for row, term in rows if terms[row] == term]
        return np.asarray(self._library.get_scores_from_ids(known))

    @functools.cached_property
    def _library(self) -> Any:
        library, matrix = _bm25s().BM25(), {"data": self.data, "indices": self.indices}
        library.scores = matrix | {"indptr": self.indptr, "num_docs": self.passages}
        library.nonoccurrence_array = None
        return library


def _characters_and_pairs(run: re.Match[str]) -> str:
    return " ".join(["", *run[0], *map("".join, itertools.pairwise(run[0])), ""])


def _term(word: str, language: str) -> str:
    """Its stem, less any accents, or nothing for a stop word."""
    if language == "none":
        return word
    if word in _stop_words(language):
        return ""
    stem: str = _stemmer(language).stemWord(word)
    return stem if stem.isascii() else _ACCENT.sub("", unicodedata.normalize("NFD", stem))


_stemmer = functools.cache(lambda language: Stemmer.Stemmer(language, 0))  # Its own cache is slow.


@functools.cache
def _stop_words(language: str) -> frozenset[str]:
    name = "EN" if language == "english" else language.upper()
    return frozenset(map(str.casefold, getattr(_bm25s().stopwords, f"STOPWORDS_{name}", ())))


@functools.cache
def _bm25s() -> Any:
    """On import it would start jax, and so take a GPU's memory, for a top-k that is not used."""
    sys.modules.setdefault("jax.lax", None)  # type: ignore[arg-type]
    try:
        library = importlib.import_module("bm25s")
        library.logger.setLevel(logging.NOTSET)  # It asks for DEBUG, whatever the program does.
        return library
    finally:
        if sys.modules["jax.lax"] is None:
            del sys.modules["jax.lax"]
