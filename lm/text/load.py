"""Reads back what `Tokenizer.save` wrote."""

import hashlib
from collections.abc import Callable
from typing import Any

from etils import epath

from lm import storage
from lm.errors import UserError, require
from lm.text.definitions import Rejected
from lm.text.imported import DEFINITION_FILE, GENERATION_FILE, ImportedTokenizer
from lm.text.plain import ByteTokenizer, CharTokenizer, TermTokenizer, WordTokenizer
from lm.text.subword import MODEL_FILE, SubwordTokenizer
from lm.text.tokenizer import CHAT_FILE, DESCRIPTION_FILE, FORMAT, SPECIALS, Tokenizer
from lm.text.wrappers import SOURCE_FOLDER, TwoSided, WithMask, WithSentinels

_LISTED: dict[str, Callable[[list[str], bool], Tokenizer]] = {
    "chars": CharTokenizer,
    "words": WordTokenizer,
    "terms": TermTokenizer,
}
_SETTINGS = {
    "vocab_size": int,
    "bos_id": int,
    "stop_ids": list,
    "roles": dict,
    "chat_template": str,
}


def load_tokenizer(directory: storage.PathLike) -> Tokenizer:
    path = storage.as_path(directory) / DESCRIPTION_FILE
    saved = storage.read_versioned(path, FORMAT)
    tokenizer = _from_description(saved, path)
    if path.with_name(CHAT_FILE).exists():
        chat = storage.read_versioned(path.with_name(CHAT_FILE), 1)
        require(
            isinstance(chat.get("template"), str) and isinstance(chat.get("turn_ends"), list),
            f"{path.with_name(CHAT_FILE)} is damaged. Restore it from a copy.",
        )
        tokenizer = tokenizer.with_template(chat["template"], chat["turn_ends"])
    if "source" in saved:
        return TwoSided(load_tokenizer(path.parent / SOURCE_FOLDER), tokenizer)
    if "sentinels" in saved:
        return WithSentinels(tokenizer, saved["sentinels"])
    return WithMask(tokenizer) if saved.get("mask") else tokenizer


def _from_description(saved: dict[str, Any], path: epath.Path) -> Tokenizer:
    def field(name: str, wanted: type, within: dict[str, Any] = saved) -> Any:
        require(
            type(within.get(name)) is wanted,
            f"{path} is damaged (it has no {wanted.__name__} under {name!r}). Restore it from a "
            "copy.",
        )
        return within[name]

    kind, lowercase = field("kind", str), field("lowercase", bool)
    if kind == "bytes":
        return ByteTokenizer(lowercase)
    if kind in _LISTED:
        tokens = field("tokens", list)
        require(
            set(map(type, tokens)) <= {str}
            and (kind != "chars" or set(map(len, tokens)) <= {1})
            and len({*SPECIALS, *tokens}) == len(SPECIALS) + len(tokens),
            f"{path} is damaged (it must list different {kind}). Restore it from a copy.",
        )
        return _LISTED[kind](tokens, lowercase)
    expected, settings = field("model_sha256", str), {}
    if kind == ImportedTokenizer.kind:
        given = field("settings", dict)
        settings = {name: field(name, wanted, given) for name, wanted in _SETTINGS.items()}
    model_path = path.with_name(DEFINITION_FILE if settings else MODEL_FILE)
    require(model_path.exists(), f"{model_path} is missing. Restore it from a copy.")
    model = model_path.read_bytes()
    require(
        hashlib.sha256(model).hexdigest() == expected,
        f"{model_path} does not match the hash in {DESCRIPTION_FILE}. Restore it from a copy.",
    )
    if not settings:
        return SubwordTokenizer(model, kind, lowercase)
    try:
        imported = ImportedTokenizer(model.decode(), **settings, lowercase=lowercase)
    except Rejected as error:
        raise UserError(
            f"{model_path} is intact, but the installed library cannot run it ({error}). Install "
            "the release of tokenizers that it was made with."
        ) from error
    if (generation := path.with_name(GENERATION_FILE)).exists():
        imported.generation = field("settings", dict, storage.read_versioned(generation, 1))
    return imported
