"""Vectors of words and of texts, and what their cosines say."""

import dataclasses
import difflib
import functools
import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from lm.data.formats.files import Source, shown
from lm.data.text_pairs import TextPair, holds_analogies, read_analogies, read_text_pairs
from lm.errors import UserError, require
from lm.metrics.scores import PerExample, Scores
from lm.text import Tokenizer

_CELLS = 1 << 24  # The most cosines held at a time.

_log = logging.getLogger(__name__)


class Embedder(Protocol):
    """Gives each text a vector."""

    @property
    def name(self) -> str: ...

    @property
    def parameters(self) -> int: ...

    @property
    def digest(self) -> str:
        """A hash of all that the vectors depend on."""

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """float32 `[N, D]`. A text of which the model knows nothing gets zeros."""


@dataclasses.dataclass(frozen=True)
class Agreement(Scores):
    spearman: float
    pearson: float
    examples: int  # The pairs that were scored.
    skipped: int  # Those with a word or a text that has no vector.
    parameters: int
    oov: int = 0  # The tokens that a network's tokenizer does not know.


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays so, and has a cosine of 0 with all."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def cosines(model: Embedder, pairs: Sequence[TextPair]) -> np.ndarray:
    """`[N]`, with NaN for a pair in which a text has no vector."""
    texts = [pair.first for pair in pairs] + [pair.second for pair in pairs]
    first, second = np.split(unit_length(model.embed(texts)), 2)
    return np.where(first.any(1) & second.any(1), np.sum(first * second, 1), np.nan)


def evaluate_similarity(model: Embedder, data: Source, text_field: str = "") -> Agreement:
    """Correlates cosines with the scores of pairs, such as STS-B's or WordSim-353's."""
    from scipy import stats  # Slow to import.

    pairs = read_text_pairs(data, text_field, scored=True)
    tokenizer, texts = getattr(model, "tokenizer", None), (t for pair in pairs for t in pair[:2])
    oov = tokenizer.count_unknown(texts, shown(data)) if tokenizer else 0
    ours = cosines(model, pairs)
    known = ~np.isnan(ours)
    ours, theirs = ours[known], np.array([pair.score for pair in pairs])[known]
    require(
        len(set(theirs)) > 1,
        f"{model.name} has vectors for {len(ours)} of the {len(pairs)} pair(s) in {data}, and a "
        "correlation needs two with different scores. Give more pairs.",
    )
    if not known.all():
        _log.warning("Leaving out %d pair(s) with a word that has no vector.", np.sum(~known))
    spearman, pearson = (float(r(ours, theirs)[0]) for r in (stats.spearmanr, stats.pearsonr))
    scores = Agreement(spearman, pearson, len(ours), len(pairs) - len(ours), model.parameters, oov)
    ranks, scored = map(stats.rankdata, (ours, theirs)), np.packbits(known).tobytes().hex()
    return scores.with_examples(
        spearman=PerExample.correlation(*ranks, digest=scored, unit="pairs"),
        pearson=PerExample.correlation(ours, theirs, digest=scored, unit="pairs"),
    )


class Neighbour(NamedTuple):
    word: str
    cosine: float


@dataclasses.dataclass(frozen=True)
class Analogies(Scores):
    accuracy: float
    examples: int  # The questions whose four words all have vectors.
    skipped: int
    sections: dict[str, float]  # The accuracy in each that has such a question.
    parameters: int


def token_words(tokenizer: Tokenizer) -> dict[int, str]:
    """A distinct name for each token but the special ones.

    A token that is a whole word after a space has that word's name. Any other keeps the name of
    its piece, after `##` if a word has taken it.
    """
    ids = [id for id in range(tokenizer.vocab_size) if id not in tokenizer.special_ids]
    names = {}
    for id in ids:
        word = tokenizer.decode([id]).strip(" ")
        is_word = word.isprintable() and re.fullmatch("[^ \ufffd]+", word)
        if is_word and tokenizer.encode(f"a {word}")[-1] == id:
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
    metrics: ClassVar = {"spearman": "higher", "pearson": "higher", "accuracy": "higher"}
    words: Sequence[str]
    vectors: np.ndarray  # [N, D]
    name: str = "model"

    def __repr__(self) -> str:
        return (
            f"WordVectors({self.name!r}: {len(self.words):,} words, {self.vectors.shape[1]} wide)"
        )

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer, table: np.ndarray, name: str) -> "WordVectors":
        """The rows of an embedding table, by the names of `token_words`."""
        names = token_words(tokenizer)
        return cls(list(names.values()), np.asarray(table, np.float32)[list(names)], name)

    @property
    def parameters(self) -> int:
        return self.vectors.size

    @functools.cached_property
    def digest(self) -> str:
        words = json.dumps(list(self.words)).encode()
        return hashlib.sha256(words + self.vectors.tobytes()).hexdigest()

    @functools.cached_property
    def units(self) -> np.ndarray:
        return unit_length(self.vectors)

    def find(self, word: str) -> int | None:
        return self._exact.get(word, self._folded.get(_fold(word)))

    def rows(self, words: Sequence[str]) -> np.ndarray:
        """The index of each word, all of which must be known."""
        for word in words:
            if self.find(word) is None:
                near = "".join(difflib.get_close_matches(word, self.words, n=1))
                remedy = f"Did you mean {near!r}?" if near else "Try a commoner word."
                raise UserError(f"{self.name} has no vector for {word!r}. {remedy}")
        return np.array([self.find(word) for word in words], int)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of each text's known words, `[N, D]`, or zeros if it has none."""
        means = np.zeros((len(texts), self.vectors.shape[1]), np.float32)
        for mean, text in zip(means, texts, strict=True):
            found = (self.find(word) for part in text.split() for word in self._words_in(part))
            if rows := [row for row in found if row is not None]:
                mean[:] = self.vectors[rows].mean(0)
        return means

    def evaluate(self, data: Source, text_field: str = "") -> Agreement | Analogies:
        """Scores a file of analogies, or of scored pairs. What has an unknown word is left out."""
        if not holds_analogies(data):
            return evaluate_similarity(self, data, text_field)
        right, known = {}, list[bool]()
        for section, questions in read_analogies(data).items():
            rows = [[*map(self.find, words)] for words in questions]
            known += [None not in row for row in rows]
            if found := [row for row in rows if None not in row]:
                right[section] = self.solves(np.array(found))
        require(right, f"{self.name} has vectors for no analogy in {data}. Give commoner words.")
        every = np.concatenate(list(right.values()))
        sections = {section: float(answers.mean()) for section, answers in right.items()}
        skipped, asked = len(known) - len(every), np.packbits(known).tobytes().hex()
        scores = Analogies(float(every.mean()), len(every), skipped, sections, self.parameters)
        return scores.with_examples(accuracy=PerExample.mean(every, digest=asked, unit="analogies"))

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

    def _words_in(self, part: str) -> list[str]:
        return re.findall(r"\w+", part) if self.find(part) is None else [part]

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
        return {_fold(word): row for word, row in reversed(self._exact.items())}

    @functools.cached_property
    def _first_spelling(self) -> np.ndarray:
        return np.array([self._folded[_fold(word)] for word in self.words], np.int32)


def _fold(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()
