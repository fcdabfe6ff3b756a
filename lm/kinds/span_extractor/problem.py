"""Learning to point at a question's answer in its context, or to say that there is none."""

import dataclasses
import logging
from typing import Any, ClassVar

import numpy as np

from lm.config import build
from lm.data import ExampleBatches
from lm.data.answers import QAExamples, read_qa
from lm.data.batches.answers import SpanBatch, Window, Windowing
from lm.errors import require
from lm.kinds.span_extractor.model import LONGEST_ANSWER, SpanExtractor, windowing
from lm.kinds.span_extractor.model import WINDOW as USUAL_WINDOW
from lm.models import Headed, SpanHead
from lm.problem import split
from lm.problem.bodies import head_for, start_body
from lm.problem.corpora import RUNNING_TEXT, TARGETS, located, require_data
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.words import SHORTEST_EPOCH
from lm.saved.stored import Contents, Stored

SUMMARY_WORK = 4e12  # The most characters times parameters that a run's closing figures read.
_HIDDEN_LAYER = ("activation", "hidden_bias", "hidden_norm", "norm_bias", "norm_epsilon")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SpanExtraction(Problem):
    """A window that lacks the answer learns to point at its first token.

    Its fact `answering` holds a `SpanExtractor`'s `window`, `longest_answer` and `abstains`.
    """

    metrics: ClassVar = SpanExtractor.metrics

    question_field: str = ""  # `data.text_field` is the context's, and `label_field` the answers'.
    shapes: int = 2  # Of the batches. More of them pad less, and take longer to compile.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        head = head_for(origin, origin.made_by(self))
        if origin.made_by(self):
            return {"head": head}
        # Where a family's classifiers have a normalised hidden layer, so do its extractors.
        hidden = {f"head.{key}": head[key] for key in _HIDDEN_LAYER if head.hidden_norm}
        return {"head.marks_matches": False} | hidden

    def read(self, setup: Setup) -> Splits[QAExamples]:
        data = setup.data
        setup.refuse("A span extractor", *TARGETS, *RUNNING_TEXT, "tokenizer.sampling")
        require_data(data, "questions")
        fields = self.question_field, data.text_field, data.label_field
        train = read_qa(located(data.train), *fields)
        require(
            any(row.answers for row in train.rows),
            f"No question of {train.name} has an answer. Check it, or set data.label_field.",
        )
        return split(setup, train, read_qa(located(data.valid), *fields) if data.valid else None)

    def plan(self, setup: Setup, data: Splits[QAExamples], start: Start) -> Plan:
        texts = list(dict.fromkeys(text for row in data.train.rows for text in row[:2]))
        tokenizer, body, weights = start_body(setup, start, texts)
        tokenizer.count_unknown(texts, f"the texts of {data.train.name}")
        network, size = _headed(body, setup.head), min(setup.data.context, body.context)
        cutter = windowing(network, tokenizer)
        train, valid = (_labelled(part, cutter, size) for part in (data.train, data.valid))
        batches, checks = (self._batches(setup, cutter, *part) for part in (train, valid))
        answering = {
            "window": size,
            "longest_answer": max(int(np.diff(train[1]).max()) + 1, LONGEST_ANSWER),
            "abstains": not all(row.answers for row in data.train.rows),
        }
        params = start.origin.params_for(self) if start.origin else weights and {"body": weights}
        task, epoch = build(setup.task, model=network), max(len(batches), SHORTEST_EPOCH)
        return Plan(task, batches, checks, epoch, tokenizer, {"answering": answering}, params)

    def load(self, stored: Stored) -> SpanExtractor:
        assert stored.tokenizer is not None
        data = stored.config["data"]
        return SpanExtractor(
            _headed(stored.network(), stored.config["head"]),
            *(stored.device_params(), stored.tokenizer, stored.parameters, stored.name),
            qa_fields=(self.question_field, data["text_field"], data["label_field"]),
            **{"window": stored.context_within(USUAL_WINDOW)} | stored.facts.get("answering", {}),
        )

    def summary(self, model: SpanExtractor, data: Splits[QAExamples]) -> Summary:
        sizes = np.cumsum([len(row.context) for row in data.valid.rows])
        count = max(np.sum(sizes * model.parameters <= SUMMARY_WORK), 1)
        scores = model.evaluate(data.valid.select(np.arange(count) * len(sizes) // count))
        return Summary(
            f"on {count:,} of the {len(sizes):,} validation questions",
            {"parameters": model.parameters, **vars(scores)},
            "answer --question=TEXT --context=TEXT",
        )

    def measure(self, model: SpanExtractor, data: Any, valid_bytes: int) -> Measurement:
        return Measurement(vars(model.evaluate(data.valid)), answers=len(data.valid))

    def _batches(
        self, setup: Setup, cutter: Windowing, windows: list[Window], targets: np.ndarray
    ) -> ExampleBatches:
        def collate(indices: np.ndarray, length: int) -> SpanBatch:
            batch = cutter.batch([windows[i] if i >= 0 else None for i in indices], length)
            return batch._replace(targets=np.where(indices[:, None] >= 0, targets[indices], -1))

        lengths = np.array([len(window.tokens) for window in windows])
        shapes = min(self.shapes, max(len(windows) // (10 * setup.batch_size), 1))
        return ExampleBatches(lengths, collate, setup.batch_size, seed=setup.seed, shapes=shapes)


def contents(model: SpanExtractor) -> Contents:
    question_field, text_field, label_field = model.qa_fields
    data = {"text_field": text_field, "label_field": label_field}
    answering = {name: getattr(model, name) for name in ("window", "longest_answer", "abstains")}
    shared = Contents(
        SpanExtraction(question_field), model.tokenizer, data, {"answering": answering}
    )
    return shared.with_head(model.network, model.params)


def _headed(body: Any, head: Any) -> Headed:
    built = head and build(head)
    require(isinstance(built, SpanHead), "A span extractor's head is lm.models.SpanHead.")
    return Headed(body, built)


def _labelled(data: QAExamples, cutter: Windowing, size: int) -> tuple[list[Window], np.ndarray]:
    """All the windows and `[N, 2]`: where each has the answer's first and last token, or zeros."""
    windows, targets, lost = [], [], []
    for row in data.rows:
        own = cutter.windows(row.question, row.context, size, row.place)
        starts, ends = cutter.locate(row.context).spans.T
        low, high = row.span() or (0, 0)
        inside = np.flatnonzero((starts < high) & (ends > low) & (ends > starts))
        found = [(0, 0)] * len(own)
        for index, window in enumerate(own if len(inside) else ()):
            first, last = inside[[0, -1]] - window.skipped
            if first >= 0 and last < len(window.spans):
                found[index] = window.first + first, window.first + last
        if row.answers and not np.any(found):
            lost.append(row.place)
        else:
            windows += own
            targets += found
    if lost:
        finding = f"{lost[0]}: no window of {size} tokens holds the whole answer"
        require(np.any(targets), f"{finding}, nor any other's. Raise data.context.")
        _log.warning("%s. %d such are left out. Raise data.context.", finding, len(lost))
    return windows, np.array(targets, np.int32)
