"""A span extractor's scores, its answers, and the questions that it gets most wrong."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from lm.inference.answering import Found, Query
from lm.metrics.answers import match
from lm.problem.answers import Reader, define_reading, print_answers, reading_settings
from lm.problem.panels import Inspected, affordable_rows
from lm.problem.show import compare as compare
from lm.readable import excerpt
from lm.ui.flags import given
from lm.ui.output import print_scores
from lm.ui.panels import Listing, Panel

if TYPE_CHECKING:
    from lm.kinds.span_extractor.model import SpanExtractor

FLAG_GROUP = "For a span extractor"
LOSS_PER_TOKEN = False
_WORST = 10

define_eval = define_compare = define_predict = define_reading


def answer(
    model: "SpanExtractor",
    queries: Sequence[Query],
    abstain: bool | None = None,
    max_tokens: int = 0,
) -> list[Found]:
    return model.answer(queries, abstain, max_tokens)


def run_eval(model: "SpanExtractor", flags: FlagValues) -> None:
    fields = given(flags, ["question_field", "text_field", "label_field"])
    scores = model.evaluate(flags.data, **fields, **reading_settings(flags))
    print_scores({"parameters": model.parameters, **vars(scores)}, flags.json)


def run_predict(model: "SpanExtractor", flags: FlagValues) -> None:
    print_answers(Reader(model, answer, reading_settings(flags)), flags)


def wrong_answers(run: Inspected) -> Iterator[Panel]:
    if run.data is None:
        return
    valid = run.data.valid
    rows = valid.select(affordable_rows(run, [len(row.context) for row in valid.rows])).rows
    pairs = zip(rows, run.model.predict(rows), strict=True)
    wrong = [(row, found) for row, found in pairs if not match(found.answer, row.answers)[1]]
    listed = [
        [
            excerpt(text) or "(none)"
            for text in (row.question, " | ".join(row.answers), found.answer)
        ]
        for row, found in sorted(wrong, key=lambda pair: -(pair[1].score or 0))[:_WORST]
    ]
    if listed:
        caption = (
            f"The most confident of {len(wrong):,} with an F1 of 0, in {len(rows):,} questions."
        )
        yield Listing("Worst errors", caption, ("question", "answers", "predicted"), listed)


PANELS = [wrong_answers]
