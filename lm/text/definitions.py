"""A Hugging Face `tokenizer.json`: edited as plain JSON, and run by the `tokenizers` library.

The library's objects differ between 0.x and 1.x, and 1.x writes a format that 0.x and
`transformers` cannot read. Both read the format "1.0". So the library only ever runs a
definition, and a definition's text, which a digest covers, does not depend on what is installed.
"""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

Definition = dict[str, Any]

_FORMAT = "1.0"
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_LEVEL = {"add_prefix_space": True, "trim_offsets": True, "use_regex": True}
# Each model's fields, in the order in which they are written, with their defaults.
_MODELS: dict[str, dict[str, Any]] = {
    "BPE": dict.fromkeys(
        ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    )
    | dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    | {"vocab": {}, "merges": []},
    "WordPiece": {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {},
    },
    "WordLevel": {"vocab": {}, "unk_token": "<unk>"},
    "Unigram": {"unk_id": None, "vocab": [], "byte_fallback": False},
}


class Rejected(ValueError):
    """The installed library cannot run a definition."""


class Engine:
    """Runs a definition. With `spell_specials`, a special token in a text is only characters."""

    def __init__(self, definition: str, spell_specials: bool = False):
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition)
            compiles = hasattr(loaded, "compile")  # From 1.0 on.
            self._library = loaded.compile() if compiles else loaded
        except Exception as error:
            if type(error) not in (Exception, ValueError):  # How 0.x and 1.x refuse their input.
                raise
            raise Rejected(f"tokenizers {tokenizers.__version__} says: {error}") from error
        self._options = {"encode_special_tokens": spell_specials} if compiles else {}
        if not compiles:
            loaded.encode_special_tokens = spell_specials

    def encode(self, text: str, framed: bool = False) -> list[int]:
        ids: list[int] = self._library.encode(text, add_special_tokens=framed, **self._options).ids
        return ids

    def encode_all(self, texts: list[str]) -> list[Sequence[int]]:
        """On every core."""
        # Before 1.0, `encode_batch` also works out each token's place in its text.
        encode = self._library.encode_batch if self._options else self._library.encode_batch_fast
        found = encode(texts, add_special_tokens=False, **self._options)
        return [each.ids for each in found]

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The framed ids, and their token types."""
        texts = [(first, second)] if self._options else [first, second]  # As 1.x or 0.x takes them.
        found = self._library.encode(*texts, add_special_tokens=True, **self._options)
        return found.ids, found.type_ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._library.decode(ids, skip_special_tokens=False)
        return text

    def id_of(self, token: str) -> int | None:
        id: int | None = self._library.token_to_id(token)
        return id

    def token_of(self, id: int) -> str | None:
        token: str | None = self._library.id_to_token(id)
        return token


def define(model: Definition, **steps: Definition | None) -> Definition:
    """A definition of `model` and any of the steps around it, such as a `normalizer`."""
    start: Definition = {
        "version": _FORMAT,
        "truncation": None,
        "padding": None,
        "added_tokens": [],
    }
    return start | dict.fromkeys(_STEPS) | steps | {"model": model_of(**model)}


def model_of(type: str, **fields: Any) -> Definition:
    return {"type": type} | {key: fields.get(key, usual) for key, usual in _MODELS[type].items()}


def byte_level(**fields: bool) -> Definition:
    """GPT-2's spelling of bytes, as a pre-tokenizer or as a decoder."""
    return {"type": "ByteLevel"} | _BYTE_LEVEL | fields


def to_text(definition: Definition) -> str:
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))


def from_text(text: str) -> Definition:
    """The definition in one spelling, whichever release wrote it, and with no limit on length.

    Raises:
      Rejected: If it is no definition.
    """
    Engine(text)
    given = json.loads(text, parse_float=_as_the_library_reads)
    added = given.get("added_tokens") or []
    if given.get("version", _FORMAT) != _FORMAT:
        return dict(given, truncation=None, padding=None, added_tokens=added)
    if lists := [step for step in _STEPS if isinstance(given.get(step), list)]:
        raise Rejected(f"its {lists[0]} is a list, and not an object")
    steps = {step: _respelt(given.get(step)) for step in _STEPS}
    definition = define(_respelt_model(given["model"]), **steps)
    add_tokens(definition, added)
    return definition


def vocabulary(definition: Definition) -> dict[str, int]:
    """Each token's id, the added tokens' too."""
    pieces = definition["model"]["vocab"]
    if isinstance(pieces, list):
        pieces = {piece: id for id, (piece, _) in enumerate(pieces)}
    return dict(pieces) | {token["content"]: token["id"] for token in definition["added_tokens"]}


def add_tokens(definition: Definition, tokens: Sequence[Definition]) -> None:
    """Each is a `content` and any flags. One that is new takes the next id, whatever it asks."""
    ids = vocabulary(definition)
    added = {token["id"]: token for token in definition["added_tokens"]}
    free = max(len(definition["model"]["vocab"]), max(added, default=-1) + 1)
    for token in tokens:
        if content := token["content"]:
            id = ids.setdefault(content, free)
            free = max(free, id + 1)
            usual = dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")}
            flags = {flag: bool(token.get(flag, usual[flag])) for flag in _FLAGS}
            added[id] = {"id": id, "content": content, **flags}
    definition["added_tokens"] = [added[id] for id in sorted(added)]


def add_special_tokens(definition: Definition, tokens: Sequence[str]) -> None:
    add_tokens(definition, [{"content": token, "special": True} for token in tokens])


def normalize_first(definition: Definition, step: Definition) -> None:
    steps = [step, *filter(None, [definition.get("normalizer")])]
    definition["normalizer"] = {"type": "Sequence", "normalizers": steps}


def _as_the_library_reads(number: str) -> float:
    """0.x divides a number's digits by a power of ten, which can be off in the last bit."""
    whole, _, fraction = number.partition(".")
    if not fraction.isdecimal() or len(number) > 24:
        return float(number)
    return float(whole + fraction) / 10 ** len(fraction)


def _respelt(step: Any) -> Any:
    """With the fields that early releases left out, or had under other names."""
    if isinstance(step, list):
        return list(map(_respelt, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Sequence":
        return {key: _respelt(value) for key, value in step.items()}
    if step.get("type") == "ByteLevel" and len(step) > 1:  # The normalizer has no fields.
        return byte_level(**{key: step[key] for key in _BYTE_LEVEL if key in step})
    if step.get("type") == "Metaspace":
        usual = "never" if step.get("add_prefix_space") is False else "always"
        return {
            "type": "Metaspace",
            "replacement": step["replacement"],
            "prepend_scheme": step.get("prepend_scheme", usual),
            "split": step.get("split") is not False,
        }
    return step


def _respelt_model(given: Definition) -> Definition:
    model = dict(given)
    if isinstance(model["vocab"], list):
        return model | {"type": "Unigram"}
    model["vocab"] = dict(sorted(model["vocab"].items(), key=lambda item: item[1]))
    if "merges" in model:
        pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
        return model | {"type": "BPE", "merges": pairs}
    return {"type": "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"} | model
