"""Reads back what `Tokenizer.save` wrote."""

import hashlib
from typing import Any

from etils import epath

from lm import storage
from lm.errors import UserError, require
from lm.text.definitions import Rejected
from lm.text.imported import DEFINITION_FILE, ImportedTokenizer
from lm.text.masking import WithMask
from lm.text.plain import ByteTokenizer, CharTokenizer, TermTokenizer, WordTokenizer
from lm.text.sentinels import WithSentinels
from lm.text.subword import MODEL_FILE, SubwordTokenizer
from lm.text.tokenizer import DESCRIPTION_FILE, FORMAT, Tokenizer
from lm.text.two_sided import SOURCE_FOLDER, TwoSided


def load_tokenizer(directory: storage.PathLike) -> Tokenizer:
    path = storage.as_path(directory) / DESCRIPTION_FILE
    saved = storage.read_versioned(path, FORMAT)
    tokenizer = _from_description(saved, path)
    if "source" in saved:
        return TwoSided(load_tokenizer(path.parent / SOURCE_FOLDER), tokenizer)
    if "sentinels" in saved:
        return WithSentinels(tokenizer, saved["sentinels"])
    return WithMask(tokenizer) if saved.get("mask") else tokenizer


def _from_description(saved: dict[str, Any], path: epath.Path) -> Tokenizer:
    try:
        kind, lowercase = saved["kind"], saved["lowercase"]
        if kind == "bytes":
            return ByteTokenizer(lowercase)
        if kind == "chars":
            return CharTokenizer(saved["tokens"], lowercase)
        if kind == "words":
            return WordTokenizer(saved["tokens"], lowercase)
        if kind == "terms":
            return TermTokenizer(saved["tokens"], lowercase)
        expected = saved["model_sha256"]
        settings = saved["settings"] if kind == ImportedTokenizer.kind else {}
    except (AttributeError, KeyError, TypeError, UserError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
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
        return ImportedTokenizer(model.decode(), **settings, lowercase=lowercase)
    except Rejected as error:
        raise UserError(
            f"{model_path} is intact, but the installed library cannot run it ({error}). Install "
            "the release of tokenizers that it was made with."
        ) from error
