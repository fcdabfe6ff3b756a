"""From a request's body to jobs for the engine, and from their updates to OpenAI's objects."""

import abc
import dataclasses
import functools
import math
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lm.inference.decoding.generation import before_a_word
from lm.inference.sliding import longest_prompt
from lm.serving.engine import Engine, Job, Token, Update
from lm.serving.requests import ChatBody, CompletionBody, Refusal, Sampling

DEFAULT_TOKENS = 16  # Of a completion, as in OpenAI's API.
IMPOSSIBLE = -9999.0  # JSON has no infinity.
MOST_CHARACTERS = 64  # For each token that a prompt may have. A longer one is not even tokenized.

_SPELT_BYTES = re.compile(r"(<0x[0-9A-F]{2}>)+")

Json = dict[str, Any]


class Prompt(NamedTuple):
    ids: np.ndarray
    spaced: bool = False
    text: str = ""  # To echo.


@dataclasses.dataclass
class _Choice:
    prompt: Prompt
    last: int  # The token before the next one, which decides whether that begins with a space.
    offset: int = 0
    has_begun: bool = False
    updates: list[Update] = dataclasses.field(default_factory=list)


class Reply(abc.ABC):
    """The answer to one request, in chunks or whole. Making it checks the request."""

    OBJECTS: ClassVar[tuple[str, str, str]]  # The prefix of its id; its name, whole and in chunks.
    PROMPT: ClassVar[str]  # The field that holds it.

    def __init__(self, engine: Engine, body: Any):
        self.engine, self.body, self.tokenizer = engine, body, engine.model.tokenizer
        self.longest = min(longest_prompt(engine.model.model) or engine.context, engine.context)
        self._head = {"id": f"{self.OBJECTS[0]}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._made, self.prompts = 0, self.read_prompts()
        for prompt in self.prompts:
            self.require_room(len(prompt.ids), self.longest, "tokens")
        self._choices = [_Choice(p, int(p.ids[-1])) for p in self.prompts for _ in range(body.n)]

    @abc.abstractmethod
    def read_prompts(self) -> list[Prompt]: ...

    @abc.abstractmethod
    def job(self, prompt: Prompt, **fields: Any) -> Job: ...

    @abc.abstractmethod
    def content(self, choice: _Choice, update: Update, is_chunk: bool) -> Json:
        """The fields of a choice that hold its text and its log-probabilities."""

    def jobs(self, report: Callable[[int, Update], None]) -> list[Job]:
        """One for each choice. `report` is given its index, and each of its updates."""
        body: Sampling = self.body
        ids = (int(id) if re.fullmatch("[0-9]{1,9}", id) else math.inf for id in body.logit_bias)
        if max(ids, default=0) >= self.tokenizer.vocab_size:
            raise Refusal(400, "The keys of logit_bias must be ids of tokens.", "logit_bias")
        shared = {
            "bias": {int(id): bias for id, bias in body.logit_bias.items()},
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
        }
        return [
            self.job(own.prompt, report=functools.partial(report, i), draw=i % body.n, **shared)
            for i, own in enumerate(self._choices)
        ]

    def chunk(self, index: int, update: Update) -> Json:
        self._made += len(update.tokens)
        return self._object([self._choice(index, update, is_chunk=True)], is_chunk=True)

    def usage_chunk(self) -> Json:
        return self._object([], is_chunk=True) | self._usage()

    def add(self, index: int, update: Update) -> None:
        self._made += len(update.tokens)
        self._choices[index].updates.append(update)

    def whole(self) -> Json:
        """Of all that was given to `add`."""
        choices = []
        for index, choice in enumerate(self._choices):
            texts, tokens, prompts, finishes, _ = zip(*choice.updates, strict=True)
            added = [token for part in tokens for token in part]
            joined = Update("".join(texts), added, prompts[0], finishes[-1])
            choices.append(self._choice(index, joined, is_chunk=False))
        return self._object(choices, is_chunk=False) | self._usage()

    def require_count(self, prompts: int) -> None:
        most = self.engine.slots + self.engine.queue
        if not 1 <= prompts * self.body.n <= most:
            message = f"The number of prompts times n must be from 1 to {most}."
            raise Refusal(400, message, "n" if self.body.n > 1 else self.PROMPT)

    def require_room(self, size: int, most: int, unit: str) -> None:
        if size > most:
            message = f"The prompt has {size:,} {unit}, and the limit is {most:,}. Shorten it."
            raise Refusal(400, message, self.PROMPT, "context_length_exceeded")

    def limited(self, prompt: Prompt, asked: int | None, default: int, param: str) -> int:
        room = self.engine.context - len(prompt.ids)
        if asked is not None and asked > room:
            message = (
                f"A prompt and its reply may have {self.engine.context:,} tokens, and the prompt "
                f"has {len(prompt.ids):,}. Set {param} to at most {room:,}."
            )
            raise Refusal(400, message, param, "context_length_exceeded")
        return min(default, room) if asked is None else asked

    def spelt(self, before: int | None, id: int) -> str:
        """A token's text or, if it is only a part of a character, its bytes, as in `<0xE2>`."""
        earlier = [] if before is None else [before]
        head = self.tokenizer.decode(earlier)
        text = self.tokenizer.decode([*earlier, id])[len(head) :]
        if "\ufffd" in head + text:
            text = self.tokenizer.decode([id])
        return self.tokenizer.piece(id) if "\ufffd" in text else text

    def _choice(self, index: int, update: Update, is_chunk: bool) -> Json:
        choice = self._choices[index]
        content, choice.has_begun = self.content(choice, update, is_chunk), True
        return {"index": index, **content, "finish_reason": update.finish or None}

    def _object(self, choices: list[Json], is_chunk: bool) -> Json:
        about = {"object": self.OBJECTS[1 + is_chunk], "model": self.body.model}
        return self._head | about | {"choices": choices}

    def _usage(self) -> Json:
        read = sum(len(prompt.ids) for prompt in self.prompts)
        counts = {"prompt_tokens": read, "completion_tokens": self._made}
        return {"usage": counts | {"total_tokens": read + self._made}}


class Completion(Reply):
    OBJECTS, PROMPT = ("cmpl", "text_completion", "text_completion"), "prompt"
    body: CompletionBody

    def read_prompts(self) -> list[Prompt]:
        given: Any = self.body.prompt
        prompts = [given] if isinstance(given, str) or isinstance([*given, ""][0], int) else given
        self.require_count(len(prompts))
        return list(map(self._prompt, prompts))

    def job(self, prompt: Prompt, **fields: Any) -> Job:
        body = self.body
        most = self.limited(prompt, body.max_tokens, DEFAULT_TOKENS, "max_tokens")
        scoring: Json = {"top": body.logprobs or 0}
        scoring["scores_prompt"] = body.echo and body.logprobs is not None
        return Job(prompt.ids, body.decoding(most), spaced=prompt.spaced, **scoring, **fields)

    def content(self, choice: _Choice, update: Update, is_chunk: bool) -> Json:
        echoes = self.body.echo and not choice.has_begun
        text = choice.prompt.text * echoes + update.text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        rows: list[tuple[str, float | None, Json | None]] = []
        if echoes:  # Nothing comes before the first token, so it has no probability.
            choice.last = int(choice.prompt.ids[0])
            rows.append((self.spelt(None, choice.last), None, None))
        elif not choice.has_begun:
            choice.offset = len(choice.prompt.text)
        for token in [*update.prompt, *update.tokens]:
            top: Json = {}
            for id, logprob in [*token.top, token[:2]]:
                top.setdefault(self.spelt(choice.last, id), _finite(logprob))
            rows.append((self.spelt(choice.last, token.id), _finite(token.logprob), top))
            choice.last = token.id
        offsets = []
        for name, *_ in rows:
            offsets.append(choice.offset)
            choice.offset += sum(byte & 0xC0 != 0x80 for byte in _bytes(name))  # Characters begun.
        keys = ("tokens", "token_logprobs", "top_logprobs")
        columns = {key: [row[place] for row in rows] for place, key in enumerate(keys)}
        return {"text": text, "logprobs": columns | {"text_offset": offsets}}

    def _prompt(self, given: str | Sequence[int]) -> Prompt:
        if isinstance(given, str):
            self.require_room(len(given), MOST_CHARACTERS * self.longest, "characters")
            return Prompt(*before_a_word(self.engine.model, given), given)
        self.require_room(len(given), self.longest, "tokens")
        if not given or min(given) < 0 or max(given) >= self.tokenizer.vocab_size:
            message = f"A prompt of ids needs some, from 0 to {self.tokenizer.vocab_size - 1}."
            raise Refusal(400, message, "prompt")
        return Prompt(np.array(given, np.int32), False, self.tokenizer.decode(given))


class ChatCompletion(Reply):
    OBJECTS, PROMPT = ("chatcmpl", "chat.completion", "chat.completion.chunk"), "messages"
    body: ChatBody

    def read_prompts(self) -> list[Prompt]:
        self.require_count(1)
        if self.body.top_logprobs and not self.body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = [message.plain() for message in self.body.messages]
        size = sum(len(each["content"] + each.get("name", "")) + 1 for each in messages)
        self.require_room(size, MOST_CHARACTERS * self.longest, "characters")
        return [Prompt(self.tokenizer.chat(messages))]

    def job(self, prompt: Prompt, **fields: Any) -> Job:
        body, rest = self.body, max(self.longest - len(prompt.ids), 1)
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        most = self.limited(prompt, getattr(body, param), rest, param)
        return Job(prompt.ids, body.decoding(most), top=body.top_logprobs, is_chat=True, **fields)

    def content(self, choice: _Choice, update: Update, is_chunk: bool) -> Json:
        role = {} if choice.has_begun else {"role": "assistant"}
        entries = [self._entry(choice, token) for token in update.tokens if self.body.logprobs]
        logprobs = {"content": entries} if self.body.logprobs else None
        said = role | {"content": update.text}
        return {"delta" if is_chunk else "message": said, "logprobs": logprobs}

    def _entry(self, choice: _Choice, token: Token) -> Json:
        def described(id: int, logprob: float) -> Json:
            name = self.spelt(choice.last, id)
            return {"token": name, "logprob": _finite(logprob), "bytes": list(_bytes(name))}

        entry = described(*token[:2]) | {"top_logprobs": [described(*top) for top in token.top]}
        choice.last = token.id
        return entry


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def _bytes(name: str) -> bytes:
    if _SPELT_BYTES.fullmatch(name):
        return bytes.fromhex(name.replace("<0x", "").replace(">", ""))
    return name.encode()
