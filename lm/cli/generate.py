"""Continue a prompt, or each line of a file. With --json, `text` is the continuation alone.

usage: lm generate --model=M [--prompt=TEXT | --input=FILE] [--temperature=T | --beams=B]
       lm generate --model=M --chat [--system=TEXT] [--prompt=TEXT | --input=FILE]

--chat with neither a prompt nor a file holds a conversation, one message to a line.
"""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.decoding_flags import decoding_from, define_decoding
from lm.cli.flags import (
    define_json,
    define_model,
    define_text_field,
    placement,
    refuse_flags,
    text_field,
)
from lm.cli.output import print_json, print_text
from lm.data import read_inputs
from lm.data.formats.texts import clean
from lm.data.parallel import read_sources
from lm.errors import require
from lm.experiment.loading import load
from lm.inference import Chat, Decoding, complete, stream
from lm.inference.decoding.generation import BATCH_SIZE, Completion
from lm.readable import visible


def define(flags: FlagValues) -> None:
    define_model(flags)
    absl_flags.DEFINE_string("prompt", None, "The text to continue.", flag_values=flags)
    text = "A prompt for each line or record of a file, folder or glob, or of - (standard input)."
    absl_flags.DEFINE_string("input", None, text, flag_values=flags)
    define_text_field(flags)
    text = "Prompts that are continued at once."
    absl_flags.DEFINE_integer("batch_size", BATCH_SIZE, text, lower_bound=1, flag_values=flags)
    text = "Treat a prompt as a user's message to an instruction-tuned model."
    absl_flags.DEFINE_bool("chat", False, text, flag_values=flags)
    absl_flags.DEFINE_string("system", "", "The system's message in a chat.", flag_values=flags)
    define_decoding(flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    decoding = decoding_from(flags)
    converses = flags.chat and flags.prompt is None and flags.input is None
    require(None in (flags.prompt, flags.input), "Give --prompt or --input, not both.")
    require(flags.chat or not flags.system, "--system is a message in a chat. Add --chat.")
    require(decoding.n == 1 or not converses, "A conversation has one reply a turn. Leave out --n.")
    kinds = ["language_model", "translator"]
    model = load(flags.model, flags.trust_code, kinds, **placement(flags))
    if model.kind == "translator":
        return _translate(model, flags, decoding)
    chat = Chat(model, decoding, flags.system) if flags.chat else None
    if chat and converses:
        return _converse(chat, flags.json)

    field = text_field(flags, model.text_field)
    given = [flags.prompt or ""] if flags.input is None else read_inputs(flags.input, field)
    texts, shown = itertools.tee(given)
    prompts = map(chat.prompt, texts) if chat else texts
    if chat:
        shown = ("" for _ in shown)
    if flags.input is None and decoding.n == 1 and not flags.json:
        return _print_stream(itertools.chain(shown, stream(model, next(prompts), decoding)))
    for results in complete(model, prompts, decoding, flags.batch_size):
        _print_results(next(shown), results, decoding.n, flags.json)
    return None


def _translate(model: Any, flags: FlagValues, decoding: Decoding) -> None:
    """The prompt is a source, and each text is a target for it."""
    refuse_flags(model, flags, ["chat", "batch_size"])
    require(flags.prompt or flags.input, f"{model.name} needs a source. Add --prompt=TEXT.")
    field = text_field(flags, model.fields[0])
    for source in [flags.prompt] if flags.prompt else read_sources(flags.input, field).sources:
        bound, start = model.given(source)
        [results] = complete(bound, [start], decoding)
        _print_results("", results, decoding.n, flags.json)


def _converse(chat: Chat, as_json: bool) -> None:
    for message in _messages():
        if as_json:
            print_json({"text": "".join(chat.reply(message))})
            sys.stdout.flush()
        else:
            _print_stream(chat.reply(message))


def _messages() -> Iterator[str]:
    """Each line as soon as it is typed, where the readers of files would wait for more."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := clean(line).strip():
            yield message


def _print_stream(pieces: Iterable[str]) -> None:
    for piece in itertools.chain(pieces, ["\n"]):
        print_text(piece, end="")
        sys.stdout.flush()


def _print_results(prompt: str, results: list[Completion], n: int, as_json: bool) -> None:
    """One line for each prompt in JSON, and otherwise one for each text."""
    if as_json:
        every = {"all": [result._asdict() for result in results]} if n > 1 else {}
        print_json({"text": results[0].text, **every})
    else:
        for result in results:
            score = f"{result.score:.4f}\t" if n > 1 and result.score is not None else ""
            print_text(score + visible(prompt + result.text))
    sys.stdout.flush()
