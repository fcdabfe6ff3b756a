"""`lm answer`."""

import logging

from absl.flags import FlagValues

from lm.data.answers import QAExample
from lm.errors import require
from lm.experiment.answering import reader_for
from lm.problem.answers import TOP, as_json, define_reading, print_answers, reading_settings
from lm.saved.loading import load
from lm.saved.retrievers import load_retriever
from lm.ui.decoding_flags import unescaped
from lm.ui.flags import define, define_json, define_model, placement, require_needed
from lm.ui.output import print_json, print_text

_log = logging.getLogger(__name__)


def define_answer(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "question", str, "The question.")
    define(flags, "context", str, "The text that holds the answer.")
    text = (
        "Questions with their contexts, in SQuAD's JSON or as records. With --index, lines will do."
    )
    define(flags, "input", str, text)
    define(flags, "index", str, "Where to look for passages: a folder that lm search built.")
    define(flags, "top", TOP, "Read so many passages, or as many of them as fit.", lower_bound=1)
    define(flags, "rerank", str, "A cross-encoder that orders the passages.")
    text = "For a model that writes its answer: what it reads, with {question} and {context}."
    define(flags, "prompt", str, text)
    define(flags, "text_field", str, "The field of each record that holds its context.")
    define_reading(flags)
    define_json(flags)


def run_answer(flags: FlagValues) -> None:
    """Answer a question from a text, or from the passages that an index finds for it.

    usage: lm answer --model=M --question=TEXT (--context=TEXT | --index=DIR)
           lm answer --model=M --input=FILE [--index=DIR]

    M is a span extractor, an encoder-decoder or a chat model. If it finds nothing, the answer is
    empty.
    """
    fields = dict.fromkeys(("question_field", "text_field", "label_field"), "input")
    require_needed(flags, {"top": "index", "rerank": "index"} | fields)
    require((flags.question is None) == bool(flags.input), "Give either --question or --input.")
    if flags.input:
        require(
            flags.context is None, "The records of --input hold the contexts. Leave out --context."
        )
    else:
        require(flags.question.strip(), "The question is empty. Give --question=TEXT.")
        require((flags.context is None) == bool(flags.index), "Give either --context or --index.")
    where = {"trust_code": flags.trust_code, **placement(flags)}
    retriever = flags.index and load_retriever(
        index=flags.index, rerank=flags.rerank or "", **where
    )
    settings = reading_settings(flags) | (
        {"prompt": unescaped(flags.prompt)} if flags.prompt else {}
    )
    reader = reader_for(load(flags.model, **where), settings, retriever or None, flags.top)
    if flags.input:
        print_answers(reader, flags)
        return
    row = QAExample(flags.question, flags.context or "")
    [found] = reader.answers([row])
    if flags.json:
        print_json(as_json(row, found))
        return
    print_text(found.answer)
    if not found.answer:
        _log.info("No answer was found.")
    for name in dict.fromkeys(source["source"] for source in found.sources if flags.index):
        print_text(f"source: {name}")
