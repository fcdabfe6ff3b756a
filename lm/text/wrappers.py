"""Tokenizers that add to another: a mask token, sentinels for missing spans, or a source side."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm import storage
from lm.text.imported import ImportedTokenizer
from lm.text.tokenizer import BulkEncoder, Tokenizer

MASK = "<mask>"
_NAME = "<extra_id_{}>"
_ANY_NAME = re.compile(r"(<extra_id_\d+>)")
SOURCE_FOLDER = "source"


class _Extended(Tokenizer):
    """`inner`, with `added` more ids after its own."""

    def __init__(self, inner: Tokenizer, added: int):
        self.inner, self.kind, self.vocab_size = inner, inner.kind, inner.vocab_size + added
        self.bos_id, self.eos_id, self.unk_id = inner.bos_id, inner.eos_id, inner.unk_id

    def save(self, directory: storage.PathLike) -> None:
        self.inner.save(directory)
        super().save(directory)


class WithMask(_Extended):
    """One of lm's own tokenizers and, after its last token, one more that no text is encoded as."""

    def __init__(self, inner: Tokenizer):
        super().__init__(inner, 1)
        self.mask_id, self.lowercase = inner.vocab_size, inner.lowercase

    def piece(self, id: int) -> str:
        return MASK if id == self.mask_id else self.inner.piece(id)

    def sample(self, text: str, strength: float, rng: np.random.Generator) -> np.ndarray:
        return self.inner.sample(text, strength, rng)

    def _description(self) -> dict[str, Any]:
        return self.inner._description() | {"mask": True}

    def bulk_encoder(self) -> BulkEncoder:
        return self.inner.bulk_encoder()

    def _encode(self, text: str) -> np.ndarray:
        return self.inner.encode(text)

    def _decode(self, ids: list[int]) -> str:
        return self.inner.decode([id for id in ids if id != self.mask_id])


class WithSentinels(_Extended):
    """`inner`, but a sentinel's name in a text is that token.

    The sentinels are `inner`'s own, as T5 has them, or else `added` ids after its vocabulary.
    """

    def __init__(self, inner: Tokenizer, added: int = 0):
        super().__init__(inner, added)
        self.sentinels = list(range(inner.vocab_size, self.vocab_size)) or _own_sentinels(inner)
        self._names = {id: _NAME.format(number) for number, id in enumerate(self.sentinels)}
        self._ids = {name: id for id, name in self._names.items()}
        # These keep no white space, and put their own between the words.
        self._spaced = inner.kind in ("words", ImportedTokenizer.kind)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.inner.stop_ids

    @property
    def frame(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.inner.frame

    def piece(self, id: int) -> str:
        return self._names.get(int(id)) or self.inner.piece(id)

    def _description(self) -> dict[str, Any]:
        return self.inner._description() | {"sentinels": self.vocab_size - self.inner.vocab_size}

    def _encode(self, text: str) -> list[int]:
        parts = _ANY_NAME.split(text)
        if self._ids.keys().isdisjoint(parts):
            return list(self.inner.encode(text))
        ids: list[int] = []
        for part in map(str.strip, parts) if self._spaced else parts:
            ids += [self._ids[part]] if part in self._ids else list(self.inner.encode(part))
        return ids

    def _decode(self, ids: list[int]) -> str:
        parts: list[str] = []
        for name, run in itertools.groupby(ids, self._names.get):
            same = list(run)
            parts += [name] * len(same) if name else [self.inner.decode(same)]
        return (" " if self._spaced else "").join(parts)


def reading_sentinels(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, reading the names of any sentinels that it came with."""
    return WithSentinels(tokenizer) if _own_sentinels(tokenizer) else tokenizer


def _own_sentinels(tokenizer: Tokenizer) -> list[int]:
    ids: list[int] = []
    if isinstance(tokenizer, ImportedTokenizer):
        while (id := tokenizer.id_of(_NAME.format(len(ids)))) is not None:
            ids.append(id)
    return ids


class TwoSided(Tokenizer):
    """The `target` tokenizer, which takes the `source` one along when it is saved."""

    def __init__(self, source: Tokenizer, target: Tokenizer):
        self.source, self.target, self.kind = source, target, target.kind
        self.bos_id, self.eos_id, self.unk_id = target.bos_id, target.eos_id, target.unk_id
        self.vocab_size = target.vocab_size

    def piece(self, id: int) -> str:
        return self.target.piece(id)

    def save(self, directory: storage.PathLike) -> None:
        self.source.save(storage.as_path(directory) / SOURCE_FOLDER)
        self.target.save(directory)
        super().save(directory)

    def _description(self) -> dict[str, Any]:
        return self.target._description() | {"source": self.source.digest}

    def _encode(self, text: str) -> Sequence[int] | np.ndarray:
        return self.target.encode(text)

    def _decode(self, ids: list[int]) -> str:
        return self.target.decode(ids)


def sides(tokenizer: Tokenizer) -> tuple[Tokenizer, Tokenizer]:
    """What reads a translator's sources, and what reads its targets."""
    if isinstance(tokenizer, TwoSided):
        return tokenizer.source, tokenizer.target
    shared = reading_sentinels(tokenizer)
    return shared, shared
