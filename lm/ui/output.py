"""Results on stdout, as JSON or as tables."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from lm.readable import harmless, visible


def print_json(value: Any) -> None:
    """Prints one line of strict JSON: infinity is the string `Infinity`, and NaN is null."""
    print(json.dumps(_finite(value), allow_nan=False))


def print_text(text: str, end: str = "\n") -> None:
    """Prints prose with its lines and tabs, and spells out whatever could drive a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), end=end)


def print_table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    from rich.cells import cell_len

    cells = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True))
        print_text("  ".join(padded).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else visible(str(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def print_scores(figures: dict[str, Any], json: bool) -> None:
    if json:
        print_json(figures)
        return
    print_table(row for row in figures.items() if row[0] != "sections")
    if "sections" in figures:
        print()
        print_table(figures["sections"].items(), ("section", "accuracy"))
