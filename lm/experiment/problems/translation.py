"""Any task from text to text, learned from pairs by an encoder-decoder."""

import dataclasses
import logging
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lm.config import build
from lm.data.batches.parallel import PairFormat, parallel_batches
from lm.data.parallel import Pairs
from lm.errors import require, require_choice
from lm.experiment.preparing.corpora import new_tokenizer
from lm.experiment.preparing.keys import RUNNING_TEXT, refuse_keys
from lm.experiment.preparing.parallel import open_parallel
from lm.experiment.problems.protocol import Descent, Prepared, Splits, Start, Summary
from lm.experiment.stored import Stored, trainable_network
from lm.inference.kinds.translator import Translator
from lm.models import EncoderDecoder
from lm.text import Tokenizer
from lm.text.two_sided import TwoSided

Sides = tuple[list[np.ndarray], list[np.ndarray]]  # The sources' ids, and the targets'.

FEWEST_BATCHES = 12  # In an epoch, unless that would take fewer rows than `train.batch_size`.
SUMMARY_PAIRS = 100
SUMMARY_WORK = 2e9  # The most pairs times parameters, which bounds them for a large model.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Translation:
    """A batch holds about `train.batch_size * data.context` tokens on its longer side, or
    fewer if an epoch would otherwise have too few steps.

    Its facts are the `decoder_prompt` that each target begins with, and the pairs `dropped`.
    """

    vocabulary: str = "shared"  # Or "separate": a tokenizer and a table for each side.
    prefix: str = ""  # Put before each source, as in "summarize: ".
    shapes: int = 2  # Of the batches. More of them pad less, and take longer to compile.

    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        require_encoder_decoder(origin)
        config.problem.prefix = self.prefix or origin.config["problem"].get("prefix", "")

    def open(self, config: ConfigDict) -> Splits[Pairs]:
        require_choice("vocabulary", self.vocabulary, ("shared", "separate"))
        refuse_keys(config, "A translator", *RUNNING_TEXT)
        return open_parallel(config)

    def prepare(self, config: ConfigDict, data: Splits[Pairs], start: Start) -> Prepared:
        tokenizer = start.tokenizer or self._new_tokenizer(config, data.train)
        require(
            self.vocabulary == "shared" or isinstance(tokenizer, TwoSided),
            f"{config.init} has one vocabulary for both sides. Leave out problem.vocabulary.",
        )
        format = PairFormat(tokenizer, decoder_prompt(start.facts, tokenizer), self.prefix)
        task = translation_task(config, tokenizer)
        context, rows = config.data.context, config.train.batch_size
        train, dropped = _usable(data.train, format, context, "training")
        valid, _ = _usable(data.valid, format, context, "validation")
        tokens = min(rows * context, max(sum(map(len, side)) for side in train) // FEWEST_BATCHES)
        batches = parallel_batches(*train, rows, tokens, config.seed, self.shapes)
        checks = parallel_batches(*valid, rows, rows * context, shapes=min(self.shapes, 2))
        descent = Descent(task, batches, checks, len(batches), start.origin and start.origin.params)
        facts = {"decoder_prompt": format.decoder_prompt, "dropped": dropped}
        return Prepared(tokenizer, start.facts | facts, descent)

    def restore(self, stored: Stored) -> Translator:
        tokenizer, data = stored.tokenizer, stored.config["data"]
        assert tokenizer is not None
        return Translator(
            for_tokenizer(stored.network(), tokenizer),
            stored.device_params(),
            PairFormat(tokenizer, decoder_prompt(stored.facts, tokenizer), self.prefix),
            stored.parameters,
            (data.get("text_field", ""), data.get("label_field", "")),
            stored.name,
        )

    def summary(self, model: Translator, data: Splits[Pairs]) -> Summary:
        count = max(min(SUMMARY_PAIRS, int(SUMMARY_WORK / model.parameters)), 1)
        faults = _encode(data.valid, model.format, model.network.context)[2]
        pairs = data.valid.select((faults == "") & (np.cumsum(faults == "") <= count))
        translations = model.predict(pairs, beams=1)
        scores = model.measure(pairs, translations)
        shown = ("parameters", "examples", "perplexity", "bleu", "chrf")
        return Summary(
            f"translating the first {len(pairs):,} validation pairs greedily",
            {name: getattr(scores, name) for name in shown},
            "predict --input=FILE",
            f"{pairs.sources[0]}\n{translations[0]}",
        )

    def _new_tokenizer(self, config: ConfigDict, pairs: Pairs) -> Tokenizer:
        sources = [self.prefix + source for source in pairs.sources]
        if self.vocabulary == "separate":
            return TwoSided(new_tokenizer(config, sources), new_tokenizer(config, pairs.targets))
        return new_tokenizer(config, sources + pairs.targets)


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


def translation_task(config: ConfigDict, tokenizer: Tokenizer) -> Any:
    network = trainable_network(config, tokenizer.vocab_size)
    return build(config.task, model=for_tokenizer(network, tokenizer))


def _encode(pairs: Pairs, format: PairFormat, context: int) -> tuple[Any, Any, np.ndarray]:
    """Both sides' ids, and what is wrong with each pair: "", "empty" or "too_long"."""
    sources, targets = map(format.source, pairs.sources), map(format.target, pairs.targets)
    sides = list(sources), list(targets)
    empty = [not (pair.source.strip() and pair.target.strip()) for pair in pairs.rows]
    too_long = [max(len(s), len(t) - 1) > context for s, t in zip(*sides, strict=True)]
    return *sides, np.select([empty, too_long], ["empty", "too_long"], "")


def _usable(
    pairs: Pairs, format: PairFormat, context: int, part: str
) -> tuple[Sides, dict[str, int]]:
    """The sources and the targets that can be learned from, and a count of the others."""
    sources, targets, faults = _encode(pairs, format, context)
    dropped = {fault: int(np.sum(faults == fault)) for fault in ("empty", "too_long")}
    kept = np.flatnonzero(faults == "")
    if len(kept) < len(pairs):
        message = (
            f"Dropped {len(pairs) - len(kept):,} of the {len(pairs):,} {part} pairs: "
            f"{dropped['empty']:,} empty on a side, and {dropped['too_long']:,} too long for a "
            f"data.context of {context} tokens. The first is in {pairs.name}, line "
            f"{pairs.select(faults != '').rows[0].line}."
        )
        require(len(kept), f"{message} None is left: raise data.context, or check the data.")
        _log.warning("%s", message)
    return ([sources[i] for i in kept], [targets[i] for i in kept]), dropped
