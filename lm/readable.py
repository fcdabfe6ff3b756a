"""Text and numbers as people are shown them, in a terminal or on a page."""

import html
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters but for the tab and the line feed, what reorders the text around it, and the
# surrogates that stand for a file name's undecodable bytes.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def harmless(text: str) -> str:
    """As `visible`, but it keeps lines, tabs, and the joiners and spaces that scripts need."""
    return _HARMFUL.sub(lambda match: visible(match[0]), text)


def visible(text: str) -> str:
    """Spells out line breaks and control characters, so that a text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """With a space for each line break or control character, as in a label."""
    return "".join(character if character.isprintable() else " " for character in text)


def excerpt(text: str, characters: int = 300) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "\u2026"


def short(value: float, digits: int = 3) -> str:
    """As in 0.25, 1.5k or 20M."""
    value = float(f"{value:.{digits}g}")
    power = int(math.log10(abs(value)) // 3) if 1000 <= abs(value) < 1e24 else 0
    return f"{value / 1000**power:.{digits}g}{_PREFIXES[power]}".replace("e-0", "e-")


def brief(model: Any) -> str:
    """A model's `repr`. A dataclass's own would list every weight."""
    about = f"{model.kind.replace('_', ' ')}, {model.parameters:,} parameters"
    return f"<{type(model).__name__} {model.name!r}: {about}>"


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def as_html(parts: Iterable[str | tuple[Sequence[Any], Iterable[Sequence[Any]]]]) -> str:
    """For a notebook: sentences, and tables as a header and rows."""

    def row(tag: str, cells: Sequence[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return "".join(
        f"<p>{html.escape(part)}</p>"
        if isinstance(part, str)
        else f"<table>{row('th', part[0])}{''.join(row('td', own) for own in part[1])}</table>"
        for part in parts
    )
