"""Text from any language model: for one prompt, as a stream, or for many in batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lm.errors import require
from lm.inference.decoding.beams import beam_search
from lm.inference.decoding.prompts import Encoded, Prompt, encode_prompt, ends_and_banned
from lm.inference.decoding.sampling import sample_gradually
from lm.inference.decoding.search import DEAD_END, last
from lm.inference.decoding.settings import Decoding
from lm.inference.decoding.streaming import TextStream
from lm.inference.protocol import for_generation
from lm.inference.text_model import TextModel

BATCH_SIZE = 16

T = TypeVar("T")


class Completion(NamedTuple):
    text: str  # The continuation alone.
    tokens: int  # Without the end token.
    finish: str  # "end" at an end token, "stop" at a stop string, or "length".
    score: float | None = None  # Under beam search, what it was ranked by.


def generate(
    model: TextModel,
    prompt: Prompt = "",
    max_tokens: int = Decoding.max_tokens,
    temperature: float = Decoding.temperature,
    top_k: int = Decoding.top_k,
    top_p: float = Decoding.top_p,
    seed: int = Decoding.seed,
    **settings: Any,
) -> str:
    """The continuation alone. It stops early at an end token, if the model was trained with one.

    The settings are those of `Decoding`.
    """
    decoding = Decoding(max_tokens, temperature, top_k, top_p, seed, **settings)
    return "".join(stream(model, prompt, decoding))


def stream(model: TextModel, prompt: Prompt, decoding: Decoding) -> Iterator[str]:
    """The continuation in pieces, as it is made. That of beam search comes all at once."""
    require(decoding.n == 1, f"This gives one text. For n={decoding.n}, use lm.inference.complete.")
    encoded = encode_prompt(model, prompt, decoding.long_prompt, "The prompt")
    if decoding.beams > 1:
        return (best.text for [best] in _searched(model, [encoded], decoding, 1))
    return (piece for [piece], _ in _sampled(model, [(encoded, 0)], decoding, 1) if piece)


def complete(
    model: TextModel, prompts: Iterable[Prompt], decoding: Decoding, batch_size: int = BATCH_SIZE
) -> Iterator[list[Completion]]:
    """The `decoding.n` texts of each prompt, in order. They are those that it would get alone."""
    require(batch_size >= 1, f"batch_size must be 1 or more, not {batch_size}.")
    require(not isinstance(prompts, str), "Give a list of prompts, or give one to lm.generate.")
    encoded = (
        encode_prompt(model, prompt, decoding.long_prompt, f"Prompt {number:,}")
        for number, prompt in enumerate(prompts, 1)
    )
    if decoding.beams > 1:
        return itertools.chain.from_iterable(
            _searched(model, batch, decoding, batch_size) for batch in _groups(encoded, batch_size)
        )
    rows = ((prompt, draw) for prompt in encoded for draw in range(decoding.n))
    samples = itertools.chain.from_iterable(
        last(_sampled(model, batch, decoding, batch_size))[1] for batch in _groups(rows, batch_size)
    )
    return _groups(samples, decoding.n)


def _sampled(
    model: TextModel, rows: Sequence[tuple[Encoded, int]], decoding: Decoding, batch_size: int
) -> Iterator[tuple[list[str], list[Completion]]]:
    """Each row's new text, and its whole text so far, every few tokens."""
    texts = [TextStream(model.tokenizer, *prompt, decoding.stop) for prompt, _ in rows]
    prompts = _filled([prompt for prompt, _ in rows], batch_size)
    draws = [draw for _, draw in rows] + [0] * (len(prompts) - len(rows))
    ends, banned = ends_and_banned(model)
    quick = for_generation(model.model)
    for latest in sample_gradually(quick, prompts, decoding, ends, banned, draws=draws):
        pieces, results = [], []
        for text, row in zip(texts, latest, strict=False):
            final = row.ended or len(row.tokens) == decoding.max_tokens
            pieces.append(text.add(row.tokens[text.tokens :].tolist(), final))
            require(text.stopped or math.isfinite(row.logprob), DEAD_END)
            results.append(_completion(text, row.ended))
        yield pieces, results
        if all(result.finish != "length" for result in results):
            return


def _searched(
    model: TextModel, prompts: Sequence[Encoded], decoding: Decoding, batch_size: int
) -> Iterator[list[Completion]]:
    ids = _filled(prompts, batch_size)
    found = beam_search(for_generation(model.model), ids, decoding, *ends_and_banned(model))
    for prompt, beams in zip(prompts, found, strict=False):
        results = []
        for beam in beams[: decoding.n]:
            text = TextStream(model.tokenizer, *prompt, decoding.stop)
            text.add(beam.tokens.tolist(), final=True)
            results.append(_completion(text, beam.ended, beam.score))
        yield results


def _completion(text: TextStream, ended: bool, score: float | None = None) -> Completion:
    finish = "stop" if text.stopped else "end" if ended else "length"
    return Completion(text.text, text.tokens, finish, score)


def _filled(prompts: Sequence[Encoded], batch_size: int) -> list[np.ndarray]:
    """With spare rows up to a power of two, so that few sizes of batch are ever compiled."""
    size = min(1 << (len(prompts) - 1).bit_length(), batch_size)
    return [prompt.ids for prompt in prompts] + [np.zeros(0, np.int32)] * (size - len(prompts))


def _groups(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while group := list(itertools.islice(items, size)):
        yield group
