"""`lm eval` and `lm predict` for a model from text to text."""

from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.decoding_flags import define_decoding
from lm.cli.flags import text_field
from lm.cli.output import print_json, print_table, print_text
from lm.data.parallel import read_sources
from lm.metrics.bleu import BLEU_TOKENIZERS

FLAG_GROUP = "For a translator"

if TYPE_CHECKING:
    from lm.inference.kinds.translator import Translator

SEARCH = ("beams", "length_penalty", "max_tokens", "min_tokens", "no_repeat_ngram_size")


def define_eval(flags: FlagValues) -> None:
    define_pairs(flags)
    define_search(flags)
    text = "How BLEU cuts text into words. Chinese needs zh, and Japanese or Thai char."
    absl_flags.DEFINE_enum("bleu_tokenizer", "13a", BLEU_TOKENIZERS, text, flag_values=flags)


def run_eval(model: "Translator", flags: FlagValues) -> None:
    pairs = model.read(flags.data, flags.targets, flags.text_field, flags.label_field)
    scores = prefixed(model, flags).evaluate(pairs, None, flags.bleu_tokenizer, **search(flags))
    if flags.json:
        print_json(vars(scores))
    else:
        print_table(vars(scores).items())


def define_predict(flags: FlagValues) -> None:
    define_prefix(flags)
    define_search(flags)
    text = "Give this many of the best translations, each with its input's number and its score."
    absl_flags.DEFINE_integer("n_best", 1, text, lower_bound=1, flag_values=flags)


def run_predict(model: "Translator", flags: FlagValues) -> None:
    field = text_field(flags, model.fields[0])
    sources, settings = read_sources(flags.input, field), search(flags)
    if not flags["beams"].present:
        settings["beams"] = max(flags.beams, flags.n_best)
    results = prefixed(model, flags).translate(sources, n=flags.n_best, **settings)
    for number, found in enumerate(results, 1):
        if flags.json:
            others = {"n_best": [each._asdict() for each in found]} if flags.n_best > 1 else {}
            print_json(found[0]._asdict() | others)
        elif flags.n_best > 1:
            for each in found:
                print_text(f"{number}\t{each.score:.4f}\t{_one_line(each.text)}")
        else:
            print_text(_one_line(found[0].text))


def define_pairs(flags: FlagValues) -> None:
    text = "A file with the target of each line, unless the data's records hold them."
    absl_flags.DEFINE_string("targets", None, text, flag_values=flags)
    text = "The field of each record that holds its target. Default: as in training."
    absl_flags.DEFINE_string("label_field", None, text, flag_values=flags)
    define_prefix(flags)


def define_prefix(flags: FlagValues) -> None:
    text = 'Put before each source, as in "translate English to German: ". Default: as in training.'
    absl_flags.DEFINE_string("prefix", None, text, flag_values=flags)


def define_search(flags: FlagValues) -> None:
    absl_flags.DEFINE_integer("beams", 5, "Of the search. 1 is greedy.", flag_values=flags)
    text = "The most tokens in a translation. 0: the model's context, or more for a long source."
    absl_flags.DEFINE_integer("max_tokens", 0, text, flag_values=flags)
    define_decoding(flags, ["length_penalty", "min_tokens", "no_repeat_ngram_size"])


def search(flags: FlagValues) -> dict[str, Any]:
    return {name: flags[name].value for name in SEARCH}


def prefixed(model: "Translator", flags: FlagValues) -> "Translator":
    return model if flags.prefix is None else model.with_prefix(flags.prefix)


def _one_line(text: str) -> str:
    """A line break would shift the later translations. JSON keeps it."""
    return " ".join(text.splitlines())
