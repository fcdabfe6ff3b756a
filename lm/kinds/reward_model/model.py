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
from lm.errors import UserError, require, require_choice
from lm.inference.preferences import agreement
from lm.metrics.scores import Averages
from lm.readable import brief
from lm.text import Tokenizer
from lm.text.tokenizer import TwoTexts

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
    context: int  # The most tokens that it read in training.
    parameters: int
    name: str = "model"
    fields: tuple[str, str] = ("", "")  # `text_field` and `label_field`, as in training.
    too_long: str = "refuse"
    paired: bool = False  # A cross-encoder reads a prompt and a response as two texts.

    def score(
        self, prompts: Sequence[Text], completions: Sequence[Text], too_long: str = ""
    ) -> np.ndarray:
        """`[N]`. Each prompt and each completion is a string or a list of messages."""
        require(
            len(prompts) == len(completions) and not isinstance(prompts, str),
            "Give a list of prompts, and a list of as many completions.",
        )
        return self.score_responses(list(map(Response.of, prompts, completions)), too_long)

    def relevance(self, pairs: Sequence[TwoTexts]) -> np.ndarray:
        """`[N]`, for reranking: the score of each passage as a response to its query."""
        return self.score([pair.first for pair in pairs], [pair.second for pair in pairs], "cut")

    def predict(self, inputs: str | Sequence[Text], too_long: str = "") -> list[float]:
        """The score of each whole text, or of each list of messages."""
        texts = [inputs] if isinstance(inputs, str) else inputs
        return list(map(float, self.score([""] * len(texts), texts, too_long)))

    def evaluate(
        self,
        data: Preferences | Source,
        text_field: str = "",
        label_field: str = "",
        too_long: str = "",
    ) -> Averages:
        if not isinstance(data, Preferences):
            usual = self.fields if holds_preferences(data, self.fields[1]) else ("", "")
            data = read_preferences(data, text_field or usual[0], label_field or usual[1])
        places = [f"{data.name}, line {row.line}" for row in data.rows for _ in range(2)]
        return agreement(
            data, self.score_responses(data.responses, too_long, places).reshape(-1, 2)
        )

    def score_responses(
        self, responses: Sequence[Response], too_long: str = "", places: Sequence[str] = ()
    ) -> np.ndarray:
        """Each is read whole, or refused. If `too_long` is "cut", its last `context` tokens are.

        A cross-encoder then keeps the beginning of each text, as `transformers` does.
        """
        require_choice("too_long", too_long := too_long or self.too_long, ("refuse", "cut"))
        body = self.network.body
        limit = self.context if too_long == "cut" else body.context
        causal, texts = getattr(body, "causal", False), []
        for index, response in enumerate(responses):
            ids = encode_scored(self.tokenizer, response, causal)
            if len(ids) > limit and too_long != "cut":
                place = places[index] if places else f"The text {response.whole[:40]!r}"
                raise UserError(
                    f"{place} has {len(ids):,} tokens, and {self.name} reads at most {limit:,}. To "
                    "score only its end, set too_long=cut, or train it with problem.too_long=cut."
                )
            texts.append(cut_scored(ids, limit))
        if self.paired:
            return self._cross_encoder.logits(list(map(_as_pair, responses)))[:, 0]
        scores = np.zeros(len(texts))
        for rows, batch in buckets(texts, BATCH_TOKENS, limit):
            found = self._apply(self.params, batch.tokens, batch.positions)
            scores[rows] = np.asarray(found)[: len(rows), 0]
        return scores

    @functools.cached_property
    def _apply(self) -> Callable[..., Any]:

        from lm.models.running import compiled

        return compiled(self.network)

    @functools.cached_property
    def _cross_encoder(self) -> Any:
        from lm.inference.passages import NeuralClassifier  # Imports jax.

        reading = self.tokenizer, self.context, self.parameters, "cut"
        return NeuralClassifier(["relevance"], self.network, self.params, *reading)


def _as_pair(response: Response) -> str:
    """With no prompt, it is one text."""
    prompt, text = (Response("", part, is_split=True).whole for part in response[:2])
    return TwoTexts(prompt, text) if prompt else text
