"""Tokenizers that cut text by a fixed rule: into bytes, characters or words."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lm.errors import require
from lm.text.tokenizer import BOS, EOS, SPECIALS, BulkEncoder, Tokenizer, prepare, printable

# Kana and Chinese characters. They have no spaces between words, so each stands alone.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_LONG = 16  # Bytes. Only a shorter word is found in the cache.
_MAX_BITS = 22
# For each size up to 8: 0xFF, which UTF-8 never holds, in the bytes that a word does not reach.
_FILLINGS = np.array([(1 << 64) - (1 << 8 * size) for size in range(9)], np.uint64)
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xFF51AFD7ED558CCD)


def split_terms(text: str) -> list[str]:
    """Words in lower case. Each mark of punctuation, emoji or Chinese character is one too."""
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return [folded] if folded.isascii() and folded.isalnum() else _word().findall(folded)


@functools.cache
def letters() -> str:
    """A pattern for a run of them. `\\w` lacks combining marks, the vowels of Hindi and Thai."""
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    return f"(?:[^\\W{UNSPACED}]|[{marks}])+"


@functools.cache
def _word() -> re.Pattern[str]:
    return re.compile(f"{letters()}(?:'{letters()})?|\\S")


class WordCache:
    """Remembers the ids that `source` gave for words, each in the one slot that its hash picks.

    A slot holds all of a word's bytes, so a clash of hashes only means asking `source` again.
    """

    def __init__(self, source: Callable[[list[bytes]], np.ndarray], vocab_size: int):
        self._source, self._bits = source, min(vocab_size.bit_length() + 1, _MAX_BITS)
        self._slots = np.zeros(1 << self._bits, [("head", "u8"), ("tail", "u8"), ("id", "i4")])

    def look_up(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """`source(text.split())` for each of some UTF-8 texts, end to end, and their lengths."""
        padded = b" ".join([b"", *texts, b" " * _LONG])
        codes = np.frombuffer(padded, np.uint8)
        gaps = (codes == ord(" ")) | ((codes >= ord("\t")) & (codes <= ord("\r")))
        starts, ends = np.flatnonzero(gaps[1:] != gaps[:-1]).reshape(-1, 2).T + 1
        sizes = ends - starts
        eights = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # From each byte on.
        head = eights[starts] | _FILLINGS.take(sizes, mode="clip")
        tail = eights[starts + 8] | _FILLINGS.take(sizes - 8, mode="clip")
        places = ((head ^ (head >> 32)) * _ODD + tail * _OTHER_ODD) >> (64 - self._bits)

        found = self._slots.take(places.astype(np.intp))
        missed = (found["head"] != head) | (found["tail"] != tail) | (sizes >= _LONG)
        bounds = zip(starts[missed].tolist(), ends[missed].tolist(), strict=True)
        found["id"][missed] = self._source([padded[start:end] for start, end in bounds])
        found["head"], found["tail"] = head, tail
        self._slots[places[missed]] = found[missed]
        spans = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
        return found["id"].copy(), np.diff(starts.searchsorted(spans.cumsum()), prepend=0)


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. A byte's id is its value; the start and end tokens follow."""

    kind = "bytes"
    vocab_size = 258
    bos_id, eos_id, unk_id = 256, 257, None

    def __init__(self, lowercase: bool = False):
        self.lowercase = lowercase

    def piece(self, id: int) -> str:
        if id >= self.bos_id:
            return (BOS, EOS)[id - self.bos_id]
        return printable(chr(id)) if ord(" ") <= id <= ord("~") else f"<0x{id:02X}>"

    def _encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class _ListedTokenizer(Tokenizer):
    """A closed vocabulary: `<unk>`, `<s>` and `</s>`, then the tokens in the order given."""

    unk_id, bos_id, eos_id = 0, 1, 2

    def __init__(self, tokens: Sequence[str], lowercase: bool = False):
        self.lowercase = lowercase
        self.tokens = (*SPECIALS, *tokens)
        self.vocab_size = len(self.tokens)
        require(
            len(set(self.tokens)) == self.vocab_size,
            f"A vocabulary must list each token once, and leave out {', '.join(SPECIALS)}.",
        )

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"tokens": self.tokens[len(SPECIALS) :]}


class CharTokenizer(_ListedTokenizer):
    """Unicode code points. One that is not listed is the unknown token, and decodes as U+FFFD."""

    kind = "chars"

    def __init__(self, characters: Sequence[str], lowercase: bool = False):
        super().__init__(characters, lowercase)
        points = [ord(character) for character in characters]
        # The spare last entry stands for every higher code point.
        self._ids = np.full(max(points, default=0) + 2, self.unk_id, np.int32)
        self._ids[points] = np.arange(len(SPECIALS), self.vocab_size)

    def piece(self, id: int) -> str:
        return printable(self.tokens[id])

    def _encode(self, text: str) -> np.ndarray:
        return self._ids.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")

    def _decode(self, ids: list[int]) -> str:
        return "".join("\ufffd" if id == self.unk_id else self.tokens[id] for id in ids)


class WordTokenizer(_ListedTokenizer):
    """Words between ASCII white space, as in KenLM: a no-break space is part of a word.

    A literal `<unk>` is the unknown word, as the Penn Treebank needs. So are `<s>` and `</s>`.
    """

    kind = "words"

    def __init__(self, words: Sequence[str], lowercase: bool = False):
        super().__init__(words, lowercase)
        self._ids = dict(zip(map(str.encode, words), itertools.count(len(SPECIALS))))

    def piece(self, id: int) -> str:
        return self.tokens[id]

    def bulk_encoder(self) -> BulkEncoder:
        cache = WordCache(self._look_up, self.vocab_size)

        def encode(texts: Sequence[str], _: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
            return cache.look_up([self._spaced(prepare(text, self.lowercase)) for text in texts])

        return encode

    def _encode(self, text: str) -> np.ndarray:
        return self._look_up(self._spaced(text).split())

    def _spaced(self, text: str) -> bytes:
        """UTF-8, with white space between the words."""
        return text.encode()

    def _look_up(self, words: list[bytes]) -> np.ndarray:
        ids = map(self._ids.get, words, itertools.repeat(self.unk_id))
        return np.fromiter(ids, np.int32, len(words))

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self.tokens[id] for id in ids)


class TermTokenizer(WordTokenizer):
    """Words in lower case, with punctuation and each Chinese character set apart, for raw text."""

    kind = "terms"

    def _spaced(self, text: str) -> bytes:
        return " ".join(split_terms(text)).encode()
