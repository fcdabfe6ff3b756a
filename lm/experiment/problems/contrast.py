"""Sentence vectors from pairs of texts that belong together."""

import logging
import math

import numpy as np
from ml_collections import ConfigDict

from lm.config import build
from lm.config.specs import from_plain
from lm.data.batches.texts import pair_batches
from lm.data.parallel import Pair, Pairs, read_pairs
from lm.data.text_pairs import read_text_pairs
from lm.errors import require
from lm.experiment.preparing.corpora import located, new_tokenizer
from lm.experiment.preparing.keys import RUNNING_TEXT, refuse_keys, require_data
from lm.experiment.problems.protocol import Descent, Prepared, Splits, Start, Summary
from lm.experiment.stored import Stored, trainable_network
from lm.experiment.vectors import sentence_encoder, text_reader
from lm.inference.kinds.sentence_encoder import SentenceEncoder
from lm.inference.kinds.similarity import unit_length
from lm.models import Headed

VALID_PAIRS = 1000  # The most that a run's closing figure reads.

_log = logging.getLogger(__name__)


class Contrast:
    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        text_reader(origin)
        if origin.made_by("Contrast"):
            config.head = from_plain(origin.config["head"])
            config.data.context = origin.config["data"]["context"]
        config.data.context = min(config.data.context, origin.config["data"]["context"])

    def open(self, config: ConfigDict) -> Splits[Pairs]:
        data = config.data
        require_data(data, "pairs")
        refuse_keys(config, "A sentence encoder", *RUNNING_TEXT, "tokenizer.sampling")
        require(
            config.train.microbatches == 1,
            "A pair's negatives are the rest of its batch, and microbatches would hide most of "
            "them. Set train.microbatches=1; to save memory, set model.remat or use more devices.",
        )
        require(config.train.batch_size >= 2, "Negatives need a train.batch_size of 2 or more.")
        require(0 <= data.min_score <= 1, "data.min_score is a share of the scale, from 0 to 1.")
        require(not data.label_field, "Name the fields in data.text_field=FIRST,SECOND[,SCORE].")
        train = _read(data.train, data.train_targets, data)
        if data.valid:
            return Splits(train, _read(data.valid, data.valid_targets, data))
        return Splits(*train.hold_out())

    def prepare(self, config: ConfigDict, data: Splits[Pairs], start: Start) -> Prepared:
        texts = [*data.train.sources, *data.train.targets]
        tokenizer = start.tokenizer or new_tokenizer(config, texts)
        shape = tokenizer, config.train.batch_size, config.data.context
        train = pair_batches([row[:2] for row in data.train.rows], *shape, config.seed)
        valid = pair_batches([row[:2] for row in data.valid.rows], *shape)
        body = trainable_network(config, tokenizer.vocab_size)
        task = build(config.task, model=Headed(body, build(config.head, unit_length=True)))
        params = start.origin and start.origin.params_for("Contrast")
        return Prepared(tokenizer, start.facts, Descent(task, train, valid, len(train), params))

    def restore(self, stored: Stored) -> SentenceEncoder:
        return sentence_encoder(stored)

    def summary(self, model: SentenceEncoder, data: Splits[Pairs]) -> Summary:
        firsts, seconds = data.valid.sources[:VALID_PAIRS], data.valid.targets[:VALID_PAIRS]
        first, second = np.split(unit_length(model.embed(firsts + seconds)), 2)
        partners, nearest = set(zip(firsts, seconds, strict=True)), (first @ second.T).argmax(1)
        found = [(text, seconds[i]) in partners for text, i in zip(firsts, nearest, strict=True)]
        figures = {"pairs": len(found), "recall_at_1": float(np.mean(found))}
        return Summary(
            "finding each validation text's partner among all of them",
            {"parameters": model.parameters, **figures},
            "search --corpus=FILE --index=DIR --query=TEXT",
        )


def _read(source: str, targets: str, data: ConfigDict) -> Pairs:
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
