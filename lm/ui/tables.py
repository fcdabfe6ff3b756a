"""A table as CSV, Markdown or LaTeX. Whatever is in a cell stays text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from lm.data.formats.spreadsheet import inert
from lm.readable import one_line

# OT1, which is LaTeX's default encoding, would print the last three as other characters.
_LATEX = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "[": "{[}",  # At the start of a row, these two would be read as options of the `\\` before.
    "*": "{*}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# A bracket starts a link only before a parenthesis, and an underscore within a word is plain.
_MARKDOWN = re.compile(r"[\\`*|<>&~$]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])")

Rows = Iterable[Sequence[str]]


def csv_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in [header, *rows])
    return text.getvalue()


def markdown_table(
    header: Sequence[str], rows: Rows, words: Collection[str], notes: Iterable[str] = ()
) -> str:
    """The columns named in `words` are set to the left. The notes follow as paragraphs."""
    first, *rest = (" | ".join(map(_markdown, row)) for row in [header, *rows])
    rule = " | ".join(":--" if name in words else "--:" for name in header)
    table = "\n".join(f"| {line} |" for line in [first, rule, *rest])
    return "\n\n".join([table, *map(_markdown, notes)]) + "\n"


def latex_table(
    header: Sequence[str], rows: Rows, words: Collection[str], notes: Iterable[str] = ()
) -> str:
    """A `tabular` that needs no package. The notes follow it as comments."""
    columns = "".join("l" if name in words else "r" for name in header)
    first, *rest = (" & ".join(map(_latex, row)) + r" \\" for row in [header, *rows])
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", first, r"\hline", *rest, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", *(f"% {_latex(note)}" for note in notes)]) + "\n"


def _inert(cell: Any) -> Any:
    return inert(one_line(cell)) if isinstance(cell, str) else cell


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in one_line(text))
    return re.sub(r"(?:(?<!\S)|(?<=\{\[\}))-(?=\d)", "$-$", escaped)
