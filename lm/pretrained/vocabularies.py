"""Reads a model's tokenizer, and defines ours anew as a `tokenizer.json` with the same ids."""

import json
from typing import Any

from lm.errors import UserError, require
from lm.pretrained.family import Config, Family, Malformed, expect
from lm.pretrained.folder import Folder
from lm.text import ByteTokenizer, Tokenizer, definitions
from lm.text.definitions import (
    Definition,
    Rejected,
    add_special_tokens,
    byte_level,
    define,
    normalize_first,
    to_text,
)
from lm.text.imported import BYTE_OF, ImportedTokenizer
from lm.text.plain import CharTokenizer, WordTokenizer
from lm.text.subword import SubwordTokenizer
from lm.text.tokenizer import UNK
from lm.text.wrappers import WithMask, WithSentinels

TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "mask", "cls", "sep"))
QWEN_WORDS = (  # How Qwen's tokenizers split a text.
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NEVER = -1e4  # The score of a piece that no text is to be cut into.


def read_tokenizer(
    folder: Folder, family: Family, config: Config, generation: Config, lowercase: bool = False
) -> ImportedTokenizer:
    """`generation` is what `generation_config.json` holds."""
    settings = folder.json("special_tokens_map.json") | folder.json(TOKENIZER_SETTINGS_FILE)
    named = {role: _content(settings[role]) for role in _ROLES if role in settings}
    roles = {role: token for role, token in {**family.roles, **named}.items() if token}
    try:
        definition = _definition(folder, settings, roles)
        _add_tokens(definition, folder, settings)
        template = _chat_template(folder, settings)
    except Malformed as error:
        raise folder.damaged("The tokenizer", error) from error
    except Rejected as error:
        raise UserError(
            f"The tokenizer of {folder} cannot be read ({error}). Get a fresh copy of it or, if it "
            "is intact, install the release of tokenizers that its publisher used."
        ) from error
    vocabulary, rows = definitions.vocabulary(definition), config["vocab_size"]
    special = {token["content"] for token in definition["added_tokens"] if token["special"]}
    unmarked = (set(roles.values()) - special) & vocabulary.keys()
    definitions.add_special_tokens(definition, sorted(unmarked))
    # No text becomes a special token, so one may lack a row, as a summarising BART's mask does.
    lacking = {token for token, id in vocabulary.items() if id >= rows}
    require(
        lacking <= special | set(roles.values()),
        f"The tokenizer of {folder} has {len(vocabulary):,} tokens, and its model only {rows:,}. "
        "Give the tokenizer that the model was trained with.",
    )
    roles = {role: token for role, token in roles.items() if vocabulary.get(token, rows) < rows}

    def ids(roles_first: tuple[str, ...], *keys: str) -> list[int]:
        found: list[Any] = [vocabulary[roles[role]] for role in roles_first if role in roles][:1]
        for value in (source.get(key) for key in keys for source in (generation, config)):
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(id for id in found if type(id) is int and 0 <= id < rows))

    stops = ids(("eos_token", "sep_token"), "eos_token_id")
    require(stops, f"{folder} has no end token. Set eos_token in its {TOKENIZER_SETTINGS_FILE}.")
    starts = ids(("bos_token", "cls_token"), "bos_token_id", "decoder_start_token_id") or stops
    text = definitions.to_text(definition)
    return ImportedTokenizer(text, rows, starts[0], stops, roles, template, lowercase)


def _definition(folder: Folder, settings: Config, roles: dict[str, str]) -> Definition:
    if folder.has(TOKENIZER_FILE):
        return _as_trained(definitions.from_text(folder.text(TOKENIZER_FILE)), settings)
    if folder.has("vocab.json") and folder.has("merges.txt"):
        lines = folder.text("merges.txt").split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        definition = define(
            {"type": "BPE", "vocab": folder.json("vocab.json"), "merges": merges},
            pre_tokenizer=byte_level(add_prefix_space=bool(settings.get("add_prefix_space"))),
            decoder=byte_level(),
        )
        if str(settings.get("tokenizer_class")).startswith("Qwen2Tokenizer"):
            steps = [
                _split(QWEN_WORDS, "Isolated"),
                byte_level(add_prefix_space=False, use_regex=False),
            ]
            definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
            definition["normalizer"] = {"type": "NFC"}
        frame, options = "RobertaProcessing", {"trim_offsets": True, "add_prefix_space": True}
    elif folder.has("vocab.txt"):
        lines = folder.text("vocab.txt").rstrip("\n").split("\n")
        pieces = {piece.rstrip(" "): id for id, piece in enumerate(lines)}
        definition = define(
            {"type": "WordPiece", "vocab": pieces, "unk_token": roles.get("unk_token")},
            normalizer={"type": "BertNormalizer", "clean_text": True, **_casing(settings)},
            pre_tokenizer={"type": "BertPreTokenizer"},
            decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        )
        frame, options = "BertProcessing", {}
    else:
        raise UserError(
            f"{folder} has no tokenizer that lm reads: {TOKENIZER_FILE}, vocab.json with "
            "merges.txt, or vocab.txt. Load its tokenizer in transformers, and save_pretrained."
        )
    if "cls_token" in roles:
        ids = definition["model"]["vocab"]
        tokens = {end: roles.get(f"{end}_token", f"a {end}_token") for end in ("sep", "cls")}
        if lacking := [token for token in tokens.values() if token not in ids]:
            raise Malformed(f"its vocabulary lacks {' and '.join(lacking)}")
        ends = {end: [token, ids[token]] for end, token in tokens.items()}
        definition["post_processor"] = {"type": frame, **ends, **options}
    return definitions.from_text(definitions.to_text(definition))


def _casing(settings: Config) -> Config:
    """What BERT's tokenizers in `transformers` make of their settings, and of absent ones."""
    accents = settings.get("strip_accents")
    return {
        "handle_chinese_chars": bool(settings.get("tokenize_chinese_chars", True)),
        "strip_accents": None if accents is None else bool(accents),
        "lowercase": bool(settings.get("do_lower_case", True)),
    }


def _as_trained(definition: Definition, settings: Config) -> Definition:
    """The file as `transformers` runs it, which for some classes is not as it stands."""
    splitter = definition.get("pre_tokenizer") or {}
    normalizer = definition.get("normalizer") or {}
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    if normalizer.get("type") == "BertNormalizer" and not is_generic:
        normalizer |= _casing(settings)
    # T5 and XLM-R never saw a run of white space, yet some of their files keep one.
    steps = [step.get("type") for step in normalizer.get("normalizers", [normalizer])]
    if splitter.get("type") == "Metaspace" and "Precompiled" in steps:
        both = [{"type": "WhitespaceSplit"}, splitter]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": both}
    return definition


def _add_tokens(definition: Definition, folder: Folder, settings: Config) -> None:
    """Those that are listed beside the tokenizer's own file, and not in it."""
    extra = settings.get("additional_special_tokens") or []
    special = list(map(_content, expect("additional_special_tokens", extra, list)))
    listed = {
        expect(f"the id of {token}", id, int): {"content": token, "special": token in special}
        for token, id in folder.json("added_tokens.json").items()
    }
    described = expect("added_tokens_decoder", settings.get("added_tokens_decoder") or {}, dict)
    for key, token in described.items():
        if not key.isdecimal():
            raise Malformed(f"added_tokens_decoder has {key!r} for an id")
        listed[int(key)] = expect(f"the added token {key}", token, dict)
        expect(f"the content of the added token {key}", token.get("content"), str)
    new = sorted(listed.keys() - {token["id"] for token in definition["added_tokens"]})
    definitions.add_tokens(definition, [listed[id] for id in new])
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    for id in new:
        if ids.get(content := listed[id]["content"]) != id:
            raise Malformed(f"the added token {content!r} cannot have the id {id}")


def _chat_template(folder: Folder, settings: Config) -> str:
    if folder.has(TEMPLATE_FILE):
        return folder.text(TEMPLATE_FILE)
    template = settings.get("chat_template") or ""
    if isinstance(template, list):
        named = [expect("a chat_template", entry, dict) for entry in template]
        template = next((t.get("template") for t in named if t.get("name") == "default"), "")
    return str(expect("chat_template", template, str))


def _content(token: Any) -> str:
    """A token is written as its text, or as an object that holds it."""
    return str((token.get("content") if isinstance(token, dict) else token) or "")


def portable(tokenizer: Tokenizer, causal: bool) -> ImportedTokenizer:
    """A `causal` model's texts get the start token alone, and other texts their whole frame."""
    inner = tokenizer.inner if isinstance(tokenizer, WithMask | WithSentinels) else tokenizer
    if isinstance(inner, ImportedTokenizer):
        definition, roles = json.loads(inner.definition), dict(inner.roles)
    else:
        definition = _defined_anew(inner)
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


def _defined_anew(tokenizer: Tokenizer) -> Definition:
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
    last = {"SpecialToken": end["SpecialToken"] | {"type_id": 1}}
    return {
        "type": "TemplateProcessing",
        "single": [start, first] if causal else [start, first, end],
        "pair": [first, second] if causal else [start, first, end, second, last],
        "special_tokens": {t: {"id": t, "ids": [id], "tokens": [t]} for t, id in ids.items()},
    }


def _split(pattern: str, behavior: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _numbered(tokens: tuple[str, ...]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}
