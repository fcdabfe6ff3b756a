"""The words of a sentence among its tokens, and others that could take their places."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lm.inference.surprisal import token_texts
from lm.text import Tokenizer
from lm.text.spelling import WORD, Lexicon, cased_like, edit_distance, single_edits
from lm.text.tokenizer import common_prefix

_LONGEST_WORD, _LETTERS = 30, 30
_RUN = re.compile(r"(\s*)\S+")


class Slot(NamedTuple):
    """A word, within the run of characters from one white space to the next."""

    word: str
    start: int
    before: str  # With the white space.
    after: str
    tokens: slice  # The run's, counting the start token.


class Spelling(NamedTuple):
    word: str
    edits: int
    ids: np.ndarray  # Of the slot's whole run, with this word in it.
    known: bool


class Speller:
    """Knows the whole words of a tokenizer's vocabulary, and any further `words`."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str] = ()):
        self._tokenizer = tokenizer
        texts = token_texts(tokenizer, range(tokenizer.vocab_size))
        self._whole = {
            id: text[1:]
            for id, text in enumerate(texts)
            if text[:1] == " " and WORD.fullmatch(text[1:])
        }
        self._whole_ids = np.array(list(self._whole), int)
        # The tokens of a tokenizer of words keep their punctuation.
        own = WORD.findall("".join(texts)) if tokenizer.kind == "words" else self._whole.values()
        self._lexicon = Lexicon(itertools.chain(own, words))
        letters = collections.Counter(filter(str.isalpha, "".join(texts).lower()))
        self._alphabet = {letter for letter, _ in letters.most_common(_LETTERS)}
        self._cached = functools.lru_cache(1024)(self._near)

    def slots(self, text: str) -> Iterator[Slot]:
        ids, first = self._tokenizer.encode(text), 1
        for run in _RUN.finditer(text):
            last = 1 + common_prefix(self._tokenizer.encode(text[: run.end()]), ids)
            for word in WORD.finditer(text, run.end(1), run.end()):
                around = text[run.start() : word.start()], text[word.end() : run.end()]
                if last > first and len(word[0]) <= _LONGEST_WORD:
                    yield Slot(word[0], word.start(), *around, slice(first, last))
            first = last

    def near(self, slot: Slot) -> list[Spelling]:
        """Known words within two edits and, for a word of several tokens, all within one."""
        return self._cached(slot.before, slot.word, slot.after)

    def likeliest(self, slot: Slot, logprobs: np.ndarray, count: int) -> list[Spelling]:
        """Whole words of any spelling, by the prediction `[V]` of the slot's first token."""
        if slot.before != " " or len(self._whole) <= count:
            return []
        best = self._whole_ids[np.argpartition(-logprobs[self._whole_ids], count)[:count]]
        others, own = [self._whole[id] for id in best.tolist()], slot.word.lower()
        edits = {word: edit_distance(own, word.lower()) for word in others if word.lower() != own}
        return self._spell(slot.before, edits, slot.after)

    def _near(self, before: str, word: str, after: str) -> list[Spelling]:
        own = word.lower()
        edits = self._lexicon.near(own, 1 if len(word) <= 2 else 2)
        if len(self._encode(before + word)) > 1:
            edits |= dict.fromkeys(sorted(single_edits(own, self._alphabet | set(own))), 1)
        return self._spell(before, {cased_like(word, w): n for w, n in edits.items()}, after)

    def _spell(self, before: str, edits: dict[str, int], after: str) -> list[Spelling]:
        spelt = (
            Spelling(
                word, n, self._encode(before + word + after), word.lower() in self._lexicon.words
            )
            for word, n in edits.items()
        )
        return [s for s in spelt if self._tokenizer.unk_id not in s.ids.tolist()]

    def _encode(self, run: str) -> np.ndarray:
        return self._tokenizer.encode_chunk(run, first=not run[:1].isspace())
