"""Token ids on disk: written in bounded memory, and read through memory maps.

A store is a folder of `tokens-N.bin` (little-endian ids, `SHARD_TOKENS` to a file), `starts.bin`
(int64 offsets of the documents) and `store.json` (the format, the ids' type and a checksum).
"""

import contextlib
import hashlib
import mmap
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from etils import epath

from lm import locks, storage
from lm.errors import UserError

FORMAT = 1
SHARD_TOKENS = 1 << 26
MANIFEST = "store.json"

_STARTS = "starts.bin"
_RESIDENT_BYTES = _COPY_BYTES = 1 << 24


class DamagedStore(UserError):
    """A folder holds no store, or not the one that was written."""


class TokenStore:
    """One long row of token ids. Opening it checks every byte, and may raise `DamagedStore`.

    Attributes:
      directory: Where it lies.
      digest: A hash of the ids and of the documents' bounds.
      starts: int64 `[documents]`, the offset of each. They ascend from 0; no document is empty.
    """

    def __init__(self, directory: storage.PathLike):
        self.directory = Path(directory)
        try:
            manifest = storage.read_versioned(self.directory / MANIFEST, FORMAT)
        except UserError as error:
            raise DamagedStore(str(error)) from error
        self._in_use = _map(self.directory / MANIFEST)  # From now on, nothing evicts it.
        dtype = str(manifest.get("dtype"))
        self.digest = _checksum(self.directory, dtype)
        if self.digest != manifest.get("sha256"):
            raise DamagedStore(
                f"The tokens in {self.directory} are damaged. Tokenize the corpus again."
            )
        self.starts = np.frombuffer(_map(self.directory / _STARTS), "<i8")
        self._maps = [_map(path) for path in _shard_paths(self.directory)]
        self._shards = [np.frombuffer(mapped, dtype) for mapped in self._maps]
        self._length = sum(map(len, self._shards))

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the ids `[start:stop]`, as int32. As in a slice, `stop` may be past the end."""
        if start < 0:
            raise IndexError(f"Cannot read tokens from offset {start}.")
        ids = np.empty(max(min(stop, self._length) - start, 0), np.int32)
        done = 0
        while done < len(ids):
            shard, offset = divmod(int(start) + done, len(self._shards[0]))
            found = self._shards[shard][offset : offset + len(ids) - done]
            ids[done : done + len(found)] = found
            done += len(found)
            if len(self._maps[shard]) > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
                # The pages stay in the system's cache, but no longer count as this process's.
                self._maps[shard].madvise(mmap.MADV_DONTNEED)
        return ids


def write_store(
    directory: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], vocab_size: int
) -> int:
    """Writes `batches`: some ids, and the offsets in them where documents begin. Gives the count.

    A document with no ids is dropped.
    """
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    directory.mkdir(exist_ok=True)
    written, waiting = 0, np.empty(0, np.int64)  # A start waits for its document's first id.
    with (directory / _STARTS).open("wb") as starts_file:
        for ids, offsets in batches:
            starts = np.append(waiting, written + offsets)
            starts = starts[np.diff(starts, prepend=-1) > 0]
            begun, waiting = np.split(starts, [starts.searchsorted(written + len(ids))])
            starts_file.write(begun.astype("<i8").tobytes())
            while len(ids):
                shard, offset = divmod(written, SHARD_TOKENS)
                fitting, ids = ids[: SHARD_TOKENS - offset], ids[SHARD_TOKENS - offset :]
                with (directory / f"tokens-{shard:06}.bin").open("ab") as file:
                    file.write(fitting.astype(dtype).tobytes())
                written += len(fitting)
    manifest = {"format": FORMAT, "dtype": dtype, "sha256": _checksum(directory, dtype)}
    storage.write_json(directory / MANIFEST, manifest)
    return written


def copy_store(source: epath.Path, target: epath.Path) -> None:
    """Into an empty folder. Either may be in a bucket. The manifest goes last, as the seal."""
    for file in sorted(storage.children(source), key=lambda file: file.name == MANIFEST):
        copy = target / file.name
        if not storage.is_remote(file) and not storage.is_remote(copy):
            with contextlib.suppress(OSError):  # On one file system, a link takes no room.
                os.link(file, copy)
                continue
        with file.open("rb") as reader, storage.atomic_writer(copy) as writer:
            shutil.copyfileobj(reader, writer, _COPY_BYTES)


def same_manifest(directory: Path, copy: epath.Path) -> bool:
    there = copy / MANIFEST
    return there.exists() and there.read_bytes() == (directory / MANIFEST).read_bytes()


def _shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("tokens-*.bin"))


def _checksum(directory: Path, dtype: str) -> str:
    digest = hashlib.sha256(dtype.encode())
    for path in [*directory.glob(_STARTS), *_shard_paths(directory)]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _map(path: os.PathLike[str]) -> mmap.mmap:
    with open(path, "rb") as file:
        if Path(path).name == MANIFEST:
            locks.share(file)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
