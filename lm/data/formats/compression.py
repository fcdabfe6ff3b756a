"""Streams the bytes of a file that may be compressed.

The standard library's file readers pass over a damaged later member of a bzip2 or xz archive, and
zstandard's takes a cut-off frame for the end. So the decompressors are driven from here.
"""

import bz2
import functools
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from lm.errors import UserError

BLOCK_BYTES = 1 << 18
# zstandard cannot limit its output, which is at most 32,768 times its input.
_FEED_BYTES = 1 << 10
_MAGIC_BYTES = 10

_SUFFIX = re.compile(r"\.(gz|gzip|bz2|bzip2|xz|zst|zstd)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
    # A frame, or the skippable frame that pzstd starts with. The window is that of `--long=31`.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstandard.ZstdDecompressor(
        max_window_size=1 << 31
    ).decompressobj(),
}


def plain_name(name: str) -> str:
    """`name` less a suffix such as `.gz`."""
    return _SUFFIX.sub("", name)


def decompress(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The content of `file`, in bounded blocks. Its first bytes tell how it is compressed."""
    read = getattr(file, "read1", file.read)  # Of a pipe, what has arrived.
    blocks, head = iter(functools.partial(read, BLOCK_BYTES), b""), b""
    while len(head) < _MAGIC_BYTES and not head.endswith(b"\n") and (block := next(blocks, b"")):
        head += block
    whole = itertools.chain([head], blocks)
    for magic, decompressor in _DECOMPRESSORS.items():
        if re.match(magic, head):
            pieces = (b[i : i + _FEED_BYTES] for b in whole for i in range(0, len(b), _FEED_BYTES))
            return _members(pieces, decompressor, name)
    if len(head) < _MAGIC_BYTES and _SUFFIX.search(name):
        raise broken(name, "cut off")
    return whole


def _members(pieces: Iterator[bytes], start: Callable[[], Any], name: str) -> Iterator[bytes]:
    member, data = None, b""
    while data or (data := next(pieces, b"")):
        if member is None:
            data = data.lstrip(b"\0")  # Padding may follow a member.
            if not data:
                continue
            member = start()
        try:
            yield from _feed(member, data)
        except (zlib.error, OSError, lzma.LZMAError, zstandard.ZstdError) as error:
            raise broken(name, f"damaged ({error})") from error
        data, member = (member.unused_data, None) if member.eof else (b"", member)
    if member is not None:
        raise broken(name, "cut off")


def _feed(member: Any, data: bytes) -> Iterator[bytes]:
    if isinstance(member, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        yield member.decompress(data, BLOCK_BYTES)
        while not (member.needs_input or member.eof):
            yield member.decompress(b"", BLOCK_BYTES)
    else:
        yield member.decompress(data)


def broken(name: str, how: str) -> UserError:
    return UserError(f"The archive {name} is {how}. Download or copy it again.")
