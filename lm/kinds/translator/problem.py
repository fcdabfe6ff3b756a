"""Training an encoder-decoder: on pairs of texts, or on plain text by filling in hidden spans."""

import dataclasses
import logging
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lm.config import build
from lm.data import TrainingWindows, ValidationWindows
from lm.data.batches.parallel import PairFormat, parallel_batches
from lm.data.batches.spans import SpanBatches, span_counts
from lm.data.parallel import Pair, Pairs
from lm.errors import require, require_choice
from lm.kinds.translator.model import Translator, cut_source
from lm.kinds.translator.summaries import Summarizer, search_for
from lm.models import EncoderDecoder
from lm.problem.corpora import (
    RUNNING_TEXT,
    Corpora,
    new_tokenizer,
    open_corpora,
    open_parallel,
    require_a_batch,
    tokenize,
)
from lm.problem.laws import require_lawful
from lm.problem.limits import make_room, position_limit
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.saved.stored import Contents, Stored
from lm.text import Tokenizer
from lm.text.imported import ImportedTokenizer
from lm.text.wrappers import TwoSided, WithSentinels

FEWEST_BATCHES = 12  # In an epoch, unless that would take fewer rows than `train.batch_size`.
SUMMARY_PAIRS = 100
SUMMARY_WORK = 2e9  # The most pairs times parameters, which bounds them for a large model.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Translation(Problem):
    """A batch holds about `train.batch_size * data.context` tokens on its longer side, or
    fewer if an epoch would otherwise have too few steps.

    Its facts are the `decoder_prompt` that each target begins with, and the pairs `dropped`.
    """

    metrics: ClassVar = {"chrf": "higher", "bleu": "higher"}
    doing: ClassVar = "translating"

    vocabulary: str = "shared"  # Or "separate": a tokenizer and a table for each side.
    prefix: str = ""  # Put before each source, as in "summarize: ".
    shapes: int = 2  # Of the batches. More of them pad less, and take longer to compile.
    too_long: str = "refuse"  # Or "cut" or "drop": for a pair that the context cannot hold.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        require_encoder_decoder(origin)
        return {"problem.prefix": self.prefix or origin.config["problem"].get("prefix", "")}

    def read(self, setup: Setup) -> Splits[Pairs]:
        require_choice("vocabulary", self.vocabulary, ("shared", "separate"))
        setup.refuse("A translator", *RUNNING_TEXT)
        return open_parallel(setup)

    def plan(self, setup: Setup, data: Splits[Pairs], start: Start) -> Plan:
        tokenizer = start.tokenizer or self._new_tokenizer(setup, data.train)
        require(
            self.vocabulary == "shared" or isinstance(tokenizer, TwoSided),
            f"{setup.init} has one vocabulary for both sides. Leave out problem.vocabulary.",
        )
        format = PairFormat(tokenizer, decoder_prompt(start.facts, tokenizer), self.prefix)
        parts = [_encode(_filled(pairs), format) for pairs in (data.train, data.valid)]
        limit = position_limit(setup, setup.network(tokenizer.vocab_size))
        room = make_room(setup, start, [(p.pairs, p.lengths) for p in parts], limit, self.too_long)
        context, rows = room.setup.data.context, setup.batch_size
        train, valid = (part.within(context, format, self.too_long == "cut") for part in parts)
        usual = rows * room.usual
        tokens = min(usual, max(sum(map(len, side)) for side in train) // FEWEST_BATCHES)
        batches = parallel_batches(*train, rows, tokens, setup.seed, self.shapes)
        checks = parallel_batches(*valid, rows, usual, shapes=min(self.shapes, 2))
        filled = len(parts[0].pairs)
        dropped = {"empty": len(data.train) - filled, "too_long": filled - len(train[0])}
        facts = start.facts | {"decoder_prompt": format.decoder_prompt, "dropped": dropped}
        task, params = translation_task(room.setup, tokenizer), start.origin and start.origin.params
        return room.applied(Plan(task, batches, checks, len(batches), tokenizer, facts, params))

    def load(self, stored: Stored) -> Translator:
        tokenizer, data = stored.tokenizer, stored.config["data"]
        assert tokenizer is not None
        return Translator(
            for_tokenizer(stored.network(), tokenizer),
            stored.device_params(),
            PairFormat(tokenizer, decoder_prompt(stored.facts, tokenizer), self.prefix),
            stored.parameters,
            (data.get("text_field", ""), data.get("label_field", "")),
            stored.name,
            "cut" if self.too_long == "cut" else "refuse",
        )

    def summary(self, model: Translator, data: Splits[Pairs]) -> Summary:
        count = max(min(SUMMARY_PAIRS, int(SUMMARY_WORK / model.parameters)), 1)
        valid = _encode(data.valid.select(map(_is_filled, data.valid.rows)), model.format)
        fits = (valid.lengths <= model.network.context) | (self.too_long == "cut")
        pairs = valid.pairs.select(fits & (np.cumsum(fits) <= count))
        found = [best for best, *_ in model.translate(pairs, beams=1)]
        scores = model.scores(pairs, found)
        shown = ("parameters", "examples", "perplexity", *model.headline)
        return Summary(
            f"{self.doing} the first {len(pairs):,} validation pairs greedily",
            {name: getattr(scores, name) for name in shown},
            "predict --input=FILE",
            f"{pairs.sources[0]}\n{found[0].marked}",
        )

    def measure(self, model: Translator, data: Splits[Pairs], valid_bytes: int) -> Measurement:
        return Measurement(vars(model.evaluate(data.valid.head(valid_bytes), beams=1)))

    def _new_tokenizer(self, setup: Setup, pairs: Pairs) -> Tokenizer:
        sources = [self.prefix + source for source in pairs.sources]
        if self.vocabulary == "separate":
            return TwoSided(new_tokenizer(setup, sources), new_tokenizer(setup, pairs.targets))
        return new_tokenizer(setup, sources + pairs.targets)


@dataclasses.dataclass(frozen=True)
class Summarization(Translation):
    """Its fact `search` holds the defaults for decoding, which follow from the references."""

    metrics: ClassVar = Summarizer.metrics
    doing: ClassVar = "summarising"

    too_long: str = "cut"  # Or "refuse" or "drop": for a pair that the context cannot hold.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        prefix, tokenizer = super().inherit(setup, origin)["problem.prefix"], origin.tokenizer
        # What was pretrained with sentinels, as T5 was, is told its task by a prefix.
        is_told = isinstance(tokenizer, ImportedTokenizer) and tokenizer.id_of("<extra_id_0>")
        is_new = is_told and not origin.made_by(self)
        return {"problem.prefix": prefix or ("summarize: " if is_new else "")}

    def plan(self, setup: Setup, data: Splits[Pairs], start: Start) -> Plan:
        plan = super().plan(setup, data, start)
        format = PairFormat(plan.tokenizer, plan.facts["decoder_prompt"])
        search = search_for(list(map(format.target, data.train.targets)))
        return plan._replace(facts={**plan.facts, "search": search})

    def load(self, stored: Stored) -> Summarizer:
        return Summarizer.of(super().load(stored), stored.facts.get("search", {}))


def contents(model: Translator) -> Contents:
    summarizes, (text_field, label_field) = isinstance(model, Summarizer), model.fields
    maker = Summarization if summarizes else Translation
    problem = maker(prefix=model.format.prefix, too_long=model.too_long)
    data = {"text_field": text_field, "label_field": label_field, "context": model.network.context}
    facts: dict[str, Any] = {"decoder_prompt": list(model.format.decoder_prompt)}
    facts |= {"search": dict(model.search)} if summarizes else {}
    return Contents(
        problem, model.format.tokenizer, data, facts, model.network, params=model.params
    )


def require_encoder_decoder(origin: Stored) -> None:
    require(
        isinstance(origin.network(), EncoderDecoder),
        f"{origin.name} is not an encoder-decoder, and this needs one, such as T5 or BART. To tune "
        "a language model on pairs, see docs/finetuning.md.",
    )


def decoder_prompt(facts: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    return list(facts.get("decoder_prompt", [tokenizer.bos_id]))


def for_tokenizer(network: EncoderDecoder, tokenizer: Tokenizer) -> EncoderDecoder:
    """`network`, with a table for the source if that has a vocabulary of its own."""
    if isinstance(tokenizer, TwoSided):
        return network.clone(source_vocab_size=tokenizer.source.vocab_size)
    return network


def translation_task(setup: Setup, tokenizer: Tokenizer) -> Any:
    network = setup.whole_row_network(tokenizer.vocab_size)
    if isinstance(network, EncoderDecoder):
        require_lawful(setup.model, network.decoder(), packed=False, memory=True)
    return build(setup.task, model=for_tokenizer(network, tokenizer))


class _Encoded(NamedTuple):
    pairs: Pairs
    sources: list[np.ndarray]
    targets: list[np.ndarray]
    lengths: np.ndarray  # Of each pair's longer side.

    def within(
        self, context: int, format: PairFormat, cut: bool
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The sources and the targets, with the longer pairs `cut` or else left out."""
        kept = np.flatnonzero((self.lengths <= context) | cut)
        sources = [cut_source(self.sources[index], format, context) for index in kept]
        return sources, [self.targets[index][: context + 1] for index in kept]


def _encode(pairs: Pairs, format: PairFormat) -> _Encoded:
    sides = list(map(format.source, pairs.sources)), list(map(format.target, pairs.targets))
    lengths = [max(len(source), len(target) - 1) for source, target in zip(*sides, strict=True)]
    return _Encoded(pairs, *sides, np.array(lengths))


def _is_filled(pair: Pair) -> bool:
    return bool(pair.source.strip() and pair.target.strip())


def _filled(pairs: Pairs) -> Pairs:
    """Less those that are empty on a side, which teach nothing."""
    if empty := [pair.line for pair in pairs.rows if not _is_filled(pair)]:
        finding = f"{pairs.name}, line {empty[0]}: {len(empty):,} of {len(pairs):,} pairs are empty"
        require(len(empty) < len(pairs), f"{finding} on a side. None is left: check the data.")
        _log.warning("%s on a side, and this is the first. They are left out.", finding)
    return pairs.select(map(_is_filled, pairs.rows))


@dataclasses.dataclass(frozen=True)
class SpanCorruption(Problem):
    """What it makes is a translator, from which a `Translation` can start."""

    rate: float = 0.15  # The share of the tokens that is hidden.
    mean_span: float = 3.0
    sentinels: int = 100  # The tokens that a new vocabulary gains to stand for spans.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        require_encoder_decoder(origin)
        return {}

    def read(self, setup: Setup) -> Corpora:
        span_counts(setup.data.context, self.rate, self.mean_span)
        setup.refuse("Span corruption", *RUNNING_TEXT)
        return open_corpora(setup)

    def plan(self, setup: Setup, data: Corpora, start: Start) -> Plan:
        given = start.tokenizer
        tokens = tokenize(setup, data, given.inner if isinstance(given, WithSentinels) else given)
        tokenizer = given or WithSentinels(tokens.tokenizer, max(self.sentinels, 0))
        marked = WithSentinels(tokenizer) if isinstance(tokenizer, ImportedTokenizer) else tokenizer
        sentinels = marked.sentinels if isinstance(marked, WithSentinels) else []
        prompt = decoder_prompt(start.facts, tokenizer)
        frames = tokenizer.frame, (prompt, [tokenizer.eos_id])

        # A window's spans are no shorter than their sentinels, so it fits the context when framed.
        rows, length = setup.batch_size, setup.data.context - sum(map(len, frames[0]))
        hidden, spans = span_counts(length, self.rate, self.mean_span)
        require(
            spans <= len(sentinels),
            f"A window has {spans} spans to hide, and the vocabulary has {len(sentinels)} "
            "sentinels. Lower data.context, raise problem.sentinels for a new model, or start from "
            "one that has them, such as T5.",
        )
        require_a_batch(data, tokens, rows, length)
        shape, corruption = (tokenizer.bos_id, rows, length), (hidden, sentinels[:spans], *frames)
        windows = TrainingWindows(tokens.train, *shape, seed=setup.seed)
        return Plan(
            translation_task(setup, tokenizer),
            SpanBatches(windows, *corruption, setup.seed),
            SpanBatches(ValidationWindows(tokens.valid, *shape), *corruption),
            tokens.per_epoch / (rows * length),
            tokenizer,
            start.facts | {"decoder_prompt": prompt},
            start.origin and start.origin.params,
        )

    def load(self, stored: Stored) -> Translator:
        return Translation().load(stored)

    def summary(self, model: Translator, data: Corpora) -> Summary:
        command = 'generate --prompt="The <extra_id_0> of" --temperature=0'
        return Summary("by its loss on hidden spans", {"parameters": model.parameters}, command)
