"""Numbers the words of many texts at once, in arrays, with no Python object for a word."""

from collections.abc import Sequence

import numpy as np

ABSENT = -1

_KEY = np.dtype("V16")  # A word's bytes, filled up with 0xFF, which UTF-8 never holds.
_FILLINGS = np.array([(1 << 64) - (1 << 8 * size) for size in range(9)], np.uint64)
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xFF51AFD7ED558CCD)


class WordTable:
    """A hash table from words in UTF-8 to their numbers, which begins with the distinct `words`."""

    def __init__(self, words: Sequence[bytes] = ()):
        self._long: dict[bytes, int] = {}  # Such a word's key is 8 of 0xFF, and its number here.
        self._keys = np.zeros((1, 2), np.uint64)  # By number, with room for more.
        self._slots, self._size = np.full(2, ABSENT, np.int32), 0
        ends = np.fromiter(map(len, words), np.int64, len(words)).cumsum()
        self._append(self._keys_of(b"".join(words), np.append(0, ends)[:-1], ends, add=True))

    def __len__(self) -> int:
        return self._size

    def words(self) -> list[bytes]:
        """In the order of their numbers."""
        keys, long = self._keys[: self._size], list(self._long)
        words = [key.rstrip(b"\xff") for key in keys.view(_KEY).ravel().tolist()]
        for number in np.flatnonzero((keys[:, 0] == _FILLINGS[0]) & (keys[:, 1] < len(long))):
            words[number] = long[keys[number, 1]]
        return words

    def look_up(self, texts: Sequence[bytes], add: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The number of each word in `text.split()`, for all `texts` end to end, and their lengths.

        A new word is `ABSENT` or, with `add`, gets the next number.
        """
        joined = b" ".join([b"", *texts, b""])
        codes = np.frombuffer(joined, np.uint8)
        gaps = (codes == ord(" ")) | (codes - np.uint8(ord("\t")) < 5)  # From tab to return.
        starts, ends = np.flatnonzero(gaps[1:] != gaps[:-1]).reshape(-1, 2).T + 1
        keys = self._keys_of(joined, starts, ends, add)
        numbers = self._find(keys)
        if add:
            missing = np.flatnonzero(numbers == ABSENT)
            keys = keys.take(missing, 0)
            distinct = dict.fromkeys(keys.view(_KEY).ravel().tolist())
            self._append(np.frombuffer(b"".join(distinct), np.uint64).reshape(-1, 2))
            numbers[missing] = self._find(keys)
        spans = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
        return numbers, np.diff(starts.searchsorted(spans.cumsum()), prepend=0)

    def _keys_of(self, text: bytes, starts: np.ndarray, ends: np.ndarray, add: bool) -> np.ndarray:
        """uint64 `[N, 2]`."""
        sizes, padded = ends - starts, text + bytes(_KEY.itemsize)
        from_each_byte = np.ndarray(len(text) + 1, _KEY, padded, strides=(1,))
        keys = from_each_byte[starts].view("<u8").reshape(-1, 2)
        keys[:, 0] |= _FILLINGS.take(sizes, mode="clip")
        keys[:, 1] |= _FILLINGS.take(sizes - 8, mode="clip")
        long = np.flatnonzero(sizes > _KEY.itemsize)
        number = self._long.setdefault if add else self._long.get
        bounds = zip(starts[long].tolist(), ends[long].tolist(), strict=True)
        keys[long, 1] = [number(text[start:end], len(self._long)) for start, end in bounds]
        keys[long, 0] = _FILLINGS[0]
        return keys

    def _find(self, keys: np.ndarray) -> np.ndarray:
        places = self._first_places(keys)
        numbers = self._slots.take(places)
        pending = self._taken_by_others(numbers, keys)
        places = places[pending]
        while len(pending):
            places += 1
            numbers[pending] = found = self._slots.take(places, mode="wrap")
            again = self._taken_by_others(found, keys.take(pending, 0))
            pending, places = pending[again], places[again]
        return numbers

    def _taken_by_others(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Where a slot holds another word, so that the search goes on to the next slot."""
        differences = self._keys.take(numbers, 0) ^ keys
        return np.flatnonzero((differences[:, 0] | differences[:, 1] != 0) & (numbers != ABSENT))

    def _append(self, keys: np.ndarray) -> None:
        first, self._size = self._size, self._size + len(keys)
        if self._size > len(self._keys):  # At most a quarter of the slots are ever taken.
            room, kept = 1 << self._size.bit_length(), self._keys[:first]
            self._keys, keys, first = np.empty((room, 2), np.uint64), np.vstack([kept, keys]), 0
            self._slots = np.full(4 * room, ABSENT, np.int32)
        self._keys[first : self._size] = keys
        numbers, places = np.arange(first, self._size, dtype=np.int32), self._first_places(keys)
        while len(numbers):
            free = self._slots[places] == ABSENT
            self._slots[places[free]] = numbers[free]  # Of several that want a slot, one gets it.
            lost = self._slots[places] != numbers
            numbers, places = numbers[lost], (places[lost] + 1) % len(self._slots)

    def _first_places(self, keys: np.ndarray) -> np.ndarray:
        mixed = keys[:, 0] * _ODD + keys[:, 1]
        mixed = (mixed ^ mixed >> 32) * _OTHER_ODD
        return (mixed >> 65 - len(self._slots).bit_length()).view(np.int64)
