"""Separate vocabularies for a translator's two languages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lm import storage
from lm.text.sentinels import reading_sentinels
from lm.text.tokenizer import Tokenizer

SOURCE_FOLDER = "source"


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
