"""What the commands and a report show of a model from text to text."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from lm.data.formats.decoding import each_file
from lm.data.formats.files import shown
from lm.data.formats.texts import Fields
from lm.data.parallel import Pairs, read_pairs, stream_pairs
from lm.errors import require, require_choice
from lm.inference import complete
from lm.inference.answering import MAX_TOKENS, Found, Query
from lm.metrics.bleu import (
    BLEU_TOKENIZERS,
    bleu_per_sentence,
    chrf_per_sentence,
    score_translations,
)
from lm.metrics.intervals import Comparison
from lm.metrics.rouge import ROUGE_TOKENIZERS, ROUGES, choose_rouge_tokenizer, score_summaries
from lm.metrics.scores import Figures, Scores
from lm.problem import show
from lm.problem.panels import Inspected, attention_panels
from lm.problem.predictions import Written
from lm.readable import excerpt
from lm.ui.decoding_flags import decoding_from, define_decoding
from lm.ui.flags import define, define_label_field, define_too_long, given
from lm.ui.output import arriving_batches, print_json, print_table, print_text
from lm.ui.panels import Listing, Panel
from lm.ui.texts import print_results, print_scored

if TYPE_CHECKING:
    from lm.kinds.translator.model import Translation, Translator

FLAG_GROUP = "For a translator"
LOSS_PER_TOKEN = True
_OVERLAPS = ("bleu", "chrf")
_EXAMPLES = 6
_SOURCES_AT_ONCE = 4096

SEARCH = (
    "beams",
    "length_penalty",
    "max_tokens",
    "min_tokens",
    "no_repeat_ngram_size",
    "early_stopping",
)


def define_eval(flags: FlagValues) -> None:
    define_score(flags)
    define_search(flags)
    text = "How BLEU cuts text into words. auto goes by the references' script."
    define(flags, "bleu_tokenizer", "auto", text, choices=BLEU_TOKENIZERS)
    text = "Likewise for ROUGE, which any model then gives. stemmed is what most papers report."
    define(flags, "rouge_tokenizer", str, text, choices=ROUGE_TOKENIZERS)


def run_eval(model: "Translator", flags: FlagValues) -> None:
    pairs = model.read(flags.data, flags.targets, flags.text_field, flags.label_field)
    settings = given(flags, [*SEARCH, "bleu_tokenizer", "rouge_tokenizer"])
    model = as_flagged(model, flags)
    scores = (_summarizer(model) if flags.rouge_tokenizer else model).evaluate(pairs, **settings)
    if flags.json:
        print_json(vars(scores))
    else:
        print_table(vars(scores).items())


define_compare = define_eval


def hosts(sides: Sequence[Any], settings: Mapping[str, Any]) -> bool:
    """Whether they are translators and files of translations."""
    kinds = {side.kind for side in sides if not isinstance(side, Written)}
    return kinds == {"translator"} if kinds else settings.get("metric") in (*_OVERLAPS, *ROUGES)


def compare(
    models: Sequence[Any], data: Any, seed: int = 0, metric: str | None = None, **settings: Any
) -> Comparison:
    """Unless `metric` says, by ROUGE if any of them summarises."""
    require_choice("metric", metric or "bleu", (*_OVERLAPS, *ROUGES))
    real = [model for model in models if not isinstance(model, Written)]
    asked = "rouge_tokenizer" in settings or _asks_to_summarize(settings.get("prefix"))
    summarises = asked or any("rouge1" in model.metrics for model in real)
    by_rouge = metric in ROUGES if metric else summarises

    def scored(model: Any) -> Any:
        if not isinstance(model, Written):
            rival = _summarizer(model) if by_rouge or summarises else model
            return show.evaluate(rival, data, **settings)
        fields = (settings.get(name) or "" for name in ("text_field", "label_field"))
        pairs = (real[0].read if real else read_pairs)(data, settings.get("targets"), *fields)
        return _written_scores(model, pairs, by_rouge, settings)

    metrics = dict.fromkeys(ROUGES if by_rouge else _OVERLAPS, "higher")
    comparison = show.ranked_by(metrics, models, list(map(scored, models)), data, seed, metric)
    best = comparison.models[0].evaluation
    if by_rouge:
        note = f"ROUGE's tokenizer is {best.rouge_tokenizer}."
    elif metric == "chrf":
        note = f"chrF's signature is {best.chrf_signature}."
    else:
        note = f"BLEU's signature is {best.bleu_signature}."
    return dataclasses.replace(comparison, notes=(note,))


def _written_scores(
    file: Written, pairs: Pairs, by_rouge: bool, settings: Mapping[str, Any]
) -> Scores:
    both = file.read(pairs.sources, pairs.targets, pairs.name, is_text=True)[0], pairs.targets
    if by_rouge:
        tokenizer = choose_rouge_tokenizer(pairs.targets, settings.get("rouge_tokenizer", "auto"))
        scores: Scores = score_summaries(*both, tokenizer)
        vars(scores).update(rouge_tokenizer=tokenizer)
        own = scores.per_example.items()
        parts = {k: dataclasses.replace(x, digest=pairs.digest, unit="summaries") for k, x in own}
        return scores.with_examples(**parts)
    tokenizer = settings.get("bleu_tokenizer", "auto")
    return Figures(**vars(score_translations(*both, tokenizer))).with_examples(
        bleu=bleu_per_sentence(*both, tokenizer, pairs.digest),
        chrf=chrf_per_sentence(*both, pairs.digest),
    )


def answer(
    model: "Translator",
    queries: Sequence[Query],
    abstain: bool = False,
    prompt: str = "",
    max_tokens: int = MAX_TOKENS,
) -> list[Found]:
    return model.answer(queries, abstain, prompt, max_tokens)


def define_predict(flags: FlagValues) -> None:
    define_reading(flags)
    define_search(flags)
    text = "Give this many of the best translations, each with its input's number and its score."
    define(flags, "n_best", 1, text, lower_bound=1)


def run_predict(model: "Translator", flags: FlagValues) -> None:
    model, settings, number = as_flagged(model, flags), given(flags, SEARCH), 0

    def line(found: "Translation") -> str:
        """A line break would shift the later translations. JSON keeps it."""
        return " ".join((found.text if flags.max_tokens else found.marked).splitlines())

    for source, named in each_file(flags.input):
        batches = _arriving(model, flags, source=source)
        for found in (f for b in batches for f in model.translate(b, n=flags.n_best, **settings)):
            number += 1
            if flags.json:
                others = {"n_best": [each._asdict() for each in found]} if flags.n_best > 1 else {}
                print_json(named | found[0]._asdict() | others)
            elif flags.n_best > 1:
                for each in found:
                    cells = *named.values(), str(number), f"{each.score:.4f}", line(each)
                    print_text("\t".join(cells))
            else:
                print_text("\t".join([*named.values(), line(found[0])]))


def _arriving(
    model: "Translator", flags: FlagValues, targets: bool = False, source: str = ""
) -> Iterator[Pairs]:
    source = source or flags.input
    asked = Fields(flags.text_field or "", flags.label_field or "" if targets else "")
    usual = Fields() if any(asked) else Fields(*model.fields)
    rows = stream_pairs(source, asked, usual, targets)
    for batch in arriving_batches(rows, source, _SOURCES_AT_ONCE):
        yield Pairs(batch, shown(source))


def define_score(flags: FlagValues) -> None:
    text = "A file with the target of each line, unless the data's records hold them."
    define(flags, "targets", str, text)
    define_label_field(flags)
    define_reading(flags)


def run_score(model: "Translator", flags: FlagValues) -> None:
    batches: Iterable[Pairs] = _arriving(model, flags, targets=True)
    if flags.targets:
        batches = [model.read(flags.input, flags.targets, flags.text_field, flags.label_field)]
    model = as_flagged(model, flags)
    for pairs in batches:
        print_scored(zip(model.score(pairs), pairs.targets, strict=True), model.tokenizer, flags)


def define_generate(flags: FlagValues) -> None:
    """It has no flags of its own."""


def run_generate(model: "Translator", flags: FlagValues) -> None:
    """The prompt is a source, and each text is a target for it."""
    require(flags.prompt or flags.input, f"{model.name} needs a source. Add --prompt=TEXT.")
    decoding = decoding_from(flags)
    sources = (source for batch in _arriving(model, flags) for source in batch.sources)
    for source in [flags.prompt] if flags.prompt else sources:
        bound, start = model.given(source)
        [results] = complete(bound, [start], decoding)
        print_results("", results, decoding.n, flags.json)


def define_reading(flags: FlagValues) -> None:
    text = 'Put before each source, as in "translate English to German: ". Default: as in training.'
    define(flags, "prefix", str, text)
    define_too_long(flags)


def define_search(flags: FlagValues) -> None:
    define(flags, "beams", 5, "Of the search. 1 is greedy. A summariser has defaults of its own.")
    text = "The most tokens in a translation. 0: the model's context, or more for a long source."
    define(flags, "max_tokens", 0, text)
    define_decoding(
        flags, ["length_penalty", "min_tokens", "no_repeat_ngram_size", "early_stopping"]
    )


def as_flagged(model: "Translator", flags: FlagValues) -> "Translator":
    model = dataclasses.replace(model, too_long=flags.too_long) if flags.too_long else model
    model = _summarizer(model) if _asks_to_summarize(flags.prefix) else model
    return model if flags.prefix is None else model.with_prefix(flags.prefix)


def _asks_to_summarize(prefix: str | None) -> bool:
    return (prefix or "").lower().startswith(("summarize", "summarise"))


def _summarizer(model: "Translator") -> "Translator":
    """Ranked by ROUGE, and with the search that it had."""
    from lm.kinds.translator.summaries import Summarizer  # Imports jax.

    return Summarizer.of(model, model.search)


def translations(run: Inspected) -> Iterator[Panel]:
    valid = getattr(run.data, "valid", None)
    if not isinstance(valid, Pairs):
        return
    model = run.model
    fits = (
        bool(source.strip()) and len(model.format.source(source)) <= model.network.context
        for source in valid.sources
    )
    pairs = Pairs.of(*zip(*(row[:2] for row in valid.select(fits).rows[:_EXAMPLES]), strict=True))
    sides = pairs.sources, model.predict(pairs, beams=1), pairs.targets
    rows = [list(map(excerpt, row)) for row in zip(*sides, strict=True)]
    caption = "Greedy, for the first validation pairs."
    title = "Summaries" if "rouge1" in model.metrics else "Translations"
    yield Listing(title, caption, ("source", "model", "reference"), rows)


def attention(run: Inspected) -> Iterator[Panel]:
    if isinstance(valid := getattr(run.data, "valid", None), Pairs):
        examples = [pair[:2] for pair in valid.rows[:20]]
        yield from attention_panels(run.stored, run.model.format.sides, examples)


PANELS = [translations, attention]
