"""Lays a table out, so that on any screen no column is clipped and no number wraps."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

TABLE_WIDTHS = (260, 340, 480, 600, 720, 840, 950, 1050, 1200)  # No card has the last.

_FIGURE = re.compile(r"[-+\u2212]?([\d.].{0,28})?")
_CHARACTER, _GAP, _BADGE = 8.7, 14, 18  # In pixels, with a wide font.
_PROSE, _FIRST_PROSE = 13, 22  # The characters that a column which wraps still gets.


class Layout(NamedTuple):
    styles: list[str]  # Of each column: "figure", "name", or "prose", which alone wraps.
    width: int  # In a card that is narrower, each row becomes a block of labelled values.


def pieces(name: str) -> list[str]:
    """Cut before each number of a `key=number`, so that a line breaks there and not in it."""
    return re.split(r"(?<==)(?=[-\d.])", name)


def layout(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Layout:
    styles, width = [], 0.0
    for place, name in enumerate(header):
        cells = [row[place] for row in rows]
        longest, text = max(map(cell_len, cells), default=0), "".join(cells)
        if place and ", " not in text and all(map(_FIGURE.fullmatch, cells)):
            styles.append("figure")
        elif longest > 40 or ", " in text or (longest > 24 and " " in text and not place):
            styles.append("prose")
            longest = _PROSE if place else _FIRST_PROSE
        else:
            styles.append("name")
        word = max(map(cell_len, name[:80].split()), default=0)
        width += _CHARACTER * max(longest, word) + _GAP + _BADGE * (name in ("status", "verdict"))
    return Layout(styles, next((w for w in TABLE_WIDTHS if w >= width - _GAP), TABLE_WIDTHS[-1]))
