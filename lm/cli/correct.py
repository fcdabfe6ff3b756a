"""Mark unlikely words, and propose replacements: one line out for each that goes in.

usage: lm correct --model=M --text=SENTENCE
       lm correct --model=M --input=FILE [--apply] [--words=FILE] [--edit_cost=NATS]
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.data import read_inputs
from lm.errors import require
from lm.inference import Correcting, correct
from lm.inference.choosing.correction import Correction
from lm.saved.loading import load
from lm.text.spelling import WORD
from lm.ui.flags import define_json, define_model, define_text_field, placement, text_field
from lm.ui.output import print_json, print_text


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file, folder or glob of lines or records, or - for standard input."
    absl_flags.DEFINE_string("input", None, text, flag_values=flags)
    absl_flags.DEFINE_string("text", None, "One text, in place of --input.", flag_values=flags)
    define_text_field(flags)
    text = "A word list or any text. Its words join the tokenizer's as possible replacements."
    absl_flags.DEFINE_string("words", None, text, flag_values=flags)
    text = "The nats that a replacement must gain for each edit. Lower marks more words."
    absl_flags.DEFINE_float("edit_cost", Correcting.edit_cost, text, flag_values=flags)
    text = "Replacements to score, for each word of a sentence. More is slower and finds more."
    absl_flags.DEFINE_float("tries", Correcting.tries, text, flag_values=flags)
    text = "The most to propose for a word."
    absl_flags.DEFINE_integer("suggestions", Correcting.suggestions, text, flag_values=flags)
    text = "Print the text with each best replacement made."
    absl_flags.DEFINE_bool("apply", False, text, flag_values=flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    require(
        (flags.input is None) != (flags.text is None), "Give either --input=FILE or --text=TEXT."
    )
    settings = Correcting(flags.edit_cost, flags.tries, flags.suggestions)
    lines = read_inputs(flags.words) if flags.words else ()
    words = {word for line in lines for word in WORD.findall(line)}
    model = load(flags.model, flags.trust_code, kinds=["language_model"], **placement(flags))
    field = text_field(flags, model.text_field)
    texts = [flags.text] if flags.input is None else read_inputs(flags.input, field)
    for result in correct(model, texts, settings, words):
        if flags.json:
            marks = [
                mark._asdict() | {"suggestions": [s._asdict() for s in mark.suggestions]}
                for mark in result.marks
            ]
            print_json({"text": result.text, "corrected": result.corrected, "marks": marks})
        else:
            shown = result.corrected if flags.apply else _annotated(result)
            print_text(shown.replace("\n", r"\n"))  # A record may hold several lines.


def _annotated(result: Correction) -> str:
    text = result.text
    for start, end, word, suggestions in reversed(result.marks):
        listed = ", ".join(f"{s.word} {s.gain:+.1f}" for s in suggestions)
        text = f"{text[:start]}[{word} -> {listed}]{text[end:]}"
    return text
