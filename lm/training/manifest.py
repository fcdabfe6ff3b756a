"""A checkpoint's account of itself: its arrays, its files, the run's progress, and its own hash."""

import hashlib
import json
import os
from typing import Any

from etils import epath

from lm import storage
from lm.errors import require
from lm.training.checksums import checksums

FORMAT = 1
_FILE = "manifest.json"
_HASHED_BYTES = 1 << 28  # The smallest files are hashed. Larger ones hold arrays, which have sums.

Manifest = dict[str, Any]


class Damaged(Exception):
    """A checkpoint is shown not to be what was written. Failing to read it does not show that."""


def describe(arrays: dict[str, Any]) -> dict[str, list[Any]]:
    """Each array's shape, type and checksum."""
    return {name: [*layout(arrays[name]), total] for name, total in checksums(arrays).items()}


def write(checkpoint: epath.Path, record: Manifest) -> None:
    paths = storage.files_under(checkpoint)
    files, room = {}, _HASHED_BYTES
    for size, path in sorted((path.stat().length, path) for path in paths):
        room -= size
        name = os.fspath(path).removeprefix(f"{checkpoint}/")
        files[name] = [size, _hash(path.read_bytes()) if room >= 0 else None]
    manifest = {"format": FORMAT, **record, "files": files}
    storage.write_json(checkpoint / _FILE, manifest | {"sha256": _signature(manifest)})


def read(checkpoint: epath.Path) -> Manifest:
    try:
        content = (checkpoint / _FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged("its manifest is missing") from error
    try:
        manifest = json.loads(content)
        intact = manifest.pop("sha256") == _signature(manifest)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"its manifest cannot be read: {error}") from error
    if not intact:
        raise Damaged("its manifest does not match its hash")
    require(
        manifest["format"] <= FORMAT,
        f"{checkpoint} has a newer format than this release reads. Upgrade lm.",
    )
    return dict(manifest)


def verify_files(checkpoint: epath.Path, manifest: Manifest) -> None:
    for name, (size, digest) in manifest["files"].items():
        path = checkpoint / name
        try:
            found = storage.size_of(path)
            intact = found == size and (not digest or _hash(path.read_bytes()) == digest)
        except FileNotFoundError:  # Its run has pruned it just now.
            found = None
        if found is None:
            raise Damaged(f"{name} is missing")
        if found != size:
            raise Damaged(f"{name} has {found:,} bytes and not {size:,}")
        if not intact:
            raise Damaged(f"{name} does not match its checksum")


def verify_arrays(arrays: dict[str, Any], manifest: Manifest) -> None:
    for name, description in describe(arrays).items():
        if description != manifest["arrays"][name]:
            raise Damaged(f"{name} does not match its checksum")


def layout(x: Any) -> list[Any]:
    return [list(x.shape), x.dtype.name]


def require_same_layout(saved: dict[str, list[Any]], wanted: dict[str, Any], source: str) -> None:
    """`saved` gives each name's shape and type, and `wanted` its array."""
    for name in sorted(saved.keys() | wanted.keys()):
        there = saved[name][:2] if name in saved else "missing"
        here = layout(wanted[name]) if name in wanted else "missing"
        require(
            there == here,
            f"{source} does not fit this model: {name} is {there} there and {here} here. Use the "
            "code and the settings that made it.",
        )


def _signature(manifest: Manifest) -> str:
    return _hash(json.dumps(manifest, sort_keys=True).encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
