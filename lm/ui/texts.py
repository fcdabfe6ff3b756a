"""Scored and generated texts on stdout."""

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any

from absl.flags import FlagValues

from lm.data.formats.spreadsheet import extended, require_new_csv, write_csv
from lm.data.formats.texts import read_inputs_with_fields
from lm.errors import require
from lm.inference import TextModel, score_words
from lm.inference.decoding.generation import Completion
from lm.inference.scoring import Scored, Word
from lm.inference.surprisal import word_surprisals
from lm.readable import visible
from lm.text import Tokenizer
from lm.ui.output import print_json, print_text

_STYLES = ((4, "green"), (8, ""), (14, "yellow"), (math.inf, "bold red"))  # Up to so many bits.


def print_scored(
    results: Iterable[tuple[Scored, str]], tokenizer: Tokenizer, flags: FlagValues
) -> None:
    """A line for each text, as the flags of `lm score` say."""
    for scored, text in results:
        row: dict[str, Any] = {"logprob": scored.logprob, "tokens": len(scored.tokens)}
        columns, words = [text], []
        if flags.tokens or flags.words:
            words = score_words(tokenizer, text, scored)
            row["pieces"] = [tokenizer.piece(id) for id in scored.tokens.tolist()]
            row["logprobs"] = scored.logprobs.tolist()
            row["words"] = [word.text for word in words]
            row["word_logprobs"] = [word.logprob for word in words]
            names, values = ("words", "word_logprobs") if flags.words else ("pieces", "logprobs")
            columns = list(map("{} {:.4f}".format, row[names], row[values]))
        if flags.json:
            print_json(row)
        elif words and sys.stdout.isatty():
            _draw(tokenizer, scored.logprob, words)
        else:
            print_text("\t".join([f"{scored.logprob:.4f}", *map(visible, columns)]))


def write_words(model: TextModel, flags: FlagValues) -> None:
    """A row of `--output` for each word of `--input`, after the other fields of its record."""
    require(flags.words, "--output has a row for each word. Add --words.")
    require_new_csv(flags.output)
    read = read_inputs_with_fields(flags.input, flags.text_field or "", model.text_field)
    rows, ahead = itertools.tee(read)
    scored = word_surprisals(model, (text for text, _ in ahead), flags.stride)
    records = (
        extended(fields, {"text_number": number, "word_number": place, **word._asdict()})
        for number, ((_, fields), words) in enumerate(zip(rows, scored, strict=True), 1)
        for place, word in enumerate(words, 1)
    )
    write_csv(flags.output, records)
    print_json({"output": flags.output}) if flags.json else print_text(f"Wrote {flags.output}.")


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


def print_stream(pieces: Iterable[str]) -> None:
    for piece in itertools.chain(pieces, ["\n"]):
        print_text(piece, end="")
        sys.stdout.flush()


def print_results(prompt: str, results: list[Completion], n: int, as_json: bool) -> None:
    """One line for each prompt in JSON, and otherwise one for each text."""
    if as_json:
        every = {"all": [result._asdict() for result in results]} if n > 1 else {}
        print_json({"text": results[0].text, **every})
    else:
        for result in results:
            score = f"{result.score:.4f}\t" if n > 1 and result.score is not None else ""
            print_text(score + visible(prompt + result.text))
    sys.stdout.flush()
