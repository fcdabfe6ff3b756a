"""SentencePiece models that give back every string as it was typed."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece

from lm import storage
from lm.errors import require
from lm.text import regularisation
from lm.text.tokenizer import SPACE_MARK, BulkEncoder, Tokenizer, flattened, prepare, printable

MODEL_FILE = "tokenizer.model"


class SubwordTokenizer(Tokenizer):
    """A BPE or unigram `model` from `fit_tokenizer`. What has no piece is spelt in bytes."""

    unk_id = None

    def __init__(self, model: bytes, kind: str, lowercase: bool = False):
        self.kind, self.lowercase = kind, lowercase
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = processor.vocab_size()
        self.bos_id, self.eos_id = processor.bos_id(), processor.eos_id()
        self._first_byte = processor.piece_to_id("<0x00>")
        self._texts = {
            id: processor.id_to_piece(id).replace(SPACE_MARK, " ")
            for id in range(self._first_byte + 256, self.vocab_size)
        }
        self._bytes = {id: text.encode() for id, text in self._texts.items()}
        self._bytes |= {self._first_byte + byte: bytes([byte]) for byte in range(256)}
        self._bytes[processor.unk_id()] = "\ufffd".encode()

    def piece(self, id: int) -> str:
        id = int(id)
        return printable(self._texts[id]) if id in self._texts else self._processor.id_to_piece(id)

    def bulk_encoder(self) -> BulkEncoder:
        def encode(texts: Sequence[str], _: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
            ready = [prepare(text, self.lowercase) for text in texts]
            found = self._processor.encode(ready, num_threads=-1)  # On every core.
            for index, text in enumerate(ready):
                if SPACE_MARK in text:
                    found[index] = self._encode(text)
            return flattened(found)

        return encode

    def sample(self, text: str, strength: float, rng: np.random.Generator) -> np.ndarray:
        require(0 <= strength <= 1, f"The sampling strength must be from 0 to 1, not {strength}.")
        if strength == 0:
            return self.encode(text)
        # SentencePiece's own sampler cannot be seeded to repeat in another process.
        cut = regularisation.drop_merges if self.kind == "bpe" else regularisation.sample_lattice
        ids: list[int] = []
        for piece in cut(prepare(text, self.lowercase), self.scores, strength, rng):
            ids += self._piece_ids.get(piece) or self._spell(piece)
        return np.array(ids, np.int32)

    def save(self, directory: storage.PathLike) -> None:
        storage.write_bytes(storage.as_path(directory) / MODEL_FILE, self._model)
        super().save(directory)

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        """Of each piece that is neither special nor a byte, in the order of their ids."""
        return {text: self._processor.get_score(id) for id, text in self._texts.items()}

    @functools.cached_property
    def _piece_ids(self) -> dict[str, list[int]]:
        return {text: [id] for id, text in self._texts.items()}

    def _spell(self, text: str) -> list[int]:
        return [self._first_byte + byte for byte in text.encode()]

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"model_sha256": hashlib.sha256(self._model).hexdigest()}

    def _encode(self, text: str) -> list[int]:
        # SentencePiece would read a literal U+2581 as a space.
        first, *rest = text.split(SPACE_MARK)
        ids = self._processor.encode(first)
        for part in rest:
            ids += self._spell(SPACE_MARK) + self._processor.encode(part)
        return ids

    def _decode(self, ids: list[int]) -> str:
        return b"".join(self._bytes[id] for id in ids).decode(errors="replace")
