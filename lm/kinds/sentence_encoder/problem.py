"""Sentence vectors from pairs of texts that belong together."""

import dataclasses
import logging
import math
from typing import Any, ClassVar

import numpy as np
from ml_collections import FrozenConfigDict

from lm.config import build
from lm.config.specs import from_plain
from lm.data.batches.texts import Prompts, pair_batches
from lm.data.parallel import Pair, Pairs, read_pairs
from lm.data.text_pairs import read_text_pairs
from lm.errors import require
from lm.inference.passages import SentenceEncoder
from lm.inference.vectors import unit_length
from lm.models import Headed
from lm.problem.corpora import RUNNING_TEXT, located, new_tokenizer, require_data
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import sentence_encoder, text_reader

VALID_PAIRS = 1000  # The most that a run's closing figure reads.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Contrast(Problem):
    metrics: ClassVar = {"recall_at_1": "higher"}

    too_long: str = "split"  # Or "cut": for a text that the context cannot hold.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        text_reader(origin)
        if not origin.made_by(self):
            return {"data.context": origin.context_within(setup.data.context)}
        head, context = from_plain(origin.config["head"]), origin.config["data"]["context"]
        return {"head": head, "data.context": context}

    def read(self, setup: Setup) -> Splits[Pairs]:
        data = setup.data
        require_data(data, "pairs")
        setup.refuse("A sentence encoder", *RUNNING_TEXT, "tokenizer.sampling")
        require(
            setup.microbatches == 1,
            "A pair's negatives are the rest of its batch, and microbatches would hide most of "
            "them. Set train.microbatches=1; to save memory, set model.remat or use more devices.",
        )
        require(setup.batch_size >= 2, "Negatives need a train.batch_size of 2 or more.")
        require(0 <= data.min_score <= 1, "data.min_score is a share of the scale, from 0 to 1.")
        require(not data.label_field, "Name the fields in data.text_field=FIRST,SECOND[,SCORE].")
        train = _read(data.train, data.train_targets, data)
        valid = _read(data.valid, data.valid_targets, data) if data.valid else None
        return split(setup, train, valid)

    def plan(self, setup: Setup, data: Splits[Pairs], start: Start) -> Plan:
        texts = [*data.train.sources, *data.train.targets]
        tokenizer = start.tokenizer or new_tokenizer(setup, texts)
        shape = tokenizer, setup.batch_size, setup.data.context
        reading = self.too_long, Prompts(**start.facts.get("prompts", {}))
        train = pair_batches([row[:2] for row in data.train.rows], *shape, setup.seed, *reading)
        valid = pair_batches([row[:2] for row in data.valid.rows], *shape, 0, *reading)
        body = setup.whole_row_network(tokenizer.vocab_size)
        task = build(setup.task, model=Headed(body, build(setup.head, unit_length=True)))
        params = start.origin and start.origin.params_for(self)
        return Plan(task, train, valid, len(train), tokenizer, start.facts, params)

    def load(self, stored: Stored) -> SentenceEncoder:
        model, prompts = sentence_encoder(stored, own_head=True), stored.facts.get("prompts", {})
        return dataclasses.replace(model, prompts=Prompts(**prompts), too_long=self.too_long)

    def embedder(self, stored: Stored) -> SentenceEncoder:
        return self.load(stored)

    def measure(self, model: SentenceEncoder, data: Splits[Pairs], valid_bytes: int) -> Measurement:
        figures = self.summary(model, data).figures
        return Measurement(figures, answers=figures["pairs"])

    def summary(self, model: SentenceEncoder, data: Splits[Pairs]) -> Summary:
        firsts, seconds = data.valid.sources[:VALID_PAIRS], data.valid.targets[:VALID_PAIRS]
        first = unit_length(model.embed(firsts, model.prompts.query))
        second = unit_length(model.embed(seconds, model.prompts.document))
        partners, nearest = set(zip(firsts, seconds, strict=True)), (first @ second.T).argmax(1)
        found = [(text, seconds[i]) in partners for text, i in zip(firsts, nearest, strict=True)]
        figures = {"pairs": len(found), "recall_at_1": float(np.mean(found))}
        return Summary(
            "finding each validation text's partner among all of them",
            {"parameters": model.parameters, **figures},
            "search --corpus=FILE --index=DIR --query=TEXT",
        )


def contents(model: SentenceEncoder) -> Contents:
    facts = {"prompts": model.prompts._asdict()}
    shared = Contents(Contrast(model.too_long), model.tokenizer, {"context": model.context}, facts)
    return shared.with_head(model.network, model.params)


def _read(source: str, targets: str, data: FrozenConfigDict) -> Pairs:
    """Of scored pairs, only those near the top of the scale belong together."""
    if targets:
        pairs = read_pairs(located(source), located(targets), data.text_field)
        whole = pairs.select(all(map(str.strip, row[:2])) for row in pairs.rows)
        require(whole, f"{source} and {targets} have no line with a text in both. Give others.")
        if len(whole) < len(pairs):
            _log.warning("%s: leaving out %d blank pair(s).", source, len(pairs) - len(whole))
        return whole
    rows = read_text_pairs(located(source), data.text_field)
    if scores := [row.score for row in rows if not math.isnan(row.score)]:
        least = min(scores) + data.min_score * (max(scores) - min(scores))
        kept = [row for row in rows if not row.score < least]
        _log.info(
            "%s: using the %d of %d pairs with a score of %g or more (data.min_score).",
            *(source, len(kept), len(rows), least),
        )
        rows = kept
    return Pairs([Pair(row.first, row.second) for row in rows], source)
