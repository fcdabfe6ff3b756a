"""Results on stdout, as JSON or as tables, and as soon as their input has arrived."""

import contextlib
import contextvars
import json
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lm.readable import harmless, visible

_LINGER = 0.05  # Seconds that a pipe's batch waits for more after its first item.
_READ_AHEAD = 256  # Items.
_PAUSE = object()

T = TypeVar("T")


def arriving_batches(
    items: Iterable[T], source: str | None, size: int, weigh: Callable[[T], int] = lambda _: 1
) -> Iterator[list[T]]:
    """The `items` that are being read from `source`, in batches that weigh about `size`.

    A file's batches are full. Those of "-" or a named pipe hold what has arrived, so that whoever
    writes a line gets its answer. Stdout is flushed after each.
    """
    is_pipe = source == "-" or (source and os.path.exists(source) and Path(source).is_fifo())
    batch, weight = list[T](), 0
    for item in _with_pauses(items) if is_pipe else items:
        if item is not _PAUSE:
            batch.append(item)
            weight += weigh(item)
        if batch and (item is _PAUSE or weight >= size):
            yield batch
            sys.stdout.flush()
            batch, weight = [], 0
    if batch:
        yield batch


def _with_pauses(items: Iterable[T]) -> Iterator[Any]:
    """`items`, with `_PAUSE` wherever the next is slow to come. A thread does the waiting."""
    arrived: queue.Queue[Any] = queue.Queue(_READ_AHEAD)

    # At exit Python would close a stdin that nothing holds, and abort if it is being read.
    def read(stdin: object = sys.stdin) -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(StopIteration())
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True).start()
    while True:
        item, until = arrived.get(), time.monotonic() + _LINGER
        with contextlib.suppress(queue.Empty):
            while not isinstance(item, BaseException):
                yield item
                item = arrived.get(timeout=max(until - time.monotonic(), 0))
        yield _PAUSE
        if isinstance(item, StopIteration):
            return
        if isinstance(item, BaseException):
            raise item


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
