"""Give the log-probability, in nats, of each line or record: one line out for each that goes in.

usage: lm score --model=M --input=FILE [--tokens] [--words]

A translator scores each target given its source: give it records, or add --targets=FILE.
On a terminal, --tokens and --words draw a table of each word's and token's surprisal, in bits.
"""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.cli.flags import (
    define_json,
    define_model,
    define_text_field,
    placement,
    refuse_flags,
    text_field,
)
from lm.cli.kinds import translator
from lm.cli.output import print_json, print_text
from lm.data import read_inputs
from lm.experiment.loading import load
from lm.inference import Scored, score, score_words
from lm.inference.surprisal import Word
from lm.readable import visible
from lm.text import Tokenizer

_STYLES = ((4, "green"), (8, ""), (14, "yellow"), (math.inf, "bold red"))  # Up to so many bits.


def define(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file, folder or glob of lines or records, or - for standard input."
    absl_flags.DEFINE_string("input", None, text, required=True, flag_values=flags)
    define_text_field(flags)
    translator.define_pairs(flags)
    text = "Give each token's too and, on a terminal or in JSON, each word's."
    absl_flags.DEFINE_bool("tokens", False, text, flag_values=flags)
    text = "As --tokens, but a plain line lists the words."
    absl_flags.DEFINE_bool("words", False, text, flag_values=flags)
    text = "As for lm eval."
    absl_flags.DEFINE_integer("stride", 0, text, lower_bound=0, flag_values=flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    model = load(
        flags.model, flags.trust_code, kinds=["language_model", "translator"], **placement(flags)
    )
    for scored, text in _scored(model, flags):
        row: dict[str, Any] = {"logprob": scored.logprob, "tokens": len(scored.tokens)}
        columns, words = [text], []
        if flags.tokens or flags.words:
            words = score_words(model.tokenizer, text, scored)
            row["pieces"] = [model.tokenizer.piece(id) for id in scored.tokens.tolist()]
            row["logprobs"] = scored.logprobs.tolist()
            row["words"] = [word.text for word in words]
            row["word_logprobs"] = [word.logprob for word in words]
            names, values = ("words", "word_logprobs") if flags.words else ("pieces", "logprobs")
            columns = list(map("{} {:.4f}".format, row[names], row[values]))
        if flags.json:
            print_json(row)
        elif words and sys.stdout.isatty():
            _draw(model.tokenizer, scored.logprob, words)
        else:
            print_text("\t".join([f"{scored.logprob:.4f}", *map(visible, columns)]))


def _scored(model: Any, flags: FlagValues) -> Iterator[tuple[Scored, str]]:
    if model.kind == "translator":
        refuse_flags(model, flags, ["stride"])
        pairs = model.read(flags.input, flags.targets, flags.text_field, flags.label_field)
        return zip(translator.prefixed(model, flags).score(pairs), pairs.targets, strict=True)
    refuse_flags(model, flags, ["targets", "label_field", "prefix"])
    field = text_field(flags, model.text_field)
    texts, inputs = itertools.tee(read_inputs(flags.input, field))
    return zip(score(model, inputs, flags.stride), texts, strict=True)


def _draw(tokenizer: Tokenizer, logprob: float, words: list[Word]) -> None:
    from rich.console import Console  # It honours NO_COLOR and TERM=dumb.
    from rich.table import Column, Table
    from rich.text import Text

    def painted(text: str, bits: float) -> Text:
        return Text(visible(text), next((style for most, style in _STYLES if bits <= most), ""))

    columns = Column("word", overflow="fold"), Column("bits", justify="right"), "tokens"
    table = Table(*columns, box=None, header_style="dim")
    for word in words:
        parts = zip(word.tokens.tolist(), -word.logprobs / math.log(2), strict=True)
        tokens = (painted(f"{tokenizer.piece(id)} {bits:.1f}", bits) for id, bits in parts)
        name = painted(word.text, word.surprisal)
        table.add_row(name, f"{word.surprisal:.1f}", Text("  ").join(tokens))
    line = Text(" ").join(painted(word.text, word.surprisal) for word in words)
    Console(highlight=False).print(Text(f"{logprob:.4f}  ") + line, table, "", sep="\n")
