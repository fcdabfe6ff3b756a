"""A run's written record: `metrics.jsonl`, the same as TensorBoard events, and `events.jsonl`."""

import json
import logging
import math
import os
import time
from typing import Any

from etils import epath

from lm import storage
from lm.errors import UserError
from lm.storage import read_rows
from lm.training import tensorboard
from lm.training.lock import confirm_lock

Row = dict[str, Any]

_log = logging.getLogger(__name__)


class Journal:
    """Does nothing unless it is `active`, as it is in process 0 alone."""

    def __init__(self, workdir: storage.PathLike, active: bool = True):
        self._workdir, self._active = storage.as_path(workdir), active
        self._logs: list[_Log] = []

    def rewind(self, step: int) -> None:
        """Opens the metrics, and drops those after `step` so that each step stands once."""
        path, board = self._workdir / "metrics.jsonl", self._workdir / "tensorboard"
        rows = [row for row in read_rows(path) if row["step"] <= step]
        outdated = list(board.glob("events.out.tfevents.*")) if board.exists() else []
        self._logs = [
            _Log(path, b"".join(map(_line, rows))),
            _Log(
                board / f"events.out.tfevents.{time.time_ns()}.lm",
                tensorboard.header() + b"".join(map(_scalars, rows)),
            ),
        ]
        for old in outdated:
            old.unlink()

    def set_aside(self) -> None:
        """Keeps the metrics of a run that has no checkpoint to go on from."""
        path = self._workdir / "metrics.jsonl"
        if rows := read_rows(path):
            kept = path.with_name(f"metrics.jsonl.until-{rows[-1]['step']}")
            path.replace(kept)
            _log.warning("There is no checkpoint, so training begins again. See also %s.", kept)

    def write(self, row: Row) -> None:
        if not storage.is_remote(self._workdir):  # A bucket sees nothing until `sync`.
            confirm_lock(self._workdir)
        for log, encode in zip(self._logs, (_line, _scalars), strict=False):
            log.append(encode(row))

    def event(self, event: Row) -> None:
        """Records `event` once, however often a restart leads to it again."""
        path = self._workdir / "events.jsonl"
        if self._active and event not in (events := read_rows(path)):
            _Log(path, b"".join(map(_line, [*events, event])))

    def withdraw(self, kind: str) -> None:
        """Drops the events of a `kind` that no longer holds."""
        path = self._workdir / "events.jsonl"
        events = read_rows(path)
        if (kept := [event for event in events if event["event"] != kind]) != events:
            _Log(path, b"".join(map(_line, kept)))

    def sync(self) -> None:
        for log in self._logs:
            log.sync()


class _Log:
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


def _line(row: Row) -> bytes:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite).encode() + b"\n"


def _scalars(row: Row) -> bytes:
    return tensorboard.scalars(row["step"], {k: v for k, v in row.items() if isinstance(v, float)})
