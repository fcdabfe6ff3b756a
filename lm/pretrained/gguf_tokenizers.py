"""A tokenizer as one of the two that llama.cpp has for decoders: byte-level BPE or SentencePiece.

llama.cpp runs no `tokenizer.json`. It splits words by one of its own rules, which a file names.
"""

import json
import re
from typing import Any

from lm.errors import UserError
from lm.pretrained.vocabularies import QWEN_WORDS, portable
from lm.text import Tokenizer, definitions
from lm.text.chat import for_chat
from lm.text.definitions import Definition
from lm.text.tokenizer import SPACE_MARK

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)  # The types of a token.
_BYTE_NAME = re.compile(r"<0x[0-9A-F]{2}>")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_MARKS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_CASES = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
)
# The steps that split a text, and whether a word that is a token is left whole -> the rule's name.
_RULES = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((QWEN_WORDS,), False): "qwen2",
    ((_MARKS,), False): "qwen35",
    ((_THREE_DIGITS,), False): "dbrx",
    ((_THREE_DIGITS,), True): "llama-bpe",
    ((_CASES,), True): "tekken",
}


class Obstacle(UserError):
    """Something in a tokenizer for which llama.cpp would give other ids."""


def tokenizer_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    """The arguments of a `GGUFWriter`'s methods, by their names without `add_`."""
    if tokenizer.lowercase:
        raise Obstacle("it has tokenizer.lowercase=True")
    if tokenizer.kind in ("chars", "words", "unigram"):
        raise Obstacle(f"it has tokenizer.kind={tokenizer.kind}")
    tokenizer = for_chat(tokenizer) if tokenizer.chat_template else tokenizer
    imported = portable(tokenizer, causal=True)
    definition = json.loads(imported.definition)
    if (kind := definition["model"]["type"]) != "BPE":
        raise Obstacle(f"its tokenizer is {kind}, not BPE")
    added = {token["id"]: token for token in definition["added_tokens"]}
    known = {id: token for token, id in definitions.vocabulary(definition).items()}
    tokens = [known.get(id, f"[PAD{id}]") for id in range(tokenizer.vocab_size)]

    def type_of(id: int, token: str) -> int:
        if id in added:
            special = _UNKNOWN if token == imported.roles.get("unk_token") == "<unk>" else _CONTROL
            return special if added[id]["special"] else _ADDED
        is_byte = definition["model"].get("byte_fallback") and _BYTE_NAME.fullmatch(token)
        return _UNUSED if id not in known else _BYTE if is_byte else _NORMAL

    types = [type_of(id, token) for id, token in enumerate(tokens)]
    if any(step["type"] == "ByteLevel" for step in _steps(definition, "pre_tokenizer")):
        fields = _byte_level(definition, tokens)
    else:
        fields = _sentencepiece(definition, tokens, types, is_ours=tokenizer.kind == "bpe")
    stops = dict.fromkeys(imported.stop_ids)
    fields |= zip(("eos_token_id", "eot_token_id", "eom_token_id"), stops, strict=False)
    fields |= {
        "token_types": types,
        "bos_token_id": tokenizer.bos_id,
        "pad_token_id": imported.pad_id,
        "add_bos_token": len(tokenizer.prompt("a")) > len(tokenizer.encode("a")),
        "add_eos_token": False,
        "chat_template": tokenizer.chat_template or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _byte_level(definition: Definition, tokens: list[str]) -> dict[str, Any]:
    # llama.cpp composes no accents, and runs Qwen and Pythia without that.
    if other := [s["type"] for s in _steps(definition, "normalizer") if s["type"] != "NFC"]:
        raise Obstacle(f"its tokenizer has the normalizer {other[0]}")
    splits = []
    for step in _steps(definition, "pre_tokenizer"):
        if step.get("add_prefix_space"):
            raise Obstacle("its tokenizer has add_prefix_space=True")
        if step.get("use_regex", True):
            is_plain = step.get("individual_digits", True)
            splits.append(step.get("pattern", {}).get("Regex", step["type"]) if is_plain else "")
    merges = [" ".join(pair) for pair in _merges(definition)]
    rule = _RULES.get((tuple(splits), bool(definition["model"].get("ignore_merges"))))
    if not merges:  # Any rule will do, and llama.cpp wants a merge. This one never applies.
        rule, merges = "smollm", ["<no> <merge>"]
    if rule is None:
        raise Obstacle("its tokenizer's pre_tokenizer splits words by a rule that lm cannot name")
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": rule,
        "token_list": tokens,
        "token_merges": merges,
    }


def _sentencepiece(
    definition: Definition, tokens: list[str], types: list[int], is_ours: bool
) -> dict[str, Any]:
    """It joins any two neighbours that make a token, the one with the best score first."""
    if types.count(_BYTE) < 255:  # Gemma's tab is an ordinary token.
        raise Obstacle("its tokenizer has no byte_fallback")
    prefixed = False
    for step in [*_steps(definition, "normalizer"), *_steps(definition, "pre_tokenizer")]:
        prefixed |= step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
        is_spacing = step.get("pattern") == {"String": " "} or SPACE_MARK in step.values()
        splits = step.get("split") and any(SPACE_MARK in token[1:] for token in tokens)
        if not is_ours and (splits or not is_spacing):
            raise Obstacle(f"its tokenizer has a step {step['type']} that llama.cpp lacks")
    merges = _merges(definition)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    pieces = set(tokens)
    joins = sum(t[:i] in pieces and t[i:] in pieces for t in ranks for i in range(1, len(t)))
    if len(merges) < 0.99 * joins:
        raise Obstacle("its tokenizer's merges are not those of SentencePiece")
    return {
        "tokenizer_model": "llama",
        "tokenizer_pre": "default",
        "token_list": [  # An added token is found in the text as it was typed.
            token.replace(SPACE_MARK, " ") if kind == _ADDED else token.replace(" ", SPACE_MARK)
            for token, kind in zip(tokens, types, strict=True)
        ],
        "token_scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": prefixed,
    }


def _steps(definition: Definition, stage: str) -> list[Definition]:
    step = definition.get(stage)
    return list(step.get("normalizers", step.get("pretokenizers", [step]))) if step else []


def _merges(definition: Definition) -> list[list[str]]:
    merges = definition["model"].get("merges") or []
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
