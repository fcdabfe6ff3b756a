"""Ranks language models on one text, as far as their figures can be compared."""

import collections
import dataclasses
import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lm.data import Corpus
from lm.data.chats import holds_chats, read_chats
from lm.data.formats.files import Source
from lm.errors import require, require_choice
from lm.inference import TextModel
from lm.inference.scoring import Evaluation, score_documents, summarize
from lm.inference.text_model import common_corpus
from lm.metrics.intervals import CONFIDENCE, FEWEST_UNITS, Comparison, Ranked, rank, resample_ratios
from lm.problem.show import ranked_by
from lm.text import Tokenizer
from lm.text.tokenizer import UNK, prepare, vocabulary_difference

NEGLIGIBLE = 1e-4  # Losses per byte, as from one stray character, that do not bar a ranking.

_log = logging.getLogger(__name__)

_SPACE = " \t\n\r\f\v"
_GAP = re.compile(f"[{_SPACE}]+")

MOST_UNITS = 100
FEWEST_DOCUMENTS = 20
SHORTEST_BLOCK = 100  # Characters.

_END_OF_WORD = re.compile(r"(?<=\S) ")  # None of our tokenizers has a token that spans one.


@dataclasses.dataclass(frozen=True)
class InformationLoss:
    """What a tokenizer leaves out of a text, and so what its model never has to predict."""

    unknown: int  # Tokens that are not spelt out. A literal `<unk>` in the text loses nothing.
    capitals: int  # Characters that lowercasing changes.
    gaps: int  # Runs of white space that cannot be told from the usual one.
    kept: str  # A hash of the text that is left.

    @property
    def total(self) -> int:
        return self.unknown + self.capitals + self.gaps

    def __str__(self) -> str:
        counts = {
            "the spelling of {:,} unknown tokens": self.unknown,
            "the case of {:,} letters": self.capitals,
            "{:,} line breaks or other runs of white space": self.gaps,
        }
        return " and ".join(text.format(count) for text, count in counts.items() if count)


@dataclasses.dataclass(frozen=True)
class _Entry:
    model: TextModel
    evaluation: Evaluation
    lost: InformationLoss
    losses: np.ndarray  # [N]: nats in each unit.
    tokens: np.ndarray  # [N]

    @property
    def is_lossless(self) -> bool:
        return self.lost.total <= NEGLIGIBLE * self.evaluation.bytes

    def shares_vocabulary(self, other: "_Entry") -> bool:
        return not vocabulary_difference(self.model.tokenizer, other.model.tokenizer)

    def comparable(self, other: "_Entry") -> bool:
        if self.is_lossless or other.is_lossless:
            return self.is_lossless and other.is_lossless
        if self.lost.unknown or other.lost.unknown:
            return self.shares_vocabulary(other)
        return self.lost.kept == other.lost.kept


def compare(
    models: Sequence[TextModel],
    data: Corpus | Source,
    seed: int = 0,
    split: str | None = None,
    text_field: str | None = None,
    stride: int = 0,
    metric: str | None = None,
    **others: Any,
) -> Comparison:
    require(not others, f"{', '.join(others)} does not apply to a language model. Leave it out.")
    if preferences := models[0].preferences(data, text_field):
        scores = [model.evaluate(preferences, split, stride=stride) for model in models]
        metrics = {"accuracy": "higher", "accuracy_norm": "higher"}
        return ranked_by(metrics, models, scores, data, seed, metric)
    if not isinstance(data, Corpus) and holds_chats(data, text_field or "", over_text=False):
        for model in models[1:]:
            unlike = vocabulary_difference(models[0].tokenizer, model.tokenizer)
            require(not unlike, f"Chats compare models of one vocabulary ({unlike}). Use lm eval.")
        chats = read_chats(data, text_field or "")
        scores = [model.evaluate(chats, split, stride=stride) for model in models]
        return ranked_by({"perplexity": "lower"}, models, scores, data, seed, metric)
    require_choice("metric", metric or "perplexity", models[0].metrics)
    corpus = common_corpus(models, data, split, text_field)
    entries = [_score(model, corpus, stride) for model in models]
    is_shared = all(map(entries[0].shares_vocabulary, entries))
    require(
        is_shared or metric != "perplexity",
        "The models have different tokenizers, so their perplexities do not compare. Set "
        "metric=bits_per_byte.",
    )
    if is_shared and metric != "bits_per_byte":
        measure, sizes = "perplexity", entries[0].tokens
    else:
        measure, sizes = "bits_per_byte", _unit_bytes(corpus)
    groups = _group(entries)
    ranking = [
        ranked
        for number, group in enumerate(groups, 1)
        for ranked in _rank(group, number, measure, sizes, seed)
    ]
    notes = tuple(_notes(groups, corpus, is_shared, len(sizes)))
    return Comparison(
        measure,
        corpus.split,
        CONFIDENCE,
        len(sizes),
        unit_name(corpus),
        tuple(ranking),
        notes,
        ("oov",),
    )


def _score(model: TextModel, corpus: Corpus, stride: int) -> _Entry:
    tokenizer = model.tokenizer
    tokens = unit_sizes(corpus, lambda text: len(tokenizer.encode(text)), corpus.split == "lines")
    _log.info("Scoring %s.", model.name)
    scored = list(score_documents(model, model.documents(corpus), stride))
    logprobs = np.concatenate([document.logprobs for document in scored])
    losses = [-unit.sum() for unit in np.split(logprobs, np.cumsum(tokens[:-1]).astype(int))]
    evaluation = summarize(model, corpus, scored)
    return _Entry(model, evaluation, information_lost(tokenizer, corpus), np.array(losses), tokens)


def _unit_bytes(corpus: Corpus) -> np.ndarray:
    text = sum(len(chunk.text.encode()) for chunk in corpus.chunks())
    line_end = (corpus.summary.bytes - text) / corpus.summary.documents  # A record has none.
    return unit_sizes(corpus, lambda text: len(text.encode()), line_end)


def _group(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Sets of comparable models, each with its best first. Those that pay in full lead."""
    groups: list[list[_Entry]] = []
    for entry in sorted(entries, key=lambda entry: not entry.is_lossless):
        if group := next((group for group in groups if entry.comparable(group[0])), None):
            group.append(entry)
        else:
            groups.append([entry])
    return [sorted(group, key=lambda entry: entry.evaluation.nll) for group in groups]


def _rank(
    group: Sequence[_Entry], number: int, measure: str, sizes: np.ndarray, seed: int
) -> tuple[Ranked, ...]:
    with np.errstate(all="ignore"):  # An infinite loss gets no interval.
        rates = resample_ratios(np.stack([entry.losses for entry in group]), sizes, seed=seed)
        resampled = np.exp(rates) if measure == "perplexity" else rates / math.log(2)
    models, evaluations = [e.model for e in group], [e.evaluation for e in group]
    return rank(models, evaluations, measure, "lower", resampled, len(sizes), number)


def _notes(
    groups: Sequence[Sequence[_Entry]], corpus: Corpus, is_shared: bool, units: int
) -> Iterator[str]:
    entries = [entry for group in groups for entry in group]
    if not is_shared:
        yield (
            "The models have different tokenizers, so their perplexities per token are not "
            "comparable. The measure is bits per byte."
        )
    if len(groups) > 1:
        yield (
            "The models do not all pay for the same text, so no measure is valid for all of them. "
            "They are ranked only within a group."
        )
    if strangers := [entry.model.name for entry in entries if entry.model.split != corpus.split]:
        other = "lines" if corpus.split == "file" else "file"
        yield (
            f"All are scored with --split={corpus.split}. That handicaps those made for "
            f"--split={other}: {', '.join(strangers)}."
        )
    by_loss: dict[str, list[str]] = {}
    for entry in entries:
        if entry.lost.total:
            effect = "too little to matter" if entry.is_lossless else "which flatters the figures"
            by_loss.setdefault(f"{entry.lost}, {effect}", []).append(entry.model.name)
    for loss, names in by_loss.items():
        yield f"{', '.join(names)}: nothing is paid for {loss}."
    for entry in entries:
        if impossible := entry.evaluation.zero_probability:
            yield f"{entry.model.name}: {impossible}"
    if units < FEWEST_UNITS:
        yield "The text is too short for intervals."


def information_lost(tokenizer: Tokenizer, corpus: Corpus) -> InformationLoss:
    unknown = capitals = gaps = 0
    kept, parts = hashlib.sha256(), []
    margins: collections.Counter[tuple[str, str]] = collections.Counter()
    for chunk in corpus.chunks():
        text = prepare(chunk.text, tokenizer.lowercase)
        if tokenizer.lowercase:
            capitals += sum(character != character.lower() for character in chunk.text)
        if tokenizer.unk_id is not None:
            unknown += int((tokenizer.encode(chunk.text) == tokenizer.unk_id).sum())
        if tokenizer.kind == "words":
            unknown -= _GAP.split(text).count(UNK)
        parts.append(text)
        if not chunk.last:
            continue
        document, parts = "".join(parts), []
        if tokenizer.kind in ("words", "terms"):
            before, inner, after = document.partition(document.strip(_SPACE))
            margins[before, after] += 1
            gaps += sum(gap[0] != " " for gap in _GAP.finditer(inner))
            document = _GAP.sub(" ", inner)
        kept.update(document.encode() + b"\xff")
    # A margin that every line has, as in the Penn Treebank, tells nothing.
    gaps += margins.total() - max(margins.values(), default=0)
    return InformationLoss(unknown, capitals, gaps, kept.hexdigest())


def unit_name(corpus: Corpus) -> str:
    """What the bootstrap draws. Neighbouring sentences share a topic, so drawing them one by one
    would give intervals that are too narrow. No tokenizer has a say in where units end.
    """
    documents = corpus.summary.documents
    if documents < FEWEST_DOCUMENTS:
        return "blocks of text"
    return "documents" if documents <= MOST_UNITS else "runs of documents"


def unit_sizes(corpus: Corpus, size: Callable[[str], int], end: float) -> np.ndarray:
    """`[N]`: each unit's size, if a text counts as `size(text)` and a document's end as `end`.

    Where text has no spaces a cut may fall inside a token, which then goes to one side whole.
    """
    few = corpus.summary.documents < FEWEST_DOCUMENTS
    ends = _block_ends(corpus, size, end) if few else _run_ends(corpus, size, end)
    return np.diff(np.maximum.accumulate(ends), prepend=0)


def _run_ends(corpus: Corpus, size: Callable[[str], int], end: float) -> list[float]:
    documents = corpus.summary.documents
    ends, total, number = [0.0] * min(documents, MOST_UNITS), 0.0, 0
    for text, _, last in corpus.chunks():
        total += size(text) + last * end
        ends[number * len(ends) // documents] = total
        number += last
    return ends


def _block_ends(corpus: Corpus, size: Callable[[str], int], end: float) -> list[float]:
    characters = corpus.summary.characters
    blocks = min(max(characters // SHORTEST_BLOCK, 1), MOST_UNITS)
    cuts = np.arange(1, blocks) * characters // blocks
    ends, total, offset = [], 0.0, 0
    for text, _, last in corpus.chunks():
        whole = size(text)
        for cut in cuts[(offset <= cuts) & (cuts < offset + len(text))] - offset:
            gap = _END_OF_WORD.search(text, cut, cut + SHORTEST_BLOCK // 2)
            ends.append(total + min(size(text[: gap.start() if gap else cut]), whole))
        total, offset = total + whole + last * end, offset + len(text)
    return [*ends, total]
