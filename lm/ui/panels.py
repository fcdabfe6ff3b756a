"""The parts that a page is made of. They hold plain text, and the templates escape it."""

from collections.abc import Sequence
from typing import NamedTuple

from lm.ui.charts import Chart


class Note(NamedTuple):
    """What is missing from the page, and why."""

    text: str


class Figures(NamedTuple):
    caption: str
    values: dict[str, str]


class Listing(NamedTuple):
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Samples(NamedTuple):
    title: str
    caption: str
    texts: Sequence[str]


class Shaded(NamedTuple):
    text: str
    shade: float  # From 0 to 1.
    hint: str = ""  # Shown under the pointer.


class Passage(NamedTuple):
    title: str
    caption: str
    pieces: Sequence[Shaded]


class Matrix(NamedTuple):
    title: str
    caption: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Sequence[Sequence[Shaded]]


class Plot(NamedTuple):
    title: str
    caption: str
    charts: dict[str, Chart]  # One is shown at a time, as the reader chooses an x axis.
    legend: Sequence[tuple[str, int]] = ()  # Names and their colours.


class Point(NamedTuple):
    text: str
    x: float  # In percent, from the left.
    y: float  # From the top.
    labelled: bool


class Cloud(NamedTuple):
    title: str
    caption: str
    points: Sequence[Point]


class Arc(NamedTuple):
    start: float  # In pixels from the left: at the head,
    end: float  # and at the word that depends on it.
    height: float
    label: str
    is_wrong: bool
    hint: str


class Diagram(NamedTuple):
    words: Sequence[tuple[float, str]]  # Each with the place of its middle.
    arcs: Sequence[Arc]
    width: float
    height: float


class Trees(NamedTuple):
    title: str
    caption: str
    diagrams: Sequence[Diagram]


Panel = Note | Figures | Listing | Samples | Passage | Matrix | Plot | Cloud | Trees


def number(value: object) -> str:
    if isinstance(value, float):
        if 1e-3 <= abs(value) < 1:
            return f"{value:.4f}"
        return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:#.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
