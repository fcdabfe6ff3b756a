"""What a reader gives for a question and its passages, and how a model that writes text reads."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lm.errors import require
from lm.inference.decoding.generation import generate
from lm.inference.sliding import longest_prompt
from lm.inference.text_model import TextModel
from lm.metrics.answers import answer_words
from lm.text.chat import for_chat
from lm.text.plain import split_terms

NO_ANSWER = "unanswerable"
MAX_TOKENS = 64  # Of a written answer.
CHAT_PROMPT = "{context}\n\nAnswer this question briefly, from the text above: {question}"
CHAT_ABSTAINING = f'{CHAT_PROMPT}\nIf the text does not say, reply "{NO_ANSWER}".'

_FIELD = re.compile(r"\{(question|context)\}")
_REFUSAL = re.compile(f"{NO_ANSWER}|text does not (say|mention|tell)")  # Or the prompt's words.
_BOUNDARY = re.compile(r"\s+|[\u3001\u3002\uff0c]")

_log = logging.getLogger(__name__)


class Query(NamedTuple):
    question: str
    passages: Sequence[str]  # Best first.
    place: str = "The question"  # For messages.
    titles: Sequence[str] = ()  # Of the passages. A model that writes its answer reads them too.


class Found(NamedTuple):
    answer: str = ""  # Empty if there is none.
    passages: Sequence[int] = ()  # Those that it came from.
    score: float | None = None  # These three are an extractor's: the span's probability,
    start: int | None = None  # and its characters in that passage.
    end: int | None = None


def write_answers(
    queries: Sequence[Query],
    prompt: str,
    fits: Callable[[str], bool],
    write: Callable[[list[str]], Sequence[str]],
) -> list[Found]:
    """`write` answers prompts, each with as many of its passages as `fits` allows."""
    require(
        set(_FIELD.findall(prompt)) == {"question", "context"},
        "The prompt must hold both {question} and {context}.",
    )
    fitted = {
        index: _fitted(query, prompt, fits)
        for index, query in enumerate(queries)
        if query.question.strip() and "".join(query.passages).strip()
    }
    results = [Found()] * len(queries)
    for index, text in zip(fitted, write([p for p, _ in fitted.values()]), strict=True):
        if text.strip() and not _REFUSAL.match(" ".join(answer_words(text))):
            results[index] = Found(text.strip(), range(fitted[index][1]))
    return results


def answer_in_chat(
    model: TextModel,
    queries: Sequence[Query],
    abstain: bool = True,
    prompt: str = "",
    max_tokens: int = MAX_TOKENS,
) -> list[Found]:
    """Greedily. A model with no chat template continues the prompt, to the end of the line."""
    chats, context = bool(model.tokenizer.chat_template), longest_prompt(model.model)
    if chats:
        model = dataclasses.replace(model, tokenizer=for_chat(model.tokenizer))
    prompt = prompt or (CHAT_ABSTAINING if abstain else CHAT_PROMPT) + (
        "" if chats else "\nAnswer:"
    )

    def encoded(text: str) -> np.ndarray:
        turns = [{"role": "user", "content": text}]
        return model.tokenizer.chat(turns) if chats else model.tokenizer.prompt(text)

    def fits(text: str) -> bool:
        return not context or len(encoded(text)) <= context - min(max_tokens, context // 2)

    def write(prompts: list[str]) -> list[str]:
        ids, stop = list(map(encoded, prompts)), [] if chats else ["\n"]
        return generate(model, ids, max_tokens, temperature=0, stop=stop) if ids else []

    return write_answers(queries, prompt, fits, write)


def _fitted(query: Query, prompt: str, fits: Callable[[str], bool]) -> tuple[str, int]:
    """The prompt, and how many passages it holds. If even the first is too long, it has a part."""

    def filled(passages: Sequence[str]) -> str:
        pairs = zip(itertools.chain(query.titles, itertools.repeat("")), passages, strict=False)
        context = "\n\n".join(f"{title}: {text}" if title else text for title, text in pairs)
        fields = {"question": query.question, "context": context}
        return _FIELD.sub(lambda field: fields[field[1]], prompt)

    count = 0
    while count < len(query.passages) and fits(filled(query.passages[: count + 1])):
        count += 1
    if count:
        return filled(query.passages[:count]), count
    text = query.passages[0]
    size = len(text)
    while size and not fits(filled([text[:size]])):
        size = size * 3 // 4
    while size and not fits(filled([part := _nearest_part(text, query.question, size)])):
        size = size * 3 // 4
    require(size, f"{query.place} leaves the model no room for a passage. Shorten the question.")
    _log.warning(
        "%s: its passage is too long for the model, which reads the %d characters that share most "
        "with the question.",
        *(query.place, len(part)),
    )
    return filled([part]), 1


def _nearest_part(text: str, question: str, size: int) -> str:
    """At most `size` characters, where the question's rarer words are, and best in their middle."""
    wanted, counts = set(split_terms(question)), collections.Counter(split_terms(text))

    def part_at(start: int) -> str:
        gap = _BOUNDARY.search(text, start, start + size // 8) if start else None
        return text[gap.end() if gap else start : start + size]

    def shared(part: str) -> float:
        return sum(1 / max(counts[term], 1) for term in sorted(wanted & set(split_terms(part))))

    starts = [*range(0, len(text) - size, max(size // 4, 1)), len(text) - size]
    return max(map(part_at, starts), key=lambda p: (shared(p), shared(p[size // 4 : -size // 4])))
