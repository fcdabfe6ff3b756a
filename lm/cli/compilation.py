"""Keeps compiled programs between commands, so that a second start compiles nothing."""

import atexit
import contextlib
import functools
import logging
import os
import re
import time
import warnings
from pathlib import Path
from typing import Any

_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)'")

_log = logging.getLogger(__name__)


def use_cache() -> None:
    """Call it before importing jax, whose own variables take precedence."""
    from lm.storage import cache_bytes, cache_dir

    own = cache_dir() / "compiled"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(own))
    if folder == str(own):
        atexit.register(_evict, own, cache_bytes() / 10, since=time.time())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    usual = warnings.showwarning

    def show(message: Warning | str, *place: Any, **more: Any) -> None:
        if not (trouble := _TROUBLE.match(str(message))):
            return usual(message, *place, **more)
        _say_once(folder)
        if trouble[1] == "reading":  # jax would never replace a damaged entry.
            with contextlib.suppress(OSError):
                for entry in Path(folder).glob(f"{trouble[2]}-*"):
                    entry.unlink()
        return None

    warnings.showwarning = show


def _evict(folder: Path, room: float, since: float) -> None:
    """If a program was added, deletes those read longest ago. A run has its own in memory.

    jax's own limit lists the folder at each compilation, and fails on a read-only cache and on the
    entries that were written without a limit.
    """
    with contextlib.suppress(OSError):
        if folder.stat().st_mtime < since:
            return
        entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
        for entry in sorted(entries, key=lambda entry: -entries[entry].st_atime):
            if (room := room - entries[entry].st_size) < 0:
                entry.unlink(missing_ok=True)


@functools.cache
def _say_once(folder: str) -> None:
    _log.info("The compilation cache in %s is damaged or read-only. That only costs time.", folder)
