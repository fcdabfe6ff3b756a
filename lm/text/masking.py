"""A mask token for a tokenizer that has none."""

from typing import Any

import numpy as np

from lm import storage
from lm.text.tokenizer import Tokenizer

MASK = "<mask>"


class WithMask(Tokenizer):
    """One of lm's own tokenizers and, after its last token, one more that no text is encoded as."""

    def __init__(self, inner: Tokenizer):
        self.inner, self.kind, self.lowercase = inner, inner.kind, inner.lowercase
        self.bos_id, self.eos_id, self.unk_id = inner.bos_id, inner.eos_id, inner.unk_id
        self.mask_id, self.vocab_size = inner.vocab_size, inner.vocab_size + 1

    def piece(self, id: int) -> str:
        return MASK if id == self.mask_id else self.inner.piece(id)

    def sample(self, text: str, strength: float, rng: np.random.Generator) -> np.ndarray:
        return self.inner.sample(text, strength, rng)

    def save(self, directory: storage.PathLike) -> None:
        self.inner.save(directory)
        super().save(directory)

    def _description(self) -> dict[str, Any]:
        return self.inner._description() | {"mask": True}

    def _encode(self, text: str) -> np.ndarray:
        return self.inner.encode(text)

    def _decode(self, ids: list[int]) -> str:
        return self.inner.decode([id for id in ids if id != self.mask_id])
