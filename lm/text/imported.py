"""The tokenizer that came with a pretrained model, run by the `tokenizers` library."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lm import storage
from lm.text.definitions import Engine, normalize_first, to_text
from lm.text.tokenizer import (
    BREAK,
    SPACE_MARK,
    BulkEncoder,
    PairFrame,
    Tokenizer,
    flattened,
    prepare,
    printable,
)

DEFINITION_FILE, GENERATION_FILE = "definition.json", "generation.json"

# Byte-level vocabularies write each byte as a visible character: itself, or one from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


class ImportedTokenizer(Tokenizer):
    """Gives the ids that its model was trained on, but never reads a special token into text.

    Args:
      definition: The text of a Hugging Face `tokenizer.json`.
      vocab_size: The rows of the model's embedding table. Some may have no token.
      bos_id: What a decoder reads first.
      stop_ids: The end token, and then any others that end a generated text.
      roles: Special tokens by what they are for, such as `{"mask_token": "[MASK]"}`.
    """

    kind = "imported"

    def __init__(
        self,
        definition: str,
        vocab_size: int,
        bos_id: int,
        stop_ids: Sequence[int],
        roles: Mapping[str, str],
        chat_template: str = "",
        lowercase: bool = False,
    ):
        self.definition, self.roles, self.chat_template = definition, dict(roles), chat_template
        self.vocab_size, self.lowercase = vocab_size, lowercase
        self.bos_id, self.eos_id, self._stop_ids = bos_id, stop_ids[0], tuple(stop_ids)
        self._published = {"stop_ids": self._stop_ids, "chat_template": chat_template}
        self.generation: dict[str, Any] = {}  # How its publisher decodes. It is kept for exports.
        self._engine = Engine(definition, spell_specials=True)
        parts = json.loads(definition)
        self._added = {token["id"]: token for token in parts["added_tokens"]}
        self._byte_level = (parts.get("decoder") or {}).get("type") == "ByteLevel"
        spells_all = self._byte_level or self.id_of("<0x00>") is not None
        self.unk_id = None if spells_all else self.id_of_role("unk_token")
        self.mask_id, self.pad_id = self.id_of_role("mask_token"), self.id_of_role("pad_token")
        self.special_ids = frozenset(
            id for id, t in self._added.items() if t["special"] and id < vocab_size
        )

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self._stop_ids + self.turn_ends

    @functools.cached_property
    def frame(self) -> tuple[Sequence[int], Sequence[int]]:
        bare, framed = self._engine.encode("a"), self._engine.encode("a", framed=True)
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    @functools.cached_property
    def pair_frame(self) -> PairFrame:
        bare, (ids, types) = self._engine.encode("a"), self._engine.encode_pair("a", "a")
        first, second = (i for i in range(len(ids)) if ids[i : i + len(bare)] == bare)
        parts = ids[:first], ids[first + len(bare) : second], ids[second + len(bare) :]
        return PairFrame(*parts, is_marked=any(types))

    def id_of(self, token: str) -> int | None:
        """The id of a token as the definition spells it, such as `<extra_id_0>`."""
        return self._engine.id_of(token)

    def id_of_role(self, role: str) -> int | None:
        return self.id_of(self.roles[role]) if role in self.roles else None

    def encode_chunk(self, text: str, first: bool) -> np.ndarray:
        return self.encode(text) if first else self.bulk_encoder()([text], [False])[0]

    def bulk_encoder(self) -> BulkEncoder:
        # Whatever marks a text's beginning falls on a stand-in for the earlier chunks.
        heads: dict[str, list[int]] = {"": []}
        heads |= {earlier: self._engine.encode(earlier) for earlier in ("a", "\n")}
        specials = list(self.special_ids - {self.unk_id})

        def encode(texts: Sequence[str], firsts: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
            each = zip(texts, firsts, strict=True)
            before = ["" if first else "a" if text[:1].isspace() else "\n" for text, first in each]
            whole = [prepare(a + b, self.lowercase) for a, b in zip(before, texts, strict=True)]
            found: list[Any] = self._engine.encode_all(whole)
            for index, earlier in enumerate(before):
                if head := heads[earlier]:
                    ids, size = found[index], len(head)
                    found[index] = ids[size:] if ids[:size] == head else self.encode(texts[index])
            flat, lengths = flattened(found)
            has_specials = np.isin(flat, specials).any()
            return flattened(list(map(self._spelt, found))) if has_specials else (flat, lengths)

        return encode

    def piece(self, id: int) -> str:
        token = self._engine.token_of(int(id))
        if token is None:
            return f"<unused:{id}>"
        if not self._byte_level or id in self._added:
            return printable(token.replace(SPACE_MARK, " "))
        spelt = bytes(BYTE_OF[character] for character in token)
        try:
            return printable(spelt.decode())
        except UnicodeDecodeError:
            return "".join(f"<0x{byte:02X}>" for byte in spelt)

    def save(self, directory: storage.PathLike) -> None:
        storage.write_bytes(storage.as_path(directory) / DEFINITION_FILE, self.definition.encode())
        if self.generation:
            settings = {"format": 1, "settings": self.generation}
            storage.write_json(storage.as_path(directory) / GENERATION_FILE, settings)
        super().save(directory)

    @property
    def _special_names(self) -> list[str]:
        return [self._added[id]["content"] for id in self.special_ids]

    def _encode_markup(self, text: str) -> list[int]:
        return self._markup.encode(text)

    @functools.cached_property
    def _markup(self) -> Engine:
        """Finds special tokens first, and only then takes the breaks out of the text."""
        definition = json.loads(self.definition)
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        normalize_first(definition, mend)
        for token in definition["added_tokens"]:
            if token["id"] in self.special_ids:
                token.update(normalized=False, single_word=False)
        return Engine(to_text(definition))

    @functools.cached_property
    def _bare(self) -> Engine:
        """The vocabulary's model, with none of the steps around it."""
        definition = json.loads(self.definition)
        kept = {key: definition[key] for key in ("version", "model")}
        return Engine(to_text(dict.fromkeys(definition) | kept | {"added_tokens": []}))

    def _description(self) -> dict[str, Any]:
        names = ("vocab_size", "bos_id", "roles")
        return super()._description() | {
            "model_sha256": hashlib.sha256(self.definition.encode()).hexdigest(),
            "settings": {name: getattr(self, name) for name in names} | self._published,
        }

    def _encode(self, text: str) -> Sequence[int]:
        return self._spelt(self._engine.encode(text))

    def _spelt(self, ids: Sequence[int]) -> Sequence[int]:
        # A unigram model lists `</s>` among its ordinary pieces, and so finds it all the same.
        found = self.special_ids.intersection(ids) - {self.unk_id}
        if not found:
            return ids
        return [part for id in ids for part in (self._spell(id) if id in found else [id])]

    def _spell(self, id: int) -> list[int]:
        return [part for c in self._added[id]["content"] for part in self._bare.encode(c)]

    def _decode(self, ids: list[int]) -> str:
        silent = {self.pad_id, *self.stop_ids}
        return self._engine.decode([id for id in ids if id not in silent])
