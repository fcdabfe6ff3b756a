"""Streams of documents in bounded parts, and ways to select from them."""

import re
from collections.abc import Iterable, Iterator

CHUNK_CHARACTERS = 8192  # SentencePiece slows down on longer strings.
_LAST_WORD = re.compile(r".*\S(?= )", re.DOTALL)

# Some text; whether it begins its document; whether it ends it; whether the document is a line of
# a text file. A plain tuple, as a corpus may have many millions.
Part = tuple[str, bool, bool, bool]


def whole_text(blocks: Iterable[str]) -> Iterator[Part]:
    """All the text as one document."""
    yield "", True, False, False
    for block in blocks:
        yield block, False, False, False
    yield "", False, True, False


def each_line(blocks: Iterable[str]) -> Iterator[Part]:
    """Each line as a document, without ever holding a long one whole."""
    first = True
    for block in blocks:
        *ended, rest = block.split("\n")
        for line in ended:
            yield line, first, True, True
            first = True
        yield rest, first, False, True
        first = False
    yield "", first, True, True


def bounded(parts: Iterable[Part]) -> Iterator[Part]:
    """Drops blank documents and cuts the others anew, at places that depend on their text alone."""
    pending, started, blank = "", False, True
    for part in parts:
        text, first, last, is_line = part
        if first and last and len(text) <= CHUNK_CHARACTERS:
            if text and not text.isspace():
                yield part
            continue
        if first:
            pending, started, blank = "", False, True
        pending += text
        blank = blank and (not text or text.isspace())
        if blank:
            continue
        start = 0
        while len(pending) - start > CHUNK_CHARACTERS:
            end = _cut(pending, start)
            yield pending[start:end], not started, False, is_line
            start, started = end, True
        pending = pending[start:]
        if last:
            yield pending, not started, True, is_line


def every_tenth(parts: Iterable[Part], keep: bool) -> Iterator[Part]:
    """Documents 10, 20, ..., or all but those."""
    number = 0
    for part in parts:
        number += part[1]
        if (number % 10 == 0) == keep:
            yield part


def characters(parts: Iterable[Part], start: int, stop: int) -> Iterator[Part]:
    """The stretch `[start:stop]` of the joined documents. It still needs to be `bounded`."""
    offset = 0
    for text, first, last, is_line in parts:
        end = offset + len(text)
        if end > start:
            kept = text[max(start - offset, 0) : stop - offset]
            yield kept, first or offset <= start, last or end >= stop, is_line
        if end >= stop:
            return
        offset = end


def beginning(parts: Iterable[Part], max_bytes: int) -> Iterator[Part]:
    """At most `max_bytes`. A short document is not cut unless it is the first. Not `bounded`."""
    left = max_bytes
    for text, first, last, is_line in parts:
        data = text.encode()
        room = left - is_line
        if len(data) > room:
            if not (first and last) or left == max_bytes:
                yield data[: max(room, 0)].decode(errors="ignore"), first, True, is_line
            return
        yield text, first, last, is_line
        left -= len(data) + (last and is_line)


def _cut(text: str, start: int) -> int:
    """Where the chunk from `start` ends. No subword reaches over the start of a run of spaces."""
    limit = start + CHUNK_CHARACTERS
    if words := _LAST_WORD.match(text, start, limit + 1):  # Some join a line end to an indent.
        return words.end()
    space = text.rfind(" ", start + 1, limit + 1)
    if space > 0 and (before := len(text[start:space].rstrip(" "))):
        return start + before
    other = max(text.rfind(white, start + 1, limit + 1) for white in "\n\t\f\v")
    return other if other > 0 else limit
