"""Answering questions with any kind of reader, from their own contexts or from an index.

A kind reads if its `show.py` has `answer(model, queries, **settings) -> list[Found]`.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from absl.flags import FlagValues

from lm.data.answers import ANSWERS, CONTEXT, QUESTION, QAExample, stream_qa
from lm.inference.answering import Found, Query
from lm.metrics.answers import score_answers
from lm.problem.show import require_settings
from lm.ui.flags import define, define_label_field, given
from lm.ui.output import arriving_batches, print_json, print_text

TOP = 5
_QUESTIONS_AT_ONCE = 1024

_log = logging.getLogger(__name__)


class Answer(NamedTuple):
    answer: str  # Empty if none was found.
    sources: list[dict[str, Any]]  # The passages that it came from: hits, or the given context.
    score: float | None = None  # These three are an extractor's: the span's probability,
    start: int | None = None  # and its characters in the source's `text`.
    end: int | None = None


@dataclasses.dataclass(frozen=True)
class Reader:
    model: Any
    read: Callable[..., list[Found]]  # Its kind's `answer`.
    settings: Mapping[str, Any]
    retriever: Any = None
    top: int = TOP

    def answers(self, rows: Sequence[QAExample]) -> list[Answer]:
        require_settings(self.read, self.model, self.settings)
        if self.retriever is not None:
            hits = self.retriever.search([row.question for row in rows], self.top, passages=True)
            sources = [[{"source": hit.source} | hit._asdict() for hit in own] for own in hits]
        else:
            sources = [[{"source": "context", "text": row.context}] for row in rows]
        queries = [
            Query(
                row.question, [s["text"] for s in own], row.place, [s.get("title", "") for s in own]
            )
            for row, own in zip(rows, sources, strict=True)
        ]
        return [
            Answer(found.answer, [own[index] for index in found.passages], *found[2:])
            for found, own in zip(
                self.read(self.model, queries, **self.settings), sources, strict=True
            )
        ]


def define_reading(flags: FlagValues) -> None:
    define(flags, "question_field", str, "The field of each record that holds its question.")
    define_label_field(flags)
    text = "Whether it may give no answer. Default: as in training, or yes for a chat model."
    define(flags, "abstain", bool, text)
    define(flags, "max_tokens", int, "The most tokens in an answer.", lower_bound=1)


def reading_settings(flags: FlagValues) -> dict[str, Any]:
    return given(flags, ["abstain", "max_tokens"])


def print_answers(reader: Reader, flags: FlagValues) -> None:
    """A line for each question of `--input`. If the file has the right answers, it scores them."""
    asked = flags.question_field, flags.text_field, flags.label_field
    usual = getattr(reader.model, "qa_fields", ("", "", ""))
    question, context, answers = (
        role.given(*names)
        for role, *names in zip((QUESTION, CONTEXT, ANSWERS), asked, usual, strict=True)
    )
    if reader.retriever:  # A file of queries may call them texts.
        question = question._replace(names=(*question.names, "text"))
        context = context.optional()._replace(names=())
    rows, scored = stream_qa(flags.input, question, context, answers.optional()), []
    for batch in arriving_batches(rows, flags.input, _QUESTIONS_AT_ONCE):
        for row, found in zip(batch, reader.answers(batch), strict=True):
            scored += [] if row.answers is None else [(found.answer, row.answers)]
            if flags.json:
                print_json(as_json(row, found))
            else:
                names = dict.fromkeys(s["source"] for s in found.sources if reader.retriever)
                print_text("\t".join(" ".join(text.split()) for text in (found.answer, *names)))
    if any(references for _, references in scored):
        scores = score_answers([pair[0] for pair in scored], [pair[1] for pair in scored])
        _log.info(
            "Against the file's %d answers: exact_match %.4f, f1 %.4f.",
            *(scores.examples, scores.exact_match, scores.f1),
        )


def as_json(row: QAExample, found: Answer) -> dict[str, Any]:
    fields = {"id": row.id, "question": row.question, **found._asdict()}
    return {name: value for name, value in fields.items() if value is not None}
