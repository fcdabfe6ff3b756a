"""Predicting the next token of a corpus, with a network or by counting."""

import dataclasses
import math

from ml_collections import ConfigDict

from lm.classical import NGram
from lm.config import build
from lm.data import TrainingWindows, ValidationWindows, document_batches
from lm.errors import require
from lm.experiment.corpora import Corpora, Tokens, open_corpora, tokenize
from lm.experiment.problems.protocol import Descent, Fit, Prepared, Start, Summary
from lm.experiment.stored import Stored, build_network, is_neural
from lm.inference import LanguageModel, TextModel, evaluate, generate

RESTART_EVERY = 16
SAMPLE_TOKENS = 100
VALID_BYTES = 500_000  # The most that the scorer reads for a run's closing figures.
VALID_WORK = 2.5e12  # And the most bytes times parameters, which bounds it for a large model.


class LanguageModelling:
    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        require(
            origin.config["problem"]["call"] == config.problem.call,
            f"{origin.name} is not a language model, so a language model cannot start from it.",
        )
        data = origin.config["data"]
        config.data.carry = data["carry"]
        if "context" in config.model:  # An imported model may be tuned on shorter sequences.
            config.data.context = min(config.data.context, config.model.context)

    def open(self, config: ConfigDict) -> Corpora:
        if is_neural(config):
            from lm.experiment.assembly import abstract_stepper

            abstract_stepper(config, vocab_size=256, steps=max(config.train.steps, 1))
            require(
                not (config.data.carry and config.data.buckets),
                "Bucketed documents have no state to carry. Set data.carry or data.buckets to "
                "False.",
            )
        else:
            require(not config.init, "A counted model cannot start from another. Leave out init.")
            require(not config.tokenizer.sampling, "Sampling distorts counts. Leave it at 0.")
        corpora = open_corpora(config.data)
        config.data.split = corpora.train.split
        return corpora

    def prepare(self, config: ConfigDict, data: Corpora, start: Start) -> Prepared:
        tokens = tokenize(config, data, start.tokenizer)
        if not is_neural(config):
            return Prepared(tokens.tokenizer, {}, _count(config, data, tokens))
        descent = _descent(config, data, tokens)
        params = start.origin and start.origin.params
        return Prepared(tokens.tokenizer, start.facts, descent._replace(params=params))

    def restore(self, stored: Stored) -> TextModel:
        assert stored.tokenizer is not None
        data = stored.config["data"]
        model: LanguageModel
        if stored.fitted:
            model = counted = NGram.load(stored.fitted)
            parameters = counted.parameters
        else:
            from lm.models import NeuralLM

            model = NeuralLM(stored.network(), stored.device_params(), streams=data["carry"])
            parameters = stored.parameters
        reading = data["split"], data["text_field"]
        return TextModel(model, stored.tokenizer, parameters, *reading, stored.name)

    def summary(self, model: TextModel, data: Corpora) -> Summary:
        limit = VALID_BYTES
        if not isinstance(model.model, NGram):
            limit = min(limit, 10_000 * math.ceil(VALID_WORK / model.parameters / 10_000))
        scores = dataclasses.asdict(evaluate(model, data.valid.head(limit)))
        shown = ("parameters", "bytes", "tokens", "perplexity", "word_perplexity", "bits_per_byte")
        finite = math.isfinite(scores["nll"])
        return Summary(
            f"on the validation text (at most {limit:,} bytes of it)",
            {name: scores[name] for name in shown},
            'generate --prompt="The"',
            generate(model, max_tokens=SAMPLE_TOKENS, temperature=0.8) if finite else None,
        )


def _count(config: ConfigDict, corpora: Corpora, tokens: Tokens) -> Fit:
    tokenizer = tokens.tokenizer
    counted = build(config.model, train=tokens.train, valid=tokens.valid, tokenizer=tokenizer)
    model = TextModel(counted, tokenizer, counted.parameters, config.data.split)
    scores = evaluate(model, corpora.valid.head(VALID_BYTES))
    return Fit(counted, {"valid_loss": scores.nll / scores.tokens})


def _descent(config: ConfigDict, corpora: Corpora, tokens: Tokens) -> Descent:
    data, rows, bos_id = config.data, config.train.batch_size, tokens.tokenizer.bos_id
    require(
        tokens.per_epoch >= rows * data.context,
        f"{corpora.train} is too short: it has {tokens.per_epoch:,} tokens, and a batch takes "
        f"{rows} x {data.context}. Add text, or lower train.batch_size or data.context.",
    )
    model = build_network(config, tokens.tokenizer.vocab_size)
    task = build(config.task, model=model, carry=data.carry)
    valid = ValidationWindows(tokens.valid, bos_id, rows, data.context, data.carry)
    shape = tokens.train, bos_id, rows, data.context
    if data.buckets:
        buckets = document_batches(*shape, config.seed)
        return Descent(task, buckets, valid, len(buckets) * tokens.per_epoch / len(tokens.train))
    restart_every = RESTART_EVERY if data.split == "file" else 0
    windows = TrainingWindows(*shape, data.carry, config.seed, restart_every)
    return Descent(task, windows, valid, tokens.per_epoch / (rows * data.context))
