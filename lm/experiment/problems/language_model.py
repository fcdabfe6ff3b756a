"""Predicting the next token of a corpus, with a network or by counting."""

import dataclasses
import math
from typing import Any

from ml_collections import ConfigDict

from lm.classical import NGram
from lm.config import build
from lm.data import TrainingWindows, ValidationWindows
from lm.data.batches.examples import document_batches
from lm.data.batches.responses import response_batches
from lm.data.parallel import Pairs
from lm.data.responses import holds_responses, read_responses
from lm.errors import require
from lm.experiment.preparing.corpora import (
    PYTHON_DOCS,
    Corpora,
    Tokens,
    is_large,
    located,
    new_tokenizer,
    open_corpora,
    require_a_batch,
    tokenize,
)
from lm.experiment.preparing.own_mixers import check_own_mixers
from lm.experiment.preparing.parallel import open_parallel
from lm.experiment.problems.protocol import Descent, Fit, Prepared, Splits, Start, Summary
from lm.experiment.stored import Stored, build_network, is_neural
from lm.inference import LanguageModel, TextModel, evaluate, generate
from lm.text import Tokenizer

RESTART_EVERY = 16
SAMPLE_TOKENS = 100
VALID_BYTES = 500_000  # The most that the scorer reads for a run's closing figures.
VALID_WORK = 2.5e12  # And the most bytes times parameters, which bounds it for a large model.

_SHOWN = ("parameters", "bytes", "tokens", "perplexity", "word_perplexity", "bits_per_byte")


@dataclasses.dataclass(frozen=True)
class LanguageModelling:
    """Its data is text, or else prompts and responses, of which it learns the responses."""

    needs_init: bool = False  # For a config whose settings would not train a model from scratch.

    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        require(
            origin.shares_problem(config),
            f"{origin.name} is not a language model, so a language model cannot start from it.",
        )
        data = origin.config["data"]
        config.data.carry = data["carry"]
        if "context" in config.model:  # An imported model may be tuned on shorter sequences.
            config.data.context = min(config.data.context, config.model.context)

    def open(self, config: ConfigDict) -> Corpora | Splits[Pairs]:
        require(
            config.init or not self.needs_init,
            "This config adapts a model that is already trained. Add --config.init=MODEL.",
        )
        if is_neural(config):
            if is_large(config.data):  # A mistyped setting should not wait for it to be read.
                from lm.experiment.preparing.assembly import abstract_stepper

                abstract_stepper(config, vocab_size=256, steps=1)
            require(
                not (config.data.carry and config.data.buckets),
                "Bucketed documents have no state to carry. Set data.carry or data.buckets to "
                "False.",
            )
        else:
            require(not config.init, "A counted model cannot start from another. Leave out init.")
            require(not config.tokenizer.sampling, "Sampling distorts counts. Leave it at 0.")
        if _has_pairs(config.data):
            require(is_neural(config), "Only a network learns responses. Give it plain text.")
            require(
                config.data.split != "file", "A response has an end token. Leave out data.split."
            )
            config.data.split = "lines"
            return open_parallel(config, read_responses)
        return open_corpora(config)

    def prepare(self, config: ConfigDict, data: Corpora | Splits[Pairs], start: Start) -> Prepared:
        check_own_mixers(config.model)
        tokenizer, teacher = start.tokenizer, None
        if config.distil.teacher:
            from lm.experiment.preparing import (
                distillation,  # Imports jax, which counting can skip.
            )

            teacher = distillation.language_teacher(config, tokenizer)
            tokenizer = tokenizer or teacher.tokenizer
        if isinstance(data, Splits):
            tokenizer = tokenizer or new_tokenizer(config, data.train.sources + data.train.targets)
            descent = _on_responses(config, data, tokenizer)
        else:
            tokens = tokenize(config, data, tokenizer)
            if not is_neural(config):
                return Prepared(tokens.tokenizer, {}, _count(config, data, tokens))
            tokenizer, descent = tokens.tokenizer, _descent(config, data, tokens)
        descent = descent._replace(params=start.origin and start.origin.params)
        if teacher:
            descent = distillation.taught_by(config, descent, teacher)
        facts = start.facts | {"responses": isinstance(data, Splits)}
        return Prepared(tokenizer, facts, descent)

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
        loaded = TextModel(model, stored.tokenizer, parameters, data["split"], name=stored.name)
        if stored.facts.get("responses"):
            return dataclasses.replace(
                loaded, pair_fields=(data["text_field"], data["label_field"])
            )
        return dataclasses.replace(loaded, text_field=data["text_field"])

    def summary(self, model: TextModel, data: Corpora | Splits[Pairs]) -> Summary:
        limit = VALID_BYTES
        if not isinstance(model.model, NGram):
            limit = min(limit, 10_000 * math.ceil(VALID_WORK / model.parameters / 10_000))
        if isinstance(data, Splits):
            return _responses_summary(model, data.valid, limit)
        scores = dataclasses.asdict(evaluate(model, data.valid.head(limit)))
        finite = math.isfinite(scores["nll"])
        return Summary(
            f"on the validation text (at most {limit:,} bytes of it)",
            {name: scores[name] for name in _SHOWN},
            'generate --prompt="The"',
            generate(model, max_tokens=SAMPLE_TOKENS, temperature=0.8) if finite else None,
        )


def _has_pairs(data: ConfigDict) -> bool:
    if data.train_targets or data.label_field:
        return True
    may_tell = data.train not in ("", PYTHON_DOCS) and not data.text_field
    return may_tell and holds_responses(located(data.train))


def _on_responses(config: ConfigDict, data: Splits[Pairs], tokenizer: Tokenizer) -> Descent:
    shape = tokenizer, config.train.batch_size, config.data.context, config.seed
    batches, valid = (response_batches(pairs, *shape) for pairs in data)
    task = _task(config, tokenizer, carry=False, packed=False)
    return Descent(task, batches, valid, len(batches))


def _responses_summary(model: TextModel, valid: Pairs, limit: int) -> Summary:
    sample = valid.head(limit)
    scores = dataclasses.asdict(evaluate(model, sample))
    chat = " --chat" if model.tokenizer.chat_template else ""
    return Summary(
        f"on the responses of {len(sample):,} validation pairs",
        {name: scores[name] for name in _SHOWN},
        f"generate{chat} --prompt=TEXT",
    )


def _count(config: ConfigDict, corpora: Corpora, tokens: Tokens) -> Fit:
    tokenizer = tokens.tokenizer
    counted = build(config.model, train=tokens.train, valid=tokens.valid, tokenizer=tokenizer)
    model = TextModel(counted, tokenizer, counted.parameters, config.data.split)
    scores = evaluate(model, corpora.valid.head(VALID_BYTES))
    return Fit(counted, {"valid_loss": scores.nll / scores.tokens})


def _task(config: ConfigDict, tokenizer: Tokenizer, carry: bool, packed: bool) -> Any:
    task = build(config.task, model=build_network(config, tokenizer.vocab_size), carry=carry)
    return dataclasses.replace(task, packed=packed) if hasattr(task, "packed") else task


def _descent(config: ConfigDict, corpora: Corpora, tokens: Tokens) -> Descent:
    data, rows, bos_id = config.data, config.train.batch_size, tokens.tokenizer.bos_id
    require_a_batch(corpora, tokens, rows, data.context)
    packed = len(tokens.train.starts) > 1 or len(tokens.valid.starts) > 1
    task = _task(config, tokens.tokenizer, data.carry, packed)
    valid = ValidationWindows(tokens.valid, bos_id, rows, data.context, data.carry)
    shape = tokens.train, bos_id, rows, data.context
    if data.buckets:
        buckets = document_batches(*shape, config.seed)
        return Descent(task, buckets, valid, len(buckets) * tokens.per_epoch / len(tokens.train))
    restart_every = RESTART_EVERY if data.split == "file" else 0
    windows = TrainingWindows(*shape, data.carry, config.seed, restart_every)
    return Descent(task, windows, valid, tokens.per_epoch / (rows * data.context))
