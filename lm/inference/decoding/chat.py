"""A conversation with a model, which keeps its cache from one turn to the next."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from lm.data.batches.buckets import bucket_length, pad
from lm.inference.decoding.generation import stream
from lm.inference.decoding.search import Decoding
from lm.inference.protocol import (
    Array,
    LanguageModel,
    State,
    extensible,
    for_generation,
    for_steps,
    take_rows,
)
from lm.inference.sliding import longest_prompt
from lm.inference.text_model import TextModel
from lm.text.chat import for_chat
from lm.text.tokenizer import common_prefix

_log = logging.getLogger(__name__)


class Chat:
    """`messages` holds the turns so far, each a `role` and its `content`."""

    def __init__(self, model: TextModel, decoding: Decoding, system: str = ""):
        if model.tokenizer.chat_template:
            model = dataclasses.replace(model, tokenizer=for_chat(model.tokenizer))
        self.model, self.decoding = model, decoding
        remembering: Any = _Remembering(model.model)
        self._cached = dataclasses.replace(model, model=remembering)
        self.messages = [{"role": "system", "content": system}] if system else []
        self.prompt("Hello")  # A model with no chat template is refused before anyone types.

    def prompt(self, message: str) -> np.ndarray:
        """The ids that ask for a reply to `message`. The conversation stays as it is."""
        return self.model.tokenizer.chat([*self.messages, {"role": "user", "content": message}])

    def reply(self, message: str) -> Iterator[str]:
        """The reply in pieces. Once it is whole, both turns join `messages`."""
        if self.decoding.long_prompt != "refuse":
            self._make_room(message)
        pieces = []
        for piece in stream(self._cached, self.prompt(message), self.decoding):
            pieces.append(piece)
            yield piece
        self.messages.append({"role": "user", "content": message})
        self.messages.append({"role": "assistant", "content": "".join(pieces)})

    def _make_room(self, message: str) -> None:
        """Forgets whole exchanges, since a cut by tokens would take the system's message first."""
        context = longest_prompt(self.model.model)
        if context is None:
            return
        room = context - min(self.decoding.max_tokens, context // 2)
        first = sum(turn["role"] == "system" for turn in self.messages[:1])
        alone = [*self.messages[:first], {"role": "user", "content": message}]
        if self.decoding.long_prompt != "cut" and len(self.model.tokenizer.chat(alone)) > context:
            return  # It will be refused, and the conversation can go on.
        while len(self.messages) > first and len(self.prompt(message)) > room:
            del self.messages[first : first + 2]
            _log.warning("The context of %d tokens is full: the oldest exchange is cut.", context)


class _Remembering:
    """`model`, but `start` reads only what a prompt adds to the one before.

    A reply is read again with the next message, since the template may spell it in other tokens
    than those that were drawn. The cache doubles when it is full, and is then read afresh.
    """

    def __init__(self, model: LanguageModel):
        self._model = extensible(for_generation(model))
        self._ids, self._capacity, self._state = np.zeros(0, np.int32), 0, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def for_generation(self) -> "_Remembering":
        return self

    def for_steps(self, rows: int) -> LanguageModel:
        return for_steps(self._model, rows)

    def start(self, prompt: Array, mask: Array, capacity: int) -> tuple[Array, State]:
        model, ids, known = self._model, prompt[0][mask[0]], len(self._ids)
        if len(prompt) > 1:  # Beams, whose window has moved on.
            return model.start(prompt, mask, capacity)
        if capacity <= self._capacity and common_prefix(self._ids, ids[:-1]) == known:
            new = pad([ids[known:]], length=bucket_length(len(ids) - known, model.context))
            logprobs, state = model.extend(self._state, *new)
        else:
            self._capacity = bucket_length(2 * capacity, model.context)
            logprobs, state = model.start(prompt, mask, self._capacity)
        self._ids, self._state = ids, state
        return logprobs, take_rows(state, np.arange(1))  # A copy, which decoding overwrites.
