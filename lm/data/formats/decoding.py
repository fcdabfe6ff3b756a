"""Turns a file's bytes into text with LF line ends, in one pass."""

import codecs
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from etils import epath

from lm.data.formats.compression import decompress
from lm.data.formats.files import File, Source, find_inputs
from lm.errors import UserError, require, warn_once

MAX_RECORD_CHARACTERS = 64_000_000

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 2000, 200_000
_HEAD_BYTES, _EVIDENCE_BYTES, _CHARDET_BYTES = 1 << 12, 1 << 20, 1 << 12
# chardet 6 and 7 have different scales, so its lead over the next reading says most.
_LEAST_LEAD, _LEAST_CONFIDENCE, _LEAST_BYTES = 1.015, 0.11, 40

_MARKS = {  # UTF-32's begins with UTF-16's, so it goes first.
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_OTHER_FORMATS = {
    b"%PDF-": "a PDF file. Extract its text first",
    b"PK\x03\x04": "a ZIP archive or an Office file. End its name in .zip or .xlsx if it is one",
    b"PAR1\x15": "a Parquet file. End its name in .parquet",
}
_RARE = re.compile(r"cp(?!125|9[35]|949|866|874)")  # Those of DOS and of mainframes.
_HOLE = "\0" * 512
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not those that text or a terminal uses.
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_PUNCTUATION = "‘’“”•–—…".encode("cp1252")  # The same in each of Windows' code pages.
# Windows leaves five bytes of Windows-1252 as they are in Latin-1, and Python refuses them.
_CP1252 = "".join(bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(256))


class Input:
    """A file that is read once, and whose first lines may be looked at before."""

    def __init__(self, file: File):
        self.file, self.name = file, str(file)
        self._head, self._rest, self._has_ended = "", read_text(file), False

    def sample(self, least: int = 1) -> list[str]:
        """The first lines. Of a pipe, those that have arrived, once the `least` have."""
        while not (self._has_ended or len(self._head) > _SAMPLE_CHARACTERS):
            if self.file.is_pipe and len(re.findall(r"\S.*\n", self._head)) >= least:
                break
            block = next(self._rest, None)
            self._head, self._has_ended = self._head + (block or ""), block is None
        *lines, last = self._head.split("\n", _SAMPLE_LINES)
        is_wanted = len(lines) < _SAMPLE_LINES if self._has_ended else len(lines) < least
        return [*lines, last] if last and is_wanted else lines

    def is_blank(self) -> bool:
        return not "".join(self.sample()).strip() and self._has_ended and not self._head.strip()

    def text(self) -> Iterator[str]:
        return itertools.chain([self._head], self._rest)

    def __iter__(self) -> Iterator[str]:
        return split_lines(self.text(), self.name)


def open_inputs(source: Source, encoding: str = "") -> Iterator[Input]:
    """Each file of `source`. "-" is standard input."""
    return map(Input, find_inputs(source, encoding))


def each_file(source: str) -> list[tuple[str, dict[str, str]]]:
    """What to read in turn, and what names its answers: a folder's files, or else just `source`."""
    files = find_inputs(source)
    kept = (f for f in files if f.gathered and (f.format != "text" or not Input(f).is_blank()))
    return [(str(file), {"file": str(file)}) for file in kept] or [(source, {})]


def read_text(file: File | epath.Path) -> Iterator[str]:
    """In bounded blocks."""
    file = file if isinstance(file, File) else File(file)
    with file.open() as raw:
        yield from decode(decompress(raw, str(file)), file)


def read_lines(file: File | epath.Path) -> Iterator[str]:
    return split_lines(read_text(file), str(file))


def split_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Lines without their ends. Only LF ends one: U+2028, U+0085 and form feeds are content."""
    number, pending, size = 1, [], 0
    for block in blocks:
        first, *others = block.split("\n")
        pending.append(first)
        size += len(first)
        if size > MAX_RECORD_CHARACTERS:
            raise too_long(name, number)
        if others:
            yield "".join(pending)
            number += len(others)
            pending, size = [others[-1]], len(others.pop())
            yield from others
    if size:
        yield "".join(pending)


def decode(blocks: Iterator[bytes], file: File) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, started = 1, False
    try:
        for text in _characters(blocks, file):
            text = newlines.decode(text if started else text.lstrip("\ufeff"))
            if (hole := text.find(_HOLE)) >= 0:
                line += text.count("\n", 0, hole)
                raise UserError(
                    f"{file}, line {line}: a long run of zero bytes. The file is binary, or was "
                    "not written to its end. Copy it again."
                )
            line, started = line + text.count("\n"), started or bool(text)
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line += newlines.decode(before, final=True).count("\n")
        raise UserError(
            f"{file}, line {line}: the byte 0x{error.object[error.start]:02X} does not fit the "
            "encoding of the text before it. The file is damaged, binary or in mixed encodings. "
            "Mend the line, or name the right encoding with --encoding."
        ) from error
    except UnicodeError as error:  # As from "utf-16", which needs a byte-order mark.
        raise UserError(f"{file} is not in that encoding ({error}). Check --encoding.") from error
    yield newlines.decode("", final=True)


def too_long(name: str, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} "
        "characters. Split it, or save it as a text file of its own."
    )


def _characters(blocks: Iterator[bytes], file: File) -> Iterator[str]:
    data = _top_up(b"", blocks, 1 if file.is_pipe else _HEAD_BYTES)
    encoding = _encoding_by_start(data[:_HEAD_BYTES], file)
    if not encoding:
        # The remaining encodings agree on ASCII, so the choice can wait for another byte.
        while data.isascii():
            yield data.decode("ascii")
            if not (data := _top_up(b"", blocks, 1)):
                return
        start = next(_NOT_ASCII.finditer(data)).start()
        if not file.is_pipe or _as(data, "utf-8").isascii():  # A pipe's writer may be waiting.
            data = _top_up(data, blocks, start + _EVIDENCE_BYTES)
        line_start = data.rfind(b"\n", 0, start) + 1
        encoding = _narrow_encoding(data[max(line_start, start - 100) :][:_EVIDENCE_BYTES], file)
    blocks = itertools.chain([data], blocks)
    if codecs.lookup(encoding).name == "cp1252":
        yield from (codecs.charmap_decode(block, "strict", _CP1252)[0] for block in blocks)
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    yield from map(decoder.decode, blocks)
    if decoder.getstate()[0]:  # As `head -c` leaves it.
        warn_once(f"{file} ends in the middle of a character, which is left out.")


def _encoding_by_start(head: bytes, file: File) -> str:
    """One that is marked or does not extend ASCII, such as UTF-16; or else "". Refuses non-text."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), ""):
        return marked
    for magic, what in _OTHER_FORMATS.items():
        require(not head.startswith(magic), f"{file} is binary, not text: it is {what}.")
    named, is_text = file.reading.encoding, len(_CONTROL.findall(head)) <= len(head) / 100
    if named and "," not in named and _as(b"\x1b(B+-a", named) != "\x1b(B+-a":
        is_utf8 = is_text and b"\x1b" not in head and b"\n" in head and _as(head, "utf-8")
        return "" if is_utf8 else named
    if is_text:
        return ""
    encoding, _ = _chardet(head, "")
    file.reading.guessed.add("")  # Nothing to record: it is told again in the same way.
    require(
        encoding.startswith(("utf-16", "utf-32"))
        and not _CONTROL.search(_as(head, encoding).encode()),
        f"{file} is binary, not text. Pick a folder's files with a glob such as '*.txt'. If it is "
        "UTF-16 with no byte-order mark, add --encoding=utf-16-le.",
    )
    return _reported(encoding, file)


def _narrow_encoding(evidence: bytes, file: File) -> str:
    """UTF-8 or a code page, given the bytes from a file's first line that is not ASCII."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text = decoder.decode(evidence)
    valid = len(text) - len(text.encode("ascii", "ignore"))
    invalid = len(evidence) - len(text.encode()) - (len(decoder.getstate()[0]) if valid else 0)
    named = file.reading.encoding
    if invalid and named and "," not in named:
        return named
    if valid >= invalid:  # A code page is seldom UTF-8 by chance, so a few bad bytes are damage.
        return "utf-8"
    lines = dict.fromkeys(line for line in evidence.splitlines() if not line.isascii())
    encoding, is_sure = _chardet(b"\n".join(lines)[:_CHARDET_BYTES], named)
    file.reading.guessed.add(encoding)
    require(
        is_sure,
        f"{file} is not UTF-8, and is binary or has too little text to tell its encoding by"
        f"{encoding and f' (perhaps {encoding})'}. Name it, as in --encoding=windows-1252, or "
        "data.encoding in a config.",
    )
    return _reported(encoding, file)


@functools.lru_cache(maxsize=256)  # A corpus is read several times.
def _chardet(sample: bytes, among: str) -> tuple[str, bool]:
    """The likeliest encoding, and whether it is well ahead of any that gives another text."""
    import chardet

    readings: dict[str, tuple[str, float]] = {}
    allowed = {codecs.lookup(name).name for name in among.split(",") if name}
    if not allowed and sample.translate(None, _PUNCTUATION).isascii():
        return "cp1252", True
    for guess in chardet.detect_all(sample, True, encoding_era=chardet.EncodingEra.ALL):
        with contextlib.suppress(LookupError):
            name = codecs.lookup(guess["encoding"] or "none").name
            # chardet often ties a Mac's code page with the winner. It is too rare to raise a doubt.
            text = "" if readings and name.startswith("mac") else _as(sample, name)
            if text and not re.search("[\x80-\x9f]", text) and name in (allowed or [name]):
                # Further on, the file may hold quotation marks that only Windows has.
                name = "cp1252" if text == _as(sample, "cp1252") else name
                readings.setdefault(text, (name, guess["confidence"]))
    (best, confidence), (_, second), *_ = *readings.values(), ("", 0.0), ("", 0.0)
    # One word proves little. So the commoner an encoding is, the less evidence it needs.
    lead = _LEAST_LEAD + 0.4 * (best != "cp1252") / max(len(_NOT_ASCII.findall(sample)), 1)
    is_ample = confidence >= _LEAST_CONFIDENCE and len(sample) >= _LEAST_BYTES
    is_usual = best.startswith("cp125") and len(sample) > 3
    is_likely = is_usual or (is_ample and not _RARE.match(best))
    return best, (is_likely and confidence > lead * second) or bool(allowed and best)


def _reported(encoding: str, file: File) -> str:
    warn_once(f"{file} is not UTF-8. Reading it as {encoding}; set --encoding for another.")
    return encoding


def _as(data: bytes, encoding: str) -> str:
    """`data` decoded, but for a character that is cut off at its end; or nothing, if it is not."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError:
        return ""


def _top_up(data: bytes, blocks: Iterator[bytes], size: int) -> bytes:
    grown = bytearray(data)
    while len(grown) < size and (block := next(blocks, None)) is not None:
        grown += block
    return bytes(grown)
