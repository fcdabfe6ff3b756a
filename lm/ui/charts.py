"""Lays lines out for SVG.

Places are shares of the plot and labels stay text, so a chart fits any screen, and the browser
sets any script. A picture from matplotlib would do neither.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.readable import short

UNITS = 1000  # The side of the square that paths are drawn in.
_FEW_POINTS = 20  # A line of no more gets a dot on each.


class Line(NamedTuple):
    name: str
    colour: int
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None
    style: str = ""  # "unfinished", "guide", or "diverged", which has no say in the range of y.


class Mark(NamedTuple):
    x: float
    style: str  # "rollback", "skipped" or "diverged".
    hint: str


class Stroke(NamedTuple):
    line: Line
    path: str
    band: str
    dots: str


class Chart(NamedTuple):
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]  # In percent, as is the `x` of each mark.
    y_ticks: list[tuple[float, str]]
    strokes: list[Stroke]
    marks: list[Mark]


@dataclasses.dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, values: np.ndarray, log: bool = False, margin: float = 0.04) -> "Scale":
        """It holds the finite `values`. It is only logarithmic if they are all positive."""
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        log = bool(log and 0 < low < high / 4)
        if log:
            room = high**margin / low**margin
            return cls(low / room, high * room, log)
        is_flat = math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-300)
        room = 0.1 * (abs(high) or 1) if is_flat else margin * (high - low)
        return cls(low - room, high + room)

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """0 at `low` and 1 at `high`. What is far outside is brought near."""
        with np.errstate(all="ignore"):
            low, high, x = map(np.log if self.log else np.asarray, (self.low, self.high, values))
            return np.asarray(np.clip((x - low) / (high - low), -10, 10))

    def ticks(self) -> list[float]:
        """At most seven round numbers."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for digits in ((1, 2, 5), (1, 3), (1,)):
                every = (digit * 10.0**power for power in powers for digit in digits)
                ticks = [tick for tick in every if self.low <= tick <= self.high]
                if len(ticks) <= 7:
                    break
            return ticks[:: math.ceil(len(ticks) / 7) or 1]
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 6))
        gap = next(unit * digit for digit in (1, 2, 5, 10, 20) if span / (unit * digit) <= 6)
        counts = range(math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9) + 1)
        return [count * gap for count in counts]


def chart(
    lines: Sequence[Line], x: Scale, y: Scale, labels: tuple[str, str], marks: Sequence[Mark] = ()
) -> Chart:
    strokes = []
    for line in lines:
        points, band = _points(x, y, line.x, line.y), ""
        if line.band is not None:
            low, high = (_points(x, y, line.x, edge) for edge in line.band)
            band = _path(low + high[::-1])
        dots = "".join(f"M{point}h0" for point in points) if len(points) <= _FEW_POINTS else ""
        strokes.append(Stroke(line, _path(points), band, dots))
    x_label, y_label = (
        f"{text} (log scale)".strip() if scale.log else text
        for text, scale in zip(labels, (x, y), strict=True)
    )
    return Chart(
        x_label,
        y_label,
        [(percent(x.share(tick)), short(tick, 7)) for tick in x.ticks()],
        [(percent(1 - y.share(tick)), short(tick, 7)) for tick in y.ticks()],
        strokes,
        [mark._replace(x=percent(x.share(mark.x).clip(0, 1))) for mark in marks],
    )


def y_scale(lines: Sequence[Line], log: bool = False) -> Scale:
    """Logarithmic too if the values are so far apart that a linear one would hide most."""
    sound = [line for line in lines if line.style != "diverged"] or lines
    values = np.concatenate([part for line in sound for part in (line.y, *(line.band or ()))])
    finite = values[np.isfinite(values)]
    return Scale.around(values, log or bool(len(finite) and finite.max() > 20 * np.median(finite)))


def percent(share: np.ndarray | float) -> float:
    return round(100 * float(share), 2)


def _points(x: Scale, y: Scale, across: np.ndarray, up: np.ndarray) -> list[str]:
    places = UNITS * np.stack([x.share(across), 1 - y.share(up)], 1)
    return [f"{a:.0f} {b:.0f}" for a, b in places[np.isfinite(places).all(1)]]


def _path(points: Sequence[str]) -> str:
    return f"M{' '.join(points)}" if points else ""
