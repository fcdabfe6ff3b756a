"""A Hugging Face model as a `Stored` one. Its architecture decides the problem."""

from typing import Any

from lm import storage
from lm.config import spec
from lm.config.specs import plain
from lm.experiment import problems
from lm.experiment.configs import base_config
from lm.experiment.stored import Stored
from lm.pretrained import read_pretrained
from lm.pretrained.family import Task

_PROBLEMS: dict[Task, str] = {
    "next_token": "LanguageModelling",
    "masked_lm": "MaskedLM",
    "classify": "Classification",
    "tag": "Tagging",
    "embed": "Contrast",
    "translate": "Translation",
}


def open_imported(model: storage.PathLike) -> Stored:
    """A folder in Hugging Face's layout, or `hf:ORG/NAME`."""
    found = read_pretrained(model)
    split = "file" if found.task == "next_token" else "lines"
    config = {
        "problem": plain(spec(getattr(problems, _PROBLEMS[found.task]))),
        "model": found.network,
        "head": found.head,
        "data": plain(base_config().data) | {"split": split, "context": found.length},
    }
    facts: dict[str, Any] = {"labels": found.labels, "decoder_prompt": found.decoder_prompt}
    facts = {name: list(value) for name, value in facts.items() if value}
    return Stored(found.name, config, found.tokenizer, facts, lambda: found.params)
