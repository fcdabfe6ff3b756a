"""How a span extractor or a summariser is meant to be run, which its architecture does not say."""

import re
from typing import Any

from lm.pretrained.family import Config, Malformed, Task, expect

USES = "lm_uses"  # The key of a config that lm wrote.
SETTINGS: dict[str, dict[str, type]] = {  # By the name of the fact that holds them.
    "answering": {"window": int, "longest_answer": int, "abstains": bool},
    "search": {
        **dict.fromkeys(("beams", "min_tokens", "max_tokens", "no_repeat_ngram_size"), int),
        "length_penalty": float,
        "early_stopping": bool,
    },
}
_SQUAD_2 = re.compile(r"squad[-_]?v?2", re.IGNORECASE)  # It has unanswerable questions.


def read_uses(task: Task, name: str, given: Config, generation: Config, lead: int) -> Config:
    """`lead` is how many tokens the decoder starts from, which `transformers` counts in lengths."""
    tasks = given.get("task_specific_params")
    if USES in given:
        uses = expect(USES, given[USES], dict)
    elif task == "answer" and _SQUAD_2.search(f"{name} {given.get('_name_or_path')}"):
        uses = {"answering": {"abstains": True}}
    elif task == "translate" and isinstance(tasks, dict) and set(tasks) == {"summarization"}:
        uses = {
            "search": _search(
                expect("summarization", tasks["summarization"], dict) | generation, lead
            )
        }
    else:
        return {}
    fact = {"answer": "answering", "translate": "search"}.get(task, "")
    if fact not in uses:  # The folder was tuned for another task since.
        return {}
    for key, value in expect(fact, uses[fact], dict).items():
        if key not in SETTINGS[fact]:
            raise Malformed(f"{USES} has the unknown setting {key!r}")
        expect(key, value, *{SETTINGS[fact][key], int})
    return {fact: uses[fact]}


def _search(theirs: Config, lead: int) -> dict[str, Any]:
    ours = {
        key: theirs[key] for key in ("no_repeat_ngram_size", "length_penalty") if theirs.get(key)
    }
    ours |= {
        "beams": theirs.get("num_beams") or 1,
        "early_stopping": theirs.get("early_stopping") is True,
    }
    for bound in ("min", "max"):
        if length := theirs.get(f"{bound}_length"):
            ours[f"{bound}_tokens"] = max(expect(f"{bound}_length", length, int) - lead, 0)
    return ours
