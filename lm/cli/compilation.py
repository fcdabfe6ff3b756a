"""Keeps compiled programs between commands, so that a second start compiles nothing."""

import contextlib
import functools
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)'")

_log = logging.getLogger(__name__)


def use_cache() -> None:
    """Call it before importing jax, whose own variables take precedence."""
    from lm.storage import cache_dir

    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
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


@functools.cache
def _say_once(folder: str) -> None:
    _log.info("The compilation cache in %s is damaged or read-only. That only costs time.", folder)
