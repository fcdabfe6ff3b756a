"""Keeps the ids of a corpus while it is tokenized, so that a kill loses only the last moment."""

import contextlib
import logging
import os
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lm import storage
from lm.text.tokenizer import BulkEncoder

_HEADER = struct.Struct("<3I")  # The checksums of a bulk's text and of its ids, and their bytes.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def journal(
    folder: Path, sources: Sequence[storage.PathLike], encode: BulkEncoder
) -> Iterator[BulkEncoder]:
    """`encode`, but that it replays what a stopped process wrote to `folder`, and then adds to it.

    An entry counts only if it is whole and is of the same text. The folder is deleted at the end,
    or if a file cannot be written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    storage.keep_private(folder, sources)
    with open(os.open(folder / "ids", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        if os.fstat(file.fileno()).st_size:
            _log.info("Going on from where an earlier start stopped.")

        def replay(texts: Sequence[str], first: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
            start, of_text = file.tell(), zlib.crc32("\0".join(texts).encode(), len(texts))
            written, of_ids, size = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            if written == of_text and zlib.crc32(entry := file.read(size)) == of_ids:
                numbers = np.frombuffer(entry, "<i4")
                return numbers[len(texts) :], numbers[: len(texts)].astype(np.int64)
            ids, lengths = encode(texts, first)
            entry = lengths.astype("<i4").tobytes() + ids.astype("<i4").tobytes()
            file.seek(start)
            file.write(_HEADER.pack(of_text, zlib.crc32(entry), len(entry)) + entry)
            file.flush()
            return ids, lengths

        try:
            yield replay
        except OSError:  # The disk may be full.
            shutil.rmtree(folder, ignore_errors=True)
            raise
    shutil.rmtree(folder, ignore_errors=True)
