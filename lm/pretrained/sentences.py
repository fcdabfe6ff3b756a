"""The files that sentence-transformers adds to an encoder: pooling, a length and prompts."""

import math
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from lm.config import spec
from lm.data.batches.texts import Prompts
from lm.models import SentenceHead
from lm.pretrained.family import Malformed, Unsupported, expect
from lm.pretrained.folder import Folder

MODULES_FILE, _SETTINGS_FILE = "modules.json", "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"cls_token": "first", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}
_FLAG = "pooling_mode_"


class Sentences(NamedTuple):
    head: ConfigDict
    length: int  # 0: the network's own.
    lowercase: bool
    prompts: Prompts


def read_sentence_files(folder: Folder) -> Sentences | None:
    """None for a model that has none."""
    modules = [expect("a module", module, dict) for module in folder.json(MODULES_FILE, list)]
    types = [expect("a module's type", module.get("type"), str) for module in modules]
    kinds = tuple(name.rpartition(".")[2] for name in types)
    if kinds in ((), _MODULES[:1]):
        return None
    if kinds not in (_MODULES[:2], _MODULES) or modules[0].get("path"):
        raise Unsupported(f"the modules of {MODULES_FILE}", kinds, ", ".join(_MODULES))
    file = expect("the pooling module's path", modules[1].get("path"), str) + "/config.json"
    if not folder.has(file):
        raise Malformed(f"{MODULES_FILE} names {file}, which is missing")
    pooling = folder.json(file)
    modes = [key.removeprefix(_FLAG) for key, on in pooling.items() if key.startswith(_FLAG) and on]
    if word := pooling.get("pooling_mode"):  # The newer spelling.
        modes = [next((mode for mode in _POOLINGS if mode.split("_")[0] == word), str(word))]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise Unsupported("pooling_mode", modes, "one of " + ", ".join(_POOLINGS))
    prompts = _prompts(folder.json(_PROMPTS_FILE), bool(pooling.get("include_prompt", True)))
    settings = folder.json(_SETTINGS_FILE)
    length = settings.get("max_seq_length") or folder.json("tokenizer_config.json").get(
        "model_max_length"
    )
    if not 0 <= expect("max_seq_length", length or 0, int, float) < math.inf:
        raise Malformed(f"max_seq_length is {length}")
    head = spec(SentenceHead, pooling=_POOLINGS[modes[0]], unit_length=kinds == _MODULES)
    return Sentences(head, int(length or 0), bool(settings.get("do_lower_case")), prompts)


def _prompts(settings: dict[str, Any], pooled: bool) -> Prompts:
    given = expect("prompts", settings.get("prompts") or {}, dict)
    named = {name: expect(f"the prompt {name}", text or "", str) for name, text in given.items()}
    default = expect("default_prompt_name", settings.get("default_prompt_name") or "", str)
    if default and default not in named:
        raise Malformed(f"default_prompt_name is {default!r}, which is not one of its prompts")
    return Prompts(named, default, pooled) if any(named.values()) else Prompts(pooled=pooled)


def sentence_head(head: Any) -> ConfigDict:
    """The nearest head to `head` that these files can describe."""
    pooling = head.pooling if head.pooling in _POOLINGS.values() else "mean"
    return spec(SentenceHead, pooling=pooling, unit_length=head.unit_length)


def sentence_files(head: Any, width: int, length: int, prompts: Prompts) -> dict[str, Any]:
    """The JSON of each file, by its name."""
    paths = ("", "1_Pooling", "2_Normalize")[: 2 + head.unit_length]
    flags = {_FLAG + mode: ours == head.pooling for mode, ours in _POOLINGS.items()}
    flags |= {} if prompts.pooled else {"include_prompt": False}
    named = {"prompts": dict(prompts.named), "default_prompt_name": prompts.default_name or None}
    return {
        **({_PROMPTS_FILE: named} if prompts.named else {}),
        MODULES_FILE: [
            {
                "idx": i,
                "name": str(i),
                "path": path,
                "type": f"sentence_transformers.models.{_MODULES[i]}",
            }
            for i, path in enumerate(paths)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        _SETTINGS_FILE: {"max_seq_length": length, "do_lower_case": False},
    }
