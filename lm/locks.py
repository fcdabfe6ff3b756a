"""Locks that end with their owner, however it dies, on any file system or in a bucket.

Where `flock` holds across hosts, the kernel sees to that. Elsewhere the lock is a lease: its owner
keeps rewriting the file, and anybody may take over one that has fallen silent. No clocks are
compared. An owner that had only stalled learns of its loss from `is_lost`, before it writes.
"""

import contextlib
import errno
import fcntl
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from etils import epath

from lm import storage

RUN_FILE = ".lock"  # In the directory of a run or a sweep.
BEAT_SECONDS = 5.0
SILENT_BEATS = 4  # After so many, an owner counts as dead.

_NO_FLOCK = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)
_MOUNTS = Path("/proc/self/mounts")
# With these options of Lustre and NFS, `flock` succeeds but other hosts do not see it.
_ONE_HOST = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}

_owners: dict[epath.Path, str] = {}  # The name under which this process holds each lease.

_log = logging.getLogger(__name__)


class Busy(Exception):
    """The lock's owner is alive."""


@contextlib.contextmanager
def hold(file: storage.PathLike, wait: bool = False) -> Iterator[None]:
    """Holds the lock `file`, and makes its folder. Raises `Busy`, unless it is to `wait`."""
    path = storage.as_path(file)
    with contextlib.ExitStack() as stack:
        announced = False
        while True:
            try:
                if storage.is_remote(path) or not stack.enter_context(flock(path)):
                    stack.enter_context(_lease(path, quiet=announced))
                break
            except Busy:
                if not wait:
                    raise
            stack.close()
            if not announced:
                _log.info("Waiting for the process that holds %s.", path)
            announced = True
            time.sleep(BEAT_SECONDS / 50)
        yield


def is_lost(file: storage.PathLike) -> bool:
    """Whether this process took `file` as a lease, and no longer has it."""
    path = storage.as_path(file)
    owner = _owners.get(path)
    return owner is not None and not _read(path).startswith(owner)


def is_held(file: storage.PathLike) -> bool:
    """Whether its owner is alive. It writes nothing, and does not wait for a lease's next beat."""
    path = storage.as_path(file)
    try:
        if _read(path):
            return bool(time.time() - path.stat().mtime < BEAT_SECONDS * SILENT_BEATS)
        if not storage.is_remote(path):
            with open(path, "rb") as reader:
                fcntl.flock(reader.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def share(file: IO[bytes]) -> None:
    """Makes `flock` raise `Busy` until `file`, and every memory map of it, is closed."""
    with contextlib.suppress(OSError):  # `flock` then gives False.
        fcntl.flock(file.fileno(), fcntl.LOCK_SH)


@contextlib.contextmanager
def flock(path: epath.Path) -> Iterator[bool]:
    """Raises `Busy` if `path` is held or shared. Gives False where other hosts are not kept out.

    filelock's stand-in for that case is a file that only its owner's host can clear.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if not _ONE_HOST & _mount_options(path):
        with open(path, "ab") as file:
            try:
                fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(path) from None
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
            else:
                try:
                    yield True
                finally:  # Closing would not do, as a forked child may share the descriptor.
                    fcntl.flock(file.fileno(), fcntl.LOCK_UN)
                return
    yield False


def _mount_options(path: epath.Path) -> set[str]:
    lines = os.fsdecode(_MOUNTS.read_bytes()).splitlines() if _MOUNTS.exists() else []
    options = {Path(row[1].replace(r"\040", " ")): row[3] for row in map(str.split, lines)}
    places = Path(path).resolve().parents
    return set(next((options[place] for place in places if place in options), "").split(","))


@contextlib.contextmanager
def _lease(path: epath.Path, quiet: bool) -> Iterator[None]:
    owner, released = uuid.uuid4().hex, threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # Whatever failed, the next beat tries again.
                if _read(path).startswith(owner):
                    _write(path, f"{owner} {time.time_ns()}")

    _claim(path, owner, quiet)
    _owners[path] = owner
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        _owners.pop(path, None)
        with contextlib.suppress(Exception):  # A lease that stays behind runs out by itself.
            if _read(path).startswith(owner):
                path.unlink()


def _claim(path: epath.Path, owner: str, quiet: bool) -> None:
    if seen := _read(path):
        if not quiet:
            _log.info("%s is locked. Waiting to see whether its owner is alive.", path.parent)
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            if not (now := _read(path)):
                break
            if now != seen:
                raise Busy(path)
    _write(path, owner)
    time.sleep(BEAT_SECONDS / 2)  # Of two that start together, the later writer wins.
    if _read(path) != owner:
        raise Busy(path)


def _write(path: epath.Path, text: str) -> None:
    """Whole, as a reader would take an empty file for a free lock. An object always is."""
    if storage.is_remote(path):
        path.write_text(text)
    else:
        storage.write_bytes(path, text.encode())


def _read(path: epath.Path) -> str:
    while storage.exists(path):
        with contextlib.suppress(FileNotFoundError):  # Replaced or deleted while being read.
            return path.read_bytes().decode(errors="replace")
    return ""
