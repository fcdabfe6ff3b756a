"""Text from any language model: for one prompt, for many, or as a stream."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lm.data.batches.buckets import bucket_rows
from lm.errors import require
from lm.inference.decoding.beams import beam_search
from lm.inference.decoding.sampling import sample_gradually
from lm.inference.decoding.search import DEAD_END, Decoding, last
from lm.inference.protocol import for_generation
from lm.inference.sliding import in_view, longest_prompt
from lm.inference.text_model import TextModel
from lm.text import Tokenizer

BATCH_SIZE = 16

Prompt = str | np.ndarray  # Ids, such as those of `tokenizer.chat`, are read exactly as given.
T = TypeVar("T")

_log = logging.getLogger(__name__)


class Completion(NamedTuple):
    text: str  # The continuation alone.
    tokens: int  # Without the end token.
    finish: str  # "end" at an end token, "stop" at a stop string, or "length".
    score: float | None = None  # Under beam search, what it was ranked by.


class _Request(NamedTuple):
    ids: np.ndarray
    spaced: bool  # Whether the prompt ends with a space that the ids do not show.
    decoding: Decoding
    draw: int = 0  # Which of the prompt's samples this is.


def generate(
    model: TextModel,
    prompt: Prompt | Iterable[Prompt] = "",
    max_tokens: int = Decoding.max_tokens,
    temperature: float = Decoding.temperature,
    top_k: int = Decoding.top_k,
    top_p: float = Decoding.top_p,
    seed: int = Decoding.seed,
    *,
    batch_size: int = BATCH_SIZE,
    **settings: Any,
) -> Any:
    """The continuation of a prompt or, for a list of prompts, a list of theirs.

    A text stops early at an end token, if the model was trained with one. The settings are those of
    `Decoding`.
    """
    decoding = Decoding(max_tokens, temperature, top_k, top_p, seed, **settings)
    _require_one(decoding)
    given: Any = prompt if isinstance(prompt, str | np.ndarray) else list(prompt)
    if isinstance(given, str) or _is_ids(given):
        return "".join(stream(model, given, decoding))
    # All are encoded first, so that a bad one is refused before any work is done.
    requests = list(_requests(model, given, decoding, 1))
    return [best.text for [best] in _completed(model, requests, batch_size)]


def stream(model: TextModel, prompt: Prompt, decoding: Decoding) -> Iterator[str]:
    """The continuation in pieces, as it is made. That of beam search comes all at once."""
    _require_one(decoding)
    request = _request(model, prompt, decoding, "The prompt")
    if decoding.beams > 1:
        return (best.text for [best] in _searched(model, [request], 1))
    return (piece for [piece], _ in _sampled(model, [request], 1, streamed=True) if piece)


def complete(
    model: TextModel,
    prompts: Iterable[Prompt],
    decoding: Decoding | Sequence[Decoding],
    batch_size: int = BATCH_SIZE,
    first: int = 1,
) -> Iterator[list[Completion]]:
    """The `decoding.n` texts of each prompt, in order. They are those that it would get alone.

    `decoding` is for all the prompts, or a list with one for each. Messages count from `first`.
    """
    require(not isinstance(prompts, str), "Give a list of prompts, or give one to lm.generate.")
    return _completed(model, _requests(model, prompts, decoding, first), batch_size)


class TextStream:
    """Gives out only what is certain: whole characters, which cannot begin a stop string.

    With `spaced`, the prompt ends with a space that its tokens do not show.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Iterable[int], spaced: bool, stop: Sequence[str]
    ):
        self.text = ""  # All that it has given out.
        self.tokens = 0  # How many it has read, which is none past a stop string.
        self.stopped = False
        self._decode, self._stop, self._spaced = tokenizer.decode, stop, spaced
        # Tokens are decoded after the last ones, since a space between two may belong to neither.
        self._before, self._pending = list(prompt), list[int]()
        self._held = ""

    def add(self, tokens: Iterable[int], final: bool) -> str:
        """The text that `tokens` make certain. After the `final` ones, nothing is held back."""
        certain = ""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            self._pending.append(token)
            text = self._pending_text()
            if text and not text.endswith("\ufffd"):
                certain += self._release(text)
        if final and not self.stopped:
            certain += self._release(self._pending_text())
            certain, self._held = certain + self._held, ""
        self.text += certain
        return certain

    def _pending_text(self) -> str:
        return self._decode(self._before + self._pending)[len(self._decode(self._before)) :]

    def _release(self, text: str) -> str:
        text = self._held + (text.lstrip(" ") if self._spaced else text)
        self._before, self._pending, self._spaced = self._pending, [], False
        if found := [text.find(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        begun = (n for stop in self._stop for n in range(len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - max(begun, default=0)
        self._held = text[certain:]
        return text[:certain]


def _require_one(decoding: Decoding) -> None:
    require(decoding.n == 1, f"This gives one text. For n={decoding.n}, use lm.inference.complete.")


def _is_ids(parts: list[Any] | np.ndarray) -> bool:
    """Whether this is one prompt's ids, and not a list of prompts."""
    ids = np.asarray(parts[:1])
    return ids.ndim == 1 and ids.dtype.kind in "iu"


def _requests(
    model: TextModel, prompts: Iterable[Prompt], decoding: Decoding | Sequence[Decoding], first: int
) -> Iterator[_Request]:
    for_all = isinstance(decoding, Decoding)
    settings = itertools.repeat(decoding) if isinstance(decoding, Decoding) else decoding
    for number, (prompt, own) in enumerate(zip(prompts, settings, strict=not for_all), first):
        yield _request(model, prompt, own, f"Prompt {number:,}")


def _request(model: TextModel, prompt: Prompt, decoding: Decoding, name: str) -> _Request:
    tokenizer, context, spaced = model.tokenizer, longest_prompt(model.model), False
    if isinstance(prompt, str):
        prompt, spaced = before_a_word(model, prompt)
    require(
        np.ndim(prompt) == 1 and (not len(prompt) or _is_ids(np.asarray(prompt))),
        f"{name} is neither a text nor an array of ids. Give one of those.",
    )
    ids = np.asarray(prompt if len(prompt) else tokenizer.prompt(""), np.int32)
    if context is not None and len(ids) > context:
        excess = f"{name} has {len(ids):,} tokens, and the model's context is {context:,}."
        require(decoding.long_prompt == "cut", f"{excess} Shorten it, or pass --long_prompt=cut.")
        kept = f"last {len(in_view(model.model, ids)):,}" if model.model.context else "end"
        _log.warning("%s It is cut to its %s.", excess, kept)
    return _Request(ids, spaced, decoding)


def before_a_word(model: TextModel, text: str) -> tuple[np.ndarray, bool]:
    """The ids that `text` has when a word follows it, and whether its last space went to that word.

    A model has seldom seen a space by itself there.
    """
    tokenizer = model.tokenizer
    if tokenizer.kind == "words":
        return tokenizer.prompt(text), text[-1:].isspace()
    if model.pair_fields and model.joins_pairs and text[-1:] == " ":  # It writes that space itself.
        return tokenizer.prompt(text[:-1]), True
    ends_open = text[-1:].isspace() if model.pair_fields else re.search(r"\S \Z", text[-2:])
    if ends_open and model.joins_pairs:
        ids = tokenizer.prompt(text + "a")
        last = tokenizer.decode(ids)[len(tokenizer.decode(ids[:-1])) :]
        if last in ("a", " a") and len(ids) > 1:
            return ids[:-1], last == " a"
    return tokenizer.prompt(text), False


def _completed(
    model: TextModel, requests: Iterable[_Request], batch_size: int
) -> Iterator[list[Completion]]:
    require(batch_size >= 1, f"batch_size must be 1 or more, not {batch_size}.")
    batch_size = 1 if hasattr(model.model, "speculate") else batch_size

    def searched(requests: Iterator[_Request]) -> Iterator[list[Completion]]:
        for batch in _groups(requests, batch_size):
            yield from _searched(model, batch, batch_size)

    def sampled(requests: Iterator[_Request]) -> Iterator[list[Completion]]:
        rows = (own._replace(draw=draw) for own in requests for draw in range(own.decoding.n))
        texts: list[Completion] = []
        for batch in _groups(rows, batch_size):
            for row, text in zip(batch, last(_sampled(model, batch, batch_size))[1], strict=True):
                texts.append(text)
                if len(texts) == row.decoding.n:
                    yield texts
                    texts = []

    runs = itertools.groupby(requests, key=lambda request: request.decoding.beams)
    return (texts for beams, run in runs for texts in (searched if beams > 1 else sampled)(run))


def _sampled(
    model: TextModel, requests: list[_Request], batch_size: int, streamed: bool = False
) -> Iterator[tuple[list[str], list[Completion]]]:
    """Each row's new text, and its whole text so far, every few tokens."""
    texts = [TextStream(model.tokenizer, r.ids, r.spaced, r.decoding.stop) for r in requests]
    prompts, _, settings, draws = zip(*_filled(requests, batch_size), strict=True)
    quick, (ends, banned) = for_generation(model.model), ends_and_banned(model)
    watched = streamed or any(own.stop for own in settings)
    for latest in sample_gradually(quick, prompts, settings, ends, banned, None, draws, watched):
        pieces, results, over = [], [], True
        for text, row, own in zip(texts, latest, settings, strict=False):
            final = row.ended or len(row.tokens) == own.max_tokens
            pieces.append(text.add(row.tokens[text.tokens :].tolist(), final))
            require(text.stopped or math.isfinite(row.logprob), DEAD_END)
            results.append(_completion(text, row.ended))
            over &= final or text.stopped
        yield pieces, results
        if over:
            return


def _searched(
    model: TextModel, requests: list[_Request], batch_size: int
) -> Iterator[list[Completion]]:
    require(not hasattr(model.model, "speculate"), "Beam search takes no draft. Leave one out.")
    prompts, _, settings, _ = zip(*_filled(requests, batch_size), strict=True)
    found = beam_search(for_generation(model.model), prompts, settings, *ends_and_banned(model))
    for (ids, spaced, decoding, _), beams in zip(requests, found, strict=False):
        results = []
        for beam in beams[: decoding.n]:
            text = TextStream(model.tokenizer, ids, spaced, decoding.stop)
            text.add(beam.tokens.tolist(), final=True)
            results.append(_completion(text, beam.ended, beam.score))
        yield results


def _completion(text: TextStream, ended: bool, score: float | None = None) -> Completion:
    finish = "stop" if text.stopped else "end" if ended else "length"
    return Completion(text.text, text.tokens, finish, score)


def ends_and_banned(model: TextModel) -> tuple[list[int], list[int]]:
    """The tokens that end a text, and those that it never holds."""
    tokenizer = model.tokenizer
    if tokenizer.kind == "imported":
        return list(tokenizer.stop_ids), []
    if model.split == "lines":
        return list(tokenizer.stop_ids), [tokenizer.bos_id]
    return [], [tokenizer.bos_id, tokenizer.eos_id]  # Running text taught it neither.


def _filled(requests: list[_Request], batch_size: int) -> list[_Request]:
    """With spare rows, so that few sizes of batch are ever compiled."""
    spare = bucket_rows(len(requests), batch_size) - len(requests)
    return requests + [requests[0]._replace(ids=np.zeros(0, np.int32))] * spare


def _groups(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while group := list(itertools.islice(items, size)):
        yield group
