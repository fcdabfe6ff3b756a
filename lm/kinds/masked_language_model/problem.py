"""Pretraining an encoder to guess the hidden tokens of a corpus."""

import dataclasses
import functools
from typing import Any, ClassVar

from lm.config import build
from lm.config.specs import from_plain
from lm.data.batches.masked import MaskedBatches
from lm.errors import require
from lm.kinds.masked_language_model.model import MaskFiller
from lm.models import Headed
from lm.problem.corpora import RUNNING_TEXT, Corpora, corpus_tokenizer, open_corpora, tokenize
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Start, Summary
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import sentence_encoder
from lm.text.wrappers import WithMask

VALID_BYTES = 100_000  # The most that is read for a run's closing figures.


class MaskedLM(Problem):
    metrics: ClassVar = MaskFiller.metrics

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        require(
            origin.tokenizer and origin.tokenizer.mask_id is not None,
            f"{origin.name} has no mask token, so a masked language model cannot start from it. "
            "Give a masked_lm run, or a model such as BERT.",
        )
        head = from_plain(origin.config["head"]) if origin.made_by(self) else setup.head
        return {"head": head, "data.context": origin.context_within(setup.data.context)}

    def read(self, setup: Setup) -> Corpora:
        require(
            not setup.whole_row_network(vocab_size=1).causal,
            "A masked language model reads in both directions. Make config.model an Encoder.",
        )
        setup.refuse("A masked language model", *RUNNING_TEXT)
        return open_corpora(setup)

    def plan(self, setup: Setup, data: Corpora, start: Start) -> Plan:
        tokenizer = start.tokenizer or WithMask(corpus_tokenizer(setup, data.train))
        tokens = tokenize(setup, data, tokenizer)
        batches = functools.partial(
            MaskedBatches,
            tokenizer=tokenizer,
            batch_size=setup.batch_size,
            context=setup.data.context,
            rate=setup.data.mask_rate,
            shapes=setup.data.shapes,
        )
        train, valid = batches(tokens.train, seed=setup.seed), batches(tokens.valid)
        body = setup.whole_row_network(tokenizer.vocab_size)
        task = build(setup.task, model=Headed(body, build(setup.head)))
        params = start.origin and start.origin.params_for(self)
        per_epoch = len(train) * tokens.per_epoch / len(tokens.train)
        return Plan(task, train, valid, per_epoch, tokenizer, start.facts, params)

    def load(self, stored: Stored) -> MaskFiller:
        network = Headed(stored.network(), build(stored.config["head"]))
        params, data = stored.device_params(), stored.config["data"]
        encoder = sentence_encoder(stored, params["body"])
        reading = data["split"], data["text_field"], stored.name, data["markers"]
        return MaskFiller(network, params, encoder, stored.parameters, *reading)

    def summary(self, model: MaskFiller, data: Corpora) -> Summary:
        scores = dataclasses.asdict(model.evaluate(data.valid.head(VALID_BYTES)))
        caption = f"on hidden tokens of the validation text (at most {VALID_BYTES:,} bytes of it)"
        return Summary(caption, scores, 'predict --input=- <<< "It was a [MASK] day."')

    def measure(self, model: MaskFiller, data: Corpora, valid_bytes: int) -> Measurement:
        scores = model.evaluate(data.valid.head(valid_bytes))
        return Measurement(vars(scores), model.encoder.tokenizer.digest, scores.tokens)


def contents(model: MaskFiller) -> Contents:
    data = {key: getattr(model, key) for key in ("split", "text_field", "markers")}
    data["context"] = model.encoder.context
    return Contents(MaskedLM(), model.encoder.tokenizer, data).with_head(
        model.network, model.params
    )
