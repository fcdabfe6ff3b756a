"""How `task.reward` is spelt. Its functions are a run's code, and its models are origins."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lm.errors import require

REWARD = "reward"
CHECKS = ("exact_match", "last_number")

_FUNCTION = re.compile(r"(.*\.py:|__main__\.)[\w.]+")
_WEIGHT = re.compile(r"(.+)=\s*([-+]?[\d.]+(?:e[-+]?\d+)?)")


class Term(NamedTuple):
    name: str  # One of `CHECKS`, `FILE.py:FUNCTION`, or `MODEL[#LABEL]`.
    weight: float = 1.0

    @property
    def is_function(self) -> bool:
        return bool(_FUNCTION.fullmatch(self.name))

    @property
    def model(self) -> str:
        return "" if self.is_function or self.name in CHECKS else self.name.partition("#")[0]


def terms_of(reward: str) -> list[Term]:
    """From `NAME[=WEIGHT],NAME[=WEIGHT]`."""
    return [_term(text.strip()) for text in reward.split(",") if text.strip()]


def terms_in(task: Mapping[str, Any] | None) -> list[Term]:
    """Those of a config's `task`, if it has a reward."""
    reward = (task or {}).get(REWARD)
    return terms_of(reward) if isinstance(reward, str) else []


def _term(text: str) -> Term:
    if not (found := _WEIGHT.fullmatch(text)):
        return Term(text)
    weight = float(found[2]) if found[2].count(".") < 2 and found[2].strip("+-.") else math.nan
    require(math.isfinite(weight), f"In task.reward, {found[2]!r} is no weight. Give a number.")
    return Term(found[1].strip(), weight)
