"""A model on its way in or out: our settings and our weights, and nothing of any family."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from lm.pretrained.family import Task
from lm.text import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    name: str
    task: Task
    network: Mapping[str, Any]  # A plain `spec`, with its `vocab_size` and `context`.
    head: Mapping[str, Any] | None  # A plain `spec`. With labels, its `outputs` is their number.
    tokenizer: Tokenizer
    read_params: Callable[[], dict[str, Any]]  # With a head, {"body": ..., "head": ...}.
    length: int  # The most tokens that it is meant to read.
    labels: tuple[str, ...] = ()
    decoder_prompt: tuple[int, ...] = ()  # What an encoder-decoder's output starts with.
    commit: str = ""  # The Hub commit that was read. A folder has none.
