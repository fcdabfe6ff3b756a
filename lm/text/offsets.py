"""Which characters of a text each token stands for, under any tokenizer.

`tokenizers` 1.x gives no offsets, and nor do lm's own. So each word's tokens are decoded and found
in the word, with case, accents and white space ignored, as a tokenizer may have dropped them.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm.text.tokenizer import Tokenizer

_WORD = re.compile(r"(?<!\s)\s*\S+", re.ASCII)
_IGNORED = ("Mn", "Cc", "Cf")  # Accents, and what is not seen.
_LONGEST_GROUP = 8  # Of tokens that are parts of characters.


class Located(NamedTuple):
    ids: np.ndarray  # [T]
    # [T, 2], without white space. A token of nothing else has an empty span, and the tokens that
    # make up one character share its span.
    spans: np.ndarray


class Locator:
    """Encodes texts with their offsets, and remembers the words that it has seen."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._word = functools.lru_cache(1 << 16)(self._locate)

    def __call__(self, text: str) -> Located:
        rows = [
            (id, word.start() + start, word.start() + end)
            for word in _WORD.finditer(text)
            for id, start, end in self._word(word[0], not word.start())
        ]
        table = np.array(rows, np.int32).reshape(-1, 3)
        return Located(table[:, 0], table[:, 1:])

    def _locate(self, word: str, first: bool) -> list[tuple[int, int, int]]:
        ids = self._tokenizer.encode_chunk(word, first).tolist()
        folded = "".join(map(_folded, word))
        origins = [index for index, c in enumerate(word) for _ in _folded(c)] + [len(word)]
        found, lost, place = list[tuple[int, int, int]](), list[int](), 0

        def add(group: list[int], low: int, high: int) -> None:
            start = origins[low]
            end = max(origins[high], origins[high - 1] + 1) if high > low else start
            found.extend((id, start, start + len(word[start:end].rstrip())) for id in group)

        def share(low: int, high: int) -> None:
            """What was skipped is the unknown tokens': a character each, as in Chinese, or all."""
            for index, id in enumerate(lost):
                add(
                    [id],
                    *((low + index, low + index + 1) if high - low == len(lost) else (low, high)),
                )
            lost.clear()

        for group, text in self._decoded(ids):
            if text and not folded.startswith(text, place):
                text = text.removeprefix("##")
            start = -1 if text is None else folded.find(text, place + len(lost))
            if text is None or start < 0 or (lost and not text):
                lost += group
            else:
                share(place, start)
                add(group, start, place := start + len(text))
        share(place, len(folded))
        return found

    def _decoded(self, ids: list[int]) -> Iterator[tuple[list[int], str | None]]:
        """Runs of tokens that are whole characters, each with its folded text if that is known."""
        group = []
        for number, id in enumerate(ids, 1):
            group.append(id)
            text = None if id == self._tokenizer.unk_id else self._tokenizer.decode(group)
            if not (
                text and text[-1] == "\ufffd" and len(group) < _LONGEST_GROUP and number < len(ids)
            ):
                yield group, text and "".join(map(_folded, text))
                group = []


@functools.cache
def _folded(character: str) -> str:
    parts = unicodedata.normalize("NFKD", character.replace("\u2019", "'")).casefold()
    return "".join(c for c in parts if not c.isspace() and unicodedata.category(c) not in _IGNORED)
