"""Pretraining an encoder to guess the hidden tokens of a corpus."""

import dataclasses
import functools

from ml_collections import ConfigDict

from lm.config import build
from lm.config.specs import from_plain
from lm.data.batches.masked import MaskedBatches
from lm.errors import require
from lm.experiment.preparing.corpora import Corpora, corpus_tokenizer, open_corpora, tokenize
from lm.experiment.preparing.keys import RUNNING_TEXT, refuse_keys
from lm.experiment.problems.protocol import Descent, Prepared, Start, Summary
from lm.experiment.stored import Stored, trainable_network
from lm.experiment.vectors import sentence_encoder
from lm.inference.kinds.mask_filler import MaskFiller
from lm.models import Headed
from lm.text.masking import WithMask

VALID_BYTES = 100_000  # The most that is read for a run's closing figures.


class MaskedLM:
    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        require(
            origin.tokenizer and origin.tokenizer.mask_id is not None,
            f"{origin.name} has no mask token, so a masked language model cannot start from it. "
            "Give a masked_lm run, or a model such as BERT.",
        )
        if origin.made_by("MaskedLM"):
            config.head = from_plain(origin.config["head"])
        config.data.context = min(config.data.context, origin.config["data"]["context"])

    def open(self, config: ConfigDict) -> Corpora:
        require(
            not trainable_network(config, vocab_size=1).causal,
            "A masked language model reads in both directions. Make config.model an Encoder.",
        )
        refuse_keys(config, "A masked language model", *RUNNING_TEXT)
        return open_corpora(config)

    def prepare(self, config: ConfigDict, data: Corpora, start: Start) -> Prepared:
        tokenizer = start.tokenizer or WithMask(corpus_tokenizer(config, data.train))
        tokens = tokenize(config, data, tokenizer)
        batches = functools.partial(
            MaskedBatches,
            tokenizer=tokenizer,
            batch_size=config.train.batch_size,
            context=config.data.context,
            rate=config.data.mask_rate,
            shapes=config.data.shapes,
        )
        train, valid = batches(tokens.train, seed=config.seed), batches(tokens.valid)
        body = trainable_network(config, tokenizer.vocab_size)
        task = build(config.task, model=Headed(body, build(config.head)))
        params = start.origin and start.origin.params_for("MaskedLM")
        per_epoch = len(train) * tokens.per_epoch / len(tokens.train)
        descent = Descent(task, train, valid, per_epoch, params)
        return Prepared(tokenizer, start.facts, descent)

    def restore(self, stored: Stored) -> MaskFiller:
        network = Headed(stored.network(), build(stored.config["head"]))
        params, data = stored.device_params(), stored.config["data"]
        encoder = sentence_encoder(stored, params["body"])
        reading = data["split"], data["text_field"]
        return MaskFiller(network, params, encoder, stored.parameters, *reading, stored.name)

    def summary(self, model: MaskFiller, data: Corpora) -> Summary:
        scores = dataclasses.asdict(model.evaluate(data.valid.head(VALID_BYTES)))
        caption = f"on hidden tokens of the validation text (at most {VALID_BYTES:,} bytes of it)"
        return Summary(caption, scores, 'predict --input=- <<< "It was a [MASK] day."')
