"""What a run tells of its progress: files of metrics, a progress bar, and a trace."""

import contextlib
import datetime
import functools
import html
import itertools
import json
import logging
import math
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import rich.console
import rich.progress
from etils import epath

from lm import storage
from lm.errors import UserError
from lm.metrics.mean import Mean
from lm.readable import in_notebook
from lm.storage import read_rows
from lm.training.processes import confirm_lock

Metrics = dict[str, Any]  # One row of `metrics.jsonl`.

_SECONDS_PER_LINE = 5.0
_BYTES, _FLOAT, _DOUBLE = 2, 5, 1  # Protocol buffers' wire types. That of an integer is 0.

_log = logging.getLogger(__name__)


class RunLog:
    """`metrics.jsonl`, the same as TensorBoard events, and `events.jsonl`.

    It does nothing unless it is `active`, as it is in process 0 alone.
    """

    def __init__(self, workdir: storage.PathLike, active: bool = True):
        self._workdir, self._active = storage.as_path(workdir), active
        self._files: list[_GrowingFile] = []

    def rewind(self, step: int) -> None:
        """Opens the metrics, and drops those after `step` so that each step stands once."""
        path, board = self._workdir / "metrics.jsonl", self._workdir / "tensorboard"
        rows = [row for row in read_rows(path) if row["step"] <= step]
        outdated = list(board.glob("events.out.tfevents.*.lm")) if board.exists() else []
        self._files = [
            _GrowingFile(path, b"".join(map(_line, rows))),
            _GrowingFile(
                board / f"events.out.tfevents.{time.time_ns()}.lm",
                _event(_message(3, b"brain.Event:2")) + b"".join(map(_scalars, rows)),
            ),
        ]
        for old in outdated:
            old.unlink()

    def row(self, step: int) -> Metrics:
        rows = read_rows(self._workdir / "metrics.jsonl")
        return next((row for row in rows if row["step"] == step), {})

    def set_aside(self) -> None:
        """Keeps the metrics of a run that has no checkpoint to go on from."""
        path = self._workdir / "metrics.jsonl"
        if rows := read_rows(path):
            kept = path.with_name(f"metrics.jsonl.until-{rows[-1]['step']}")
            path.replace(kept)
            _log.warning("There is no checkpoint, so training begins again. See also %s.", kept)

    def copy_metrics(self, target: epath.Path, last_step: int) -> None:
        rows = read_rows(self._workdir / "metrics.jsonl")
        _GrowingFile(target, b"".join(_line(row) for row in rows if row["step"] <= last_step))

    def write(self, row: Metrics) -> None:
        if not storage.is_remote(self._workdir):  # A bucket sees nothing until `sync`.
            confirm_lock(self._workdir)
        for file, encode in zip(self._files, (_line, _scalars), strict=False):
            file.append(encode(row))

    def event(self, event: dict[str, Any]) -> None:
        """Records `event` once, however often a restart leads to it again."""
        path = self._workdir / "events.jsonl"
        if self._active and event not in (events := read_rows(path)):
            _GrowingFile(path, b"".join(map(_line, [*events, event])))

    def keep_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """They replace any of this step or a later one, which a restart has undone."""
        if self._active and samples:
            path = self._workdir / "samples.jsonl"
            rows = [row for row in read_rows(path) if row["step"] < step]
            rows += [{"step": step, **sample} for sample in samples]
            _GrowingFile(path, b"".join(map(_line, rows)))

    def withdraw(self, kind: str) -> None:
        """Drops the events of a `kind` that no longer holds."""
        path = self._workdir / "events.jsonl"
        events = read_rows(path)
        if (kept := [event for event in events if event["event"] != kind]) != events:
            _GrowingFile(path, b"".join(map(_line, kept)))

    def sync(self) -> None:
        for file in self._files:
            file.sync()


@contextlib.contextmanager
def show_progress(steps: int) -> Iterator[Callable[[Metrics], None]]:
    """A hook for `train` that shows a bar on a terminal or in a notebook, or else plain lines."""
    display = _Display(steps)
    with display.bar if display.on_terminal else contextlib.nullcontext():
        yield display


class _Display:
    def __init__(self, steps: int):
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self.on_terminal, self._steps = sys.stderr.isatty(), steps
        self._task = self.bar.add_task("compiling", total=steps)
        self._cell: Any = None
        if in_notebook():  # There rich's bar would need ipywidgets.
            from IPython.display import display

            self._cell = display({"text/plain": "compiling"}, raw=True, display_id=True)
        self._first: tuple[int, float] | None = None
        self._last_row = self._last_shown = -math.inf

    def __call__(self, row: Metrics) -> None:
        shown, now = _shown(row), time.monotonic()
        speed = f"  {row['tokens_per_second']:,.0f} tokens/s, {row['share_of_peak']:.0%} of peak"
        text = self._show(row["step"], f"{shown} {row[shown]:.4f}{speed}")
        if f"valid_{shown}" in row:
            _log.info("%s  valid_%s %.4f", text, shown, row[f"valid_{shown}"])
        elif not self.on_terminal and now - self._last_row >= _SECONDS_PER_LINE:
            _log.info("%s", text)
            self._last_row = now

    def after_step(self, step: int, metrics: Mapping[str, Mean]) -> None:
        """Shows the first step, and slow ones, which would leave a long wait for the next row."""
        if time.monotonic() - self._last_shown >= _SECONDS_PER_LINE:
            text = self._show(step, f"{_shown(metrics)} {metrics[_shown(metrics)].value:.4f}")
            if not self.on_terminal:
                _log.info("%s", text)

    def _show(self, step: int, figures: str) -> str:
        text, now = f"step {step}/{self._steps}  {figures}", time.monotonic()
        if self._first is None or step <= self._first[0]:
            self._first = step, now
        else:
            left = (now - self._first[1]) / (step - self._first[0]) * (self._steps - step)
            text += f"  {datetime.timedelta(seconds=round(left))} left"
        self.bar.update(self._task, completed=step, description=text)
        if self._cell:
            bar = f'<progress value="{step}" max="{self._steps}"></progress> {html.escape(text)}'
            self._cell.update({"text/html": bar, "text/plain": text}, raw=True)
        self._last_shown = now
        return text


def _shown(metrics: Mapping[str, Any]) -> str:
    return "reward" if "reward" in metrics else "loss"  # A policy gradient's loss says nothing.


@contextlib.contextmanager
def profile(folder: storage.PathLike | None) -> Iterator[list[Callable[[Metrics], None]]]:
    """Hooks for `train` that trace from its first logged row, when all is compiled, to the next."""
    rows = itertools.count()

    def hook(row: Metrics) -> None:
        if (number := next(rows)) == 0:
            tracing.callback(_log.info, "The trace is in %s. Open it in XProf or Perfetto.", folder)
            tracing.enter_context(jax.profiler.trace(str(folder), create_perfetto_trace=True))
        elif number == 1:
            tracing.close()

    with contextlib.ExitStack() as tracing:
        yield [hook] if folder else []


class _GrowingFile:
    """A file that begins as `content` and grows. A bucket cannot append, so `sync` uploads."""

    def __init__(self, path: epath.Path, content: bytes):
        self._path, self._remote = path, storage.is_remote(path)
        self._content = bytearray(content if self._remote else b"")
        storage.write_bytes(self._path, content)

    def append(self, data: bytes) -> None:
        if self._remote:
            self._content += data
            return
        try:
            with open(self._path, "ab") as file:
                file.write(data)
        except OSError as error:
            if error.errno not in storage.LASTING:
                raise
            raise UserError(
                f"Could not write {self._path}: {error.strerror}. The checkpoints are whole. If "
                "the disk is full, free some space and run the same command again."
            ) from error

    def sync(self) -> None:
        if self._remote:
            storage.write_bytes(self._path, bytes(self._content))
        else:
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())


def _line(row: dict[str, Any]) -> bytes:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite).encode() + b"\n"


def _scalars(row: Metrics) -> bytes:
    """As a TensorBoard event, which is a few protocol-buffer fields in a TFRecord frame.

    The usual writers import torch or TensorFlow if they find them, and open buckets by themselves.
    """
    summary = b"".join(
        _message(1, _message(1, tag.encode()) + _key(2, _FLOAT) + _float32(value))
        for tag, value in row.items()
        if isinstance(value, float)
    )
    return _event(_key(2, 0) + _varint(row["step"]) + _message(5, summary))


def _event(fields: bytes) -> bytes:
    data = _key(1, _DOUBLE) + struct.pack("<d", time.time()) + fields
    return b"".join(part + _masked_crc(part) for part in (struct.pack("<Q", len(data)), data))


def _message(field: int, data: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(data)) + data


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _float32(value: float) -> bytes:
    return struct.pack("<f", value * float("inf") if abs(value) > 3e38 else value)


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc32c_of_byte((crc ^ byte) & 255) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)


@functools.cache
def _crc32c_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc
