"""A trained span extractor: the best span of any number of passages, of any length."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from scipy.special import logsumexp

from lm.data.answers import QAExamples, read_qa
from lm.data.batches.answers import Window, Windowing
from lm.data.batches.buckets import tight_batches
from lm.data.formats.files import Source
from lm.errors import require
from lm.inference.answering import Found, Query
from lm.metrics.answers import AnswerScores, score_answers
from lm.models import Headed
from lm.models.running import compiled
from lm.readable import brief
from lm.text import Tokenizer

WINDOW, LONGEST_ANSWER = 384, 30  # In tokens, as BERT and its heirs were tuned on SQuAD.
BATCH_TOKENS = 1024

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class SpanExtractor:
    kind: ClassVar[str] = "span_extractor"
    metrics: ClassVar = {"f1": "higher", "exact_match": "higher"}
    __repr__ = brief

    network: Headed
    params: Any
    tokenizer: Tokenizer
    parameters: int = 0
    name: str = "the extractor"
    qa_fields: tuple[str, str, str] = ("", "", "")  # Of the question, context and answers.
    window: int = WINDOW
    longest_answer: int = LONGEST_ANSWER
    abstains: bool = False  # Whether it learned from questions that have no answer.

    def predict(self, inputs: Iterable[Sequence[str]], **settings: Any) -> list[Found]:
        """Each input is a question and its context. The settings are those of `answer`."""
        pairs = list(inputs)
        require(
            all(isinstance(pair, list | tuple) and len(pair) > 1 for pair in pairs),
            "Give a list of pairs, as in [(question, context)].",
        )
        return self.answer([Query(pair[0], [pair[1]]) for pair in pairs], **settings)

    def answer(
        self, queries: Sequence[Query], abstain: bool | None = None, max_tokens: int = 0
    ) -> list[Found]:
        """The span whose two logits have the highest sum, in any window of any passage.

        If it may `abstain`, there is none unless that sum beats the first token's in some window.
        """
        require(max_tokens >= 0, f"max_tokens must be at least 1, not {max_tokens}.")
        owned = [
            (index, passage, window)
            for index, query in enumerate(queries)
            for passage, window in self._windows(query)
        ]
        results, ranks = [Found()] * len(queries), [(-np.inf, 0)] * len(queries)
        nulls = np.full(len(queries), np.inf)
        for number, logits in self._logits([window for *_, window in owned]):
            index, passage, window = owned[number]
            own = logits[window.first : window.first + len(window.spans)]
            own = np.where(window.filled[:, None], own, -np.inf)
            first, last, total = best_span(own, max_tokens or self.longest_answer)
            nulls[index] = min(nulls[index], logits[0].sum())
            if (total, -number) > ranks[index]:  # Of equals, the earlier wins.
                start, end = int(window.spans[first, 0]), int(window.spans[last, 1])
                score = float(np.exp(total - logsumexp([logits[0], *own], 0).sum()))
                text = queries[index].passages[passage][start:end]
                results[index] = Found(text, [passage], score, start, end)
                ranks[index] = total, -number
        may = self.abstains if abstain is None else abstain
        each = zip(results, ranks, nulls, strict=True)
        return [Found() if may and null > rank[0] else found for found, rank, null in each]

    def evaluate(
        self,
        data: QAExamples | Source,
        question_field: str = "",
        text_field: str = "",
        label_field: str = "",
        abstain: bool | None = None,
        max_tokens: int = 0,
    ) -> AnswerScores:
        """Unset fields are those of training."""
        if not isinstance(data, QAExamples):
            asked = zip((question_field, text_field, label_field), self.qa_fields, strict=True)
            data = read_qa(data, *(given or usual for given, usual in asked))
        references = [row.answers or () for row in data.rows]
        if abstain is None and not self.abstains and not all(references):
            _log.warning(
                "%s has questions with no answer, and %s is not known to have learned from such, "
                "so it answers all. If it did, pass --abstain.",
                *(data.name, self.name),
            )
        contexts = dict.fromkeys(row.context for row in data.rows)
        self.tokenizer.count_unknown(contexts, f"the contexts of {data.name}")
        queries = [Query(row.question, [row.context], row.place) for row in data.rows]
        answers = [found.answer for found in self.answer(queries, abstain, max_tokens)]
        return score_answers(answers, references, data.digest)

    def _windows(self, query: Query) -> Iterator[tuple[int, Window]]:
        """With each one's passage. A long question gets wider windows, if the network has room."""
        least = self._windowing.least_size(query.question)
        size = min(max(self.window, least), self.network.body.context)
        for index, passage in enumerate(query.passages if query.question.strip() else ()):
            windows = self._windowing.windows(query.question, passage, size, query.place)
            yield from ((index, window) for window in windows if window.filled.any())

    def _logits(self, windows: Sequence[Window]) -> Iterator[tuple[int, np.ndarray]]:
        """Each window's number and `[T, 2]`, the longest first."""
        lengths = [len(window.tokens) for window in windows]
        for indices, rows, width in tight_batches(lengths, BATCH_TOKENS):
            chosen = [*(windows[i] for i in indices), *itertools.repeat(None, rows - len(indices))]
            batch = self._windowing.batch(chosen, min(width, self.network.body.context))
            logits = self._apply(self.params, batch.tokens, batch.positions, **batch.inputs)
            yield from zip(indices, np.asarray(logits, np.float64), strict=False)

    @functools.cached_property
    def _windowing(self) -> Windowing:
        return windowing(self.network, self.tokenizer)

    @functools.cached_property
    def _apply(self) -> Callable[..., jax.Array]:
        return compiled(self.network)


def windowing(network: Headed, tokenizer: Tokenizer) -> Windowing:
    segments = getattr(network.body, "segments", 0)
    if network.head.marks_matches:
        require(segments >= 3, "head.marks_matches needs model.segments=3. Set that, or unset it.")
        return Windowing(tokenizer, 3)
    return Windowing(tokenizer, min(segments, 1 + tokenizer.pair_frame.is_marked))


def best_span(logits: np.ndarray, longest: int) -> tuple[int, int, float]:
    """Of `[T, 2]`: the first and last of at most `longest` tokens, and their logits' sum."""
    longest = min(longest, len(logits))
    ends = np.append(logits[:, 1], np.full(longest - 1, -np.inf))
    totals = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)
    first, more = divmod(int(totals.argmax()), longest)
    return first, first + more, float(totals[first, more])
