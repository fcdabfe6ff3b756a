"""Scoring responses, and measuring the scores against preferences."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from lm.data.batches.buckets import buckets
from lm.data.batches.preferences import cut_scored, encode_scored
from lm.data.formats.files import Source
from lm.data.preferences import Preferences, Response, Text, holds_preferences, read_preferences
from lm.errors import require, warn_once
from lm.inference.preferences import agreement
from lm.metrics.scores import Averages
from lm.readable import brief
from lm.text import Tokenizer

BATCH_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class RewardModel:
    """What `lm.load` gives. Only differences between scores mean anything: they are log odds."""

    kind: ClassVar[str] = "reward_model"
    metrics: ClassVar = {"accuracy": "higher"}
    __repr__ = brief

    network: Any  # `Headed`, with one output.
    params: Any
    tokenizer: Tokenizer
    context: int  # Of a longer text it reads the end.
    parameters: int
    name: str = "model"
    fields: tuple[str, str] = ("", "")  # `text_field` and `label_field`, as in training.

    def score(self, prompts: Sequence[Text], completions: Sequence[Text]) -> np.ndarray:
        """`[N]`. Each prompt and each completion is a string or a list of messages."""
        require(
            len(prompts) == len(completions) and not isinstance(prompts, str),
            "Give a list of prompts, and a list of as many completions.",
        )
        return self.score_responses(list(map(Response.of, prompts, completions)))

    def predict(self, inputs: str | Sequence[Text]) -> list[float]:
        """The score of each whole text, or of each list of messages."""
        texts = [inputs] if isinstance(inputs, str) else inputs
        return list(map(float, self.score([""] * len(texts), texts)))

    def evaluate(
        self, data: Preferences | Source, text_field: str = "", label_field: str = ""
    ) -> Averages:
        if not isinstance(data, Preferences):
            is_alike = holds_preferences(data, self.fields[1])
            usual = self.fields if is_alike else ("", "")
            data = read_preferences(data, text_field or usual[0], label_field or usual[1])
        return agreement(data, self.score_responses(data.responses).reshape(-1, 2))

    def score_responses(self, responses: Sequence[Response]) -> np.ndarray:
        causal = getattr(self.network.body, "causal", False)
        whole = [encode_scored(self.tokenizer, response, causal) for response in responses]
        if any(len(ids) > self.context for ids in whole):
            warn_once(f"Of a longer text, {self.name} reads the last {self.context:,} tokens.")
        texts, scores = [cut_scored(ids, self.context) for ids in whole], np.zeros(len(whole))
        for rows, batch in buckets(texts, BATCH_TOKENS, self.context):
            found = self._apply(self.params, batch.tokens, batch.positions)
            scores[rows] = np.asarray(found)[: len(rows), 0]
        return scores

    @functools.cached_property
    def _apply(self) -> Callable[..., Any]:
        import jax

        from lm.models.running import apply

        return jax.jit(functools.partial(apply, self.network))
