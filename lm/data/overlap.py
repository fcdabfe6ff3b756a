"""How much of an evaluation file occurs in training data, by n-grams of words."""

import collections
import dataclasses
import functools
import heapq
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lm.data.corpus import Corpus
from lm.data.formats.files import Source, encoded_as, shown
from lm.data.formats.texts import Example, Fields, read_examples
from lm.errors import require
from lm.text.plain import UNSPACED, letters

LONGEST = 100
WORDS_AT_ONCE = 2_000_000  # Of the evaluation file. For each so many, the training data is read.

_ODD = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 25
_SHOWN_CHARACTERS = 200


class Match(NamedTuple):
    share: float  # Of the example's n-grams.
    file: str
    line: int
    text: str  # Its beginning.


@dataclasses.dataclass(frozen=True)
class Overlap:
    n: int
    examples: int
    examples_found: int  # Those with any n-gram in the training data.
    example_share: float
    ngrams: int
    ngrams_found: int
    ngram_share: float
    matches: list[Match]  # The examples with the largest shares.


def find_overlap(
    data: Source,
    train: Source | Corpus,
    n: int = 13,
    text_field: str = "",
    train_field: str = "",
    top: int = 10,
    encoding: str = "",
) -> Overlap:
    """Looks for each run of `n` words of `data` in `train`, whatever its case and punctuation.

    An example is a line or a record. One that is shorter than `n` words is looked for whole.
    """
    require(1 <= n <= LONGEST, f"n must be from 1 to {LONGEST}, not {n}.")
    require(top >= 0, f"top must be 0 or more, not {top}.")
    totals, matches = collections.Counter[str](), list[Match]()
    with encoded_as(encoding):
        corpus = train if isinstance(train, Corpus) else Corpus(train, text_field=train_field)
        for group in _groups(read_examples(data, Fields(text_field))):
            for (example, _), (found, count) in zip(group, _search(group, corpus, n), strict=True):
                totals.update(examples=1, examples_found=found > 0, ngrams=count, found=found)
                if found:
                    matches.append(Match(found / count, example.file, example.line, example.text))
            matches = heapq.nlargest(top, matches, key=lambda match: match.share)
    require(totals, f"{shown(data)} has no words to look for. Give another file.")
    examples, hit, ngrams, found = (
        int(totals[name]) for name in ("examples", "examples_found", "ngrams", "found")
    )
    return Overlap(n, examples, hit, hit / examples, ngrams, found, found / ngrams, matches)


def _groups(examples: Iterable[Example]) -> Iterator[list[tuple[Example, np.ndarray]]]:
    """Examples, of which only the beginning is kept, each with the hashes of its words."""
    group, size = [], 0
    for line, text, *_, file in examples:
        if len(words := _hashed(_words(text))):
            group.append((Example(line, text[:_SHOWN_CHARACTERS], file=file), words))
            size += len(words) + 50  # An example's own objects take as much as 50 words.
        if size >= WORDS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _search(
    group: list[tuple[Example, np.ndarray]], corpus: Corpus, n: int
) -> Iterator[tuple[int, int]]:
    """For each example: how many of its n-grams `corpus` has, and out of how many."""
    sizes = np.array([len(words) for _, words in group])
    orders, words = np.minimum(sizes, n), np.concatenate([words for _, words in group])
    counts, used = sizes - orders + 1, set(orders.tolist())
    owners = np.repeat(np.arange(len(group)), counts)
    starts = np.arange(len(owners)) + np.repeat((orders - 1).cumsum() - (orders - 1), counts)
    wanted = np.zeros(len(owners), np.uint64)
    for order, hashes in _ngrams(words, used):
        has_order = orders[owners] == order
        wanted[has_order] = hashes[starts[has_order]]

    distinct, places = np.unique(wanted, return_inverse=True)
    is_found, may_be = np.zeros(len(distinct), bool), np.zeros(1 << _FILTER_BITS, bool)
    may_be[distinct >> 64 - _FILTER_BITS] = True  # Much quicker to ask than a search is.
    for block in _blocks(corpus, n):
        for _, hashes in _ngrams(block, used):
            hashes = hashes[may_be[hashes >> 64 - _FILTER_BITS]]
            nearest = distinct.searchsorted(hashes).clip(max=len(distinct) - 1)
            is_found[nearest[distinct[nearest] == hashes]] = True
    found = np.bincount(owners, is_found[places]).astype(int)
    return zip(found.tolist(), counts.tolist(), strict=True)


def _blocks(corpus: Corpus, n: int) -> Iterator[np.ndarray]:
    """Hashed words, with one that no text has before each document. Blocks overlap by `n` - 1."""
    block = np.zeros(0, np.uint64)
    for texts, firsts, *_ in corpus.chunks_in_bulk():
        parts = (["\n"] * first + _words(text) for text, first in zip(texts, firsts, strict=True))
        words = _hashed(itertools.chain.from_iterable(parts))
        yield (block := np.concatenate([block[max(len(block) - n + 1, 0) :], words]))


def _ngrams(words: np.ndarray, orders: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Each order, with a hash for each place at which so many words begin."""
    hashes = np.ones(len(words) + 1, np.uint64)
    for order in range(1, max(orders) + 1):
        hashes = (hashes[:-1] ^ hashes[:-1] >> 32) * _ODD + words[order - 1 :]
        if order in orders:
            yield order, hashes


def _hashed(words: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash, words), np.int64).view(np.uint64)


def _words(text: str) -> list[str]:
    return _word(text.isascii()).findall(unicodedata.normalize("NFKC", text).casefold())


@functools.cache
def _word(is_ascii: bool) -> re.Pattern[str]:
    return re.compile(r"\w+" if is_ascii else f"[{UNSPACED}]|{letters()}")
