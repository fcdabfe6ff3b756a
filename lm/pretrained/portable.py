"""Our own tokenizers, defined anew as a `tokenizer.json` that gives the same ids."""

import json

from lm.errors import UserError
from lm.text import ByteTokenizer, Tokenizer
from lm.text.definitions import (
    Definition,
    add_special_tokens,
    byte_level,
    define,
    normalize_first,
    to_text,
)
from lm.text.imported import BYTE_OF, ImportedTokenizer
from lm.text.masking import WithMask
from lm.text.plain import CharTokenizer, WordTokenizer
from lm.text.sentinels import WithSentinels
from lm.text.subword import SubwordTokenizer
from lm.text.tokenizer import UNK

_NEVER = -1e4  # The score of a piece that no text is to be cut into.


def portable(tokenizer: Tokenizer, causal: bool) -> ImportedTokenizer:
    """A `causal` model's texts get the start token alone, and other texts their whole frame."""
    inner = tokenizer.inner if isinstance(tokenizer, WithMask | WithSentinels) else tokenizer
    if isinstance(inner, ImportedTokenizer):
        definition, roles = json.loads(inner.definition), dict(inner.roles)
    else:
        definition = _definition(inner)
        ids = {"bos": inner.bos_id, "eos": inner.eos_id, "unk": inner.unk_id}
        roles = {f"{role}_token": inner.piece(id) for role, id in ids.items() if id is not None}
        add_special_tokens(definition, list(roles.values()))
        definition["post_processor"] = _frame(inner, causal)
    added = [tokenizer.piece(id) for id in range(inner.vocab_size, tokenizer.vocab_size)]
    add_special_tokens(definition, added)
    if tokenizer.mask_id is not None and added:
        roles["mask_token"] = tokenizer.piece(tokenizer.mask_id)
    if inner.lowercase:
        normalize_first(definition, {"type": "Lowercase"})
    ends = tokenizer.bos_id, tokenizer.stop_ids
    return ImportedTokenizer(
        to_text(definition), tokenizer.vocab_size, *ends, roles, inner.chat_template
    )


def _definition(tokenizer: Tokenizer) -> Definition:
    if isinstance(tokenizer, ByteTokenizer):
        return define(
            {"type": "BPE", "vocab": dict(sorted(BYTE_OF.items(), key=lambda item: item[1]))},
            pre_tokenizer=byte_level(add_prefix_space=False, use_regex=False),
            decoder=byte_level(),
        )
    if isinstance(tokenizer, CharTokenizer):
        return define(
            {"type": "BPE", "vocab": _numbered(tokenizer.tokens), "unk_token": UNK},
            decoder={"type": "Fuse"},
        )
    if isinstance(tokenizer, WordTokenizer):
        return define(
            {"type": "WordLevel", "vocab": _numbered(tokenizer.tokens), "unk_token": UNK},
            pre_tokenizer=_split(r"[ \t\n\r\f\v]+", "Removed"),
        )
    if isinstance(tokenizer, SubwordTokenizer):
        return define(
            _subwords(tokenizer),
            # So that the text "<0x41>" is not read as the name of a byte. No piece holds "<0".
            pre_tokenizer=_split("<(?=0x)", "MergedWithPrevious"),
            decoder={"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        )
    raise UserError(
        f"transformers has nothing like this model's tokenizer ({type(tokenizer).__name__}). "
        "Train it with one shared tokenizer of bytes, chars, words, bpe or unigram."
    )


def _subwords(tokenizer: SubwordTokenizer) -> Definition:
    """The special and the byte tokens come first, and have no score."""
    scores = tokenizer.scores
    fixed = map(tokenizer.piece, range(tokenizer.vocab_size - len(scores)))
    pieces = (*fixed, *scores)
    if tokenizer.kind == "unigram":
        scored = [(piece, scores.get(piece, _NEVER)) for piece in pieces]
        unknown = pieces.index(UNK)
        return {"type": "Unigram", "vocab": scored, "unk_id": unknown, "byte_fallback": True}
    # SentencePiece joins any two neighbours that make a piece, the best piece first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return {"type": "BPE", "vocab": _numbered(pieces), "merges": merges, "byte_fallback": True}


def _frame(tokenizer: Tokenizer, causal: bool) -> Definition:
    ids = {tokenizer.piece(id): id for id in (tokenizer.bos_id, tokenizer.eos_id)}
    start, end = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ids)
    first, second = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    return {
        "type": "TemplateProcessing",
        "single": [start, first] if causal else [start, first, end],
        "pair": [first, second],
        "special_tokens": {t: {"id": t, "ids": [id], "tokens": [t]} for t, id in ids.items()},
    }


def _split(pattern: str, behavior: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _numbered(tokens: tuple[str, ...]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}
