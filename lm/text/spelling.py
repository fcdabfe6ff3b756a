"""Words that are spelt nearly alike. An edit inserts, deletes, replaces or swaps letters."""

import collections
import re
from collections.abc import Iterable

import numpy as np

# Letters with their accents and inner apostrophes, but not those of `<unk>`, `2nd` or `a_b`.
_LETTERS = r"(?:[^\W\d_][\u0300-\u036f]*)++"
WORD = re.compile(rf"(?<![\w<\u0300-\u036f]){_LETTERS}(?:['’]{_LETTERS})*+(?![\w>])")


class Lexicon:
    """Lower-case words, held by length so that one is compared with thousands at once."""

    def __init__(self, words: Iterable[str]):
        self.words = frozenset(word.lower() for word in words)
        by_length = collections.defaultdict(list)
        for word in sorted(self.words):
            by_length[len(word)].append(word)
        self._by_length = {length: np.array(own) for length, own in by_length.items()}

    def near(self, word: str, most: int) -> dict[str, int]:
        """The other words within `most` edits of `word`, and how many edits away each is."""
        found: dict[str, int] = {}
        for length in range(len(word) - most, len(word) + most + 1):
            if (others := self._by_length.get(length)) is not None:
                letters = others.view(np.uint32).reshape(len(others), length)
                foreign = np.isin(letters, list(map(ord, word)), invert=True).sum(1)
                likely = foreign <= most
                distances = _distances(word, letters[likely]).tolist()
                found |= zip(others[likely].tolist(), distances, strict=True)
        return {other: edits for other, edits in found.items() if 0 < edits <= most}


def edit_distance(first: str, second: str) -> int:
    return int(_distances(first, np.array([list(map(ord, second))]))[0])


def single_edits(word: str, alphabet: Iterable[str]) -> set[str]:
    """Every other string, but for the empty one, that is one edit away."""
    cuts = [(word[:index], word[index:]) for index in range(len(word) + 1)]
    edited = {left + right[1::-1] + right[2:] for left, right in cuts}
    for letter in ("", *alphabet):
        edited.update(left + letter + right[skip:] for left, right in cuts for skip in (0, 1))
    return edited - {word, ""}


def cased_like(model: str, word: str) -> str:
    """A lower-case `word` in capitals, or with one, if `model` is."""
    if model.isupper() and len(model) > 1:
        return word.upper()
    return word.capitalize() if model[:1].isupper() else word


def _distances(word: str, others: np.ndarray) -> np.ndarray:
    """Code points `[N, L]` -> the optimal string alignment distance of each from `word`, `[N]`."""
    columns = np.arange(others.shape[1] + 1)
    earlier = row = np.tile(columns, (len(others), 1))
    matched = np.zeros(others.shape, bool)
    for letter in word:
        matches, new = others == ord(letter), row + 1
        new[:, 1:] = np.minimum(new[:, 1:], row[:, :-1] + ~matches)
        swapped = matches[:, :-1] & matched[:, 1:]
        new[:, 2:] = np.where(swapped, np.minimum(new[:, 2:], earlier[:, :-2] + 1), new[:, 2:])
        # Insertions run along the row, each at a cost of one.
        earlier, row = row, np.minimum.accumulate(new - columns, 1) + columns
        matched = matches
    return row[:, -1]
