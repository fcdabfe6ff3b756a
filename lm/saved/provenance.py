"""How and where each start of a run was made, and so where its relative paths lead."""

import datetime
import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

import lm
from lm import storage

FILE = "provenance.jsonl"
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece", "numpy")


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"lm": lm.__version__, "python": platform.python_version(), **libraries}


@functools.cache
def commit() -> str | None:
    """That of lm's own checkout, with `-dirty` after an edit, or the one that pip installed."""
    root = Path(lm.__file__).resolve().parent.parent
    try:
        if not ((root / ".git").exists() and (root / "pyproject.toml").exists()):
            source = importlib.metadata.distribution("lm").read_text("direct_url.json")
            return str(json.loads(source or "{}")["vcs_info"]["commit_id"])
        status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
        lines = subprocess.check_output(status, cwd=root, stderr=subprocess.DEVNULL).splitlines()
    except (OSError, subprocess.CalledProcessError, ImportError, KeyError):
        return None
    is_edited = not all(line.startswith(b"#") for line in lines)
    return lines[0].split()[-1].decode() + "-dirty" * is_edited


def starts(run: epath.Path) -> list[dict[str, Any]]:
    return storage.read_rows(run / FILE)


def note_start(run: epath.Path, devices: list[str], data: dict[str, str]) -> None:
    start = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "cwd": os.getcwd(),
        "workdir": str(run),
        "versions": versions(),
        "commit": commit(),
        "devices": devices,
        "data": data,
    }
    earlier = (run / FILE).read_bytes() if (run / FILE).exists() else b""
    storage.write_bytes(run / FILE, earlier + json.dumps(start).encode() + b"\n")


def release(start: dict[str, Any]) -> str:
    """lm's version and commit at that start, as in `0.2.0+89eb3f9`."""
    version, made_at = start.get("versions", {}).get("lm", ""), start.get("commit") or ""
    return f"{version}+{made_at[:7]}{made_at[40:]}".rstrip("+")


def found_from(run: epath.Path, name: str, exists: Callable[[str], bool]) -> str:
    """A path of the run's config, as it must be spelt here. One that is lost stays as it is."""
    if not name or os.path.isabs(os.path.expanduser(name)):
        return name
    for folder in dict.fromkeys(_working_directories(run)):
        place = name if folder == os.getcwd() else os.path.normpath(os.path.join(folder, name))
        if exists(place):
            return place
    return name


def _working_directories(run: epath.Path) -> Iterator[str]:
    """The likeliest first. A project may have been moved whole, with its runs."""
    is_local = not storage.is_remote(run)
    for start in reversed(starts(run)):
        cwd, workdir = start.get("cwd"), start.get("workdir")
        if isinstance(cwd, str) and isinstance(workdir, str):
            if is_local and Path(workdir).is_relative_to(cwd):
                yield os.path.normpath(os.path.join(run, os.path.relpath(cwd, workdir)))
            yield cwd
    yield os.getcwd()
    if is_local:  # Release 0.1 did not record it, and most runs lie under it.
        yield from map(str, run.parents)
