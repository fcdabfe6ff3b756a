"""A run's checkpoints as files: which there are, which is best, and whether each is intact.

`STEP/arrays` is orbax's, and `STEP/manifest.json` vouches for it: its arrays, its files, the run's
progress, and its own hash. While a file `STEP.pending` exists, `STEP` is being written or deleted
and is no checkpoint. So nothing depends on an atomic rename, which buckets lack.

Parameters that do not learn lie once in `frozen-HASH`, which is laid out and written as a `STEP`
is, and which the manifests of the steps name. This module needs no jax.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import os
from collections.abc import Iterable
from typing import Any

from etils import epath

from lm import storage
from lm.errors import require

FORMAT = 2  # A checkpoint that holds all its own arrays has format 1.
FILE, _PENDING = "manifest.json", ".pending"
COOLED = "cooled"  # Marks the checkpoints of a cooldown that a longer run has left behind.
_HASHED_BYTES = 1 << 28  # The smallest files are hashed. Larger ones hold arrays, which have sums.

Manifest = dict[str, Any]

_log = logging.getLogger(__name__)


class Damaged(Exception):
    """A checkpoint is shown not to be what was written. Failing to read it does not show that."""


class CheckpointFiles:
    """A manifest's `valid_loss` is the metric of `best_by`, negated if higher is better."""

    def __init__(self, workdir: storage.PathLike):
        self.directory = storage.as_path(workdir) / "checkpoints"

    def steps(self) -> list[int]:
        names = self._names()
        return sorted(int(n) for n in names if n.isdecimal() and n + _PENDING not in names)

    def find(self, step: str) -> str:
        """The folder that `RUN@STEP` means. One that was set aside goes by its whole name."""
        found = next((name for name in (step, f"{step}.{COOLED}") if name in self._kept()), "")
        require(found, f"{self.directory.parent} has no checkpoint {step}. {self.listing()}")
        return found

    def listing(self) -> str:
        kept = ", ".join(self._kept()) or "none"
        return f"It has kept these: {kept}. A run keeps more with a higher train.keep."

    def manifest(self, step: int | str) -> Manifest:
        return read(self.directory / str(step))

    def manifests(self) -> dict[int, Manifest]:
        """Those that can be read, by step."""
        found = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                found[step] = self.manifest(step)
        return found

    def ranked(self) -> list[int]:
        """The steps, from the best in validation to the worst. Among equals the later is better."""
        manifests = self.manifests()
        losses = {step: saved["valid_loss"] for step, saved in manifests.items()}
        losses |= {step: loss for step, loss in _ends(manifests).items() if step in losses}

        def rank(step: int) -> tuple[float, int]:
            loss = losses.get(step, -math.inf)  # Unreadable ones first, to warn of them.
            return math.inf if loss is None else loss, -step

        return sorted(self.steps(), key=rank)

    def best(self) -> int | None:
        """The first of `ranked` whose manifest can be read."""
        readable = self.manifests()
        return next((step for step in self.ranked() if step in readable), None)

    def to_average(self) -> list[int]:
        """The steps, newest first. In a lengthened run, those up to the best of its ends."""
        manifests, steps = self.manifests(), self.steps()[::-1]
        if ends := set(_ends(manifests)):
            ends |= {step for step, saved in manifests.items() if is_end(saved)}
        last = next((step for step in self.ranked() if step in ends), math.inf)
        return [step for step in steps if step <= last]

    def verify_files(self, step: int | str, saved: Manifest) -> None:
        """Those of the step, and those of its frozen weights."""
        verify_files(self.directory / str(step), saved)
        if "frozen" in saved:
            folder = self.directory / saved["frozen"]["folder"]
            try:
                verify_files(folder, read(folder))
            except Damaged as error:
                raise Damaged(f"in its frozen weights, {folder.name}, {error}") from error

    def warn(self, step: int, error: Damaged) -> None:
        if step in self.steps():  # Otherwise its run has pruned it while it was read.
            _log.warning("The checkpoint %s is damaged: %s.", self.directory / str(step), error)

    def none_left(self) -> str:
        shared = {m["frozen"]["folder"] for m in self.manifests().values() if "frozen" in m}
        return (
            f"Every checkpoint in {self.directory} is damaged. Restore one from a copy, or train "
            "again in another directory."
        ) + "".join(
            f" If the damage is in {name}, copy that folder from any run with the same frozen "
            "weights: one step in a new --workdir writes it."
            for name in shared
        )

    def set_aside(self, step: int | str, reason: str) -> None:
        names = (f"{step}.{reason}{f'.{n}' if n else ''}" for n in itertools.count())
        target = self.directory / next(name for name in names if name not in self._names())
        (self.directory / str(step)).rename(target)
        _log.warning("The %s checkpoint is kept as %s.", reason, target)

    def delete(self, steps: Iterable[int | str]) -> None:
        for step in steps:
            self._mark_pending(step)
            self._remove(str(step))

    def clear_unfinished(self) -> None:
        for name in self._names():
            if name.endswith(_PENDING):
                self._remove(name.removesuffix(_PENDING))

    def _kept(self) -> list[str]:
        names = self._names()
        whole = {n for n in names if n + _PENDING not in names and not n.endswith(_PENDING)}
        steps = {name: step for name in whole if (step := name.partition(".")[0]).isdecimal()}
        return sorted(steps, key=lambda name: (int(steps[name]), name))

    def _names(self) -> set[str]:
        present = storage.children(self.directory) if storage.exists(self.directory) else []
        return {path.name for path in present}

    def _mark_pending(self, step: int | str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / f"{step}{_PENDING}").write_bytes(b"")

    def _remove(self, name: str) -> None:
        (self.directory / name).rmtree(missing_ok=True)
        (self.directory / f"{name}{_PENDING}").unlink(missing_ok=True)

    def _commit(self, name: str, record: Manifest) -> None:
        write(self.directory / name, record)
        (self.directory / f"{name}{_PENDING}").unlink()


def is_end(saved: Manifest) -> bool:
    """Whether the run finished at this checkpoint."""
    return bool(saved["progress"]["step"] == saved["progress"]["steps"])


def write(checkpoint: epath.Path, record: Manifest) -> None:
    paths = storage.files_under(checkpoint)
    files, room = {}, _HASHED_BYTES
    for size, path in sorted((path.stat().length, path) for path in paths):
        room -= size
        name = os.fspath(path).removeprefix(f"{checkpoint}/")
        files[name] = [size, _hash(path.read_bytes()) if room >= 0 else None]
    amend(checkpoint, {"format": FORMAT if "frozen" in record else 1, **record, "files": files})


def amend(checkpoint: epath.Path, manifest: Manifest) -> None:
    storage.write_json(checkpoint / FILE, manifest | {"sha256": _signature(manifest)})


def read(checkpoint: epath.Path) -> Manifest:
    try:
        content = (checkpoint / FILE).read_bytes()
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


def frozen_folder(arrays: dict[str, list[Any]]) -> str:
    """Named after its arrays' checksums, so that other weights never take its place."""
    return f"frozen-{_signature(arrays)[:12]}"


def _ends(manifests: dict[int, Manifest]) -> dict[int, float | None]:
    """The steps at which the run finished before it was lengthened, with their `valid_loss`."""
    progresses = (saved.get("progress", {}) for saved in manifests.values())
    return dict(end for progress in progresses for end in progress.get("ends", ()))


def _signature(manifest: Manifest) -> str:
    return _hash(json.dumps(manifest, sort_keys=True).encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
