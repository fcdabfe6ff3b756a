"""Tells text from binary data, and which encoding it is in."""

import codecs
import re
import unicodedata

import charset_normalizer

from lm.errors import require

HEAD_BYTES = 4096
EVIDENCE_BYTES = 1 << 20
WESTERN = "Windows-1252"

_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it goes first.
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}
_WIDE = [encoding for encoding in _BYTE_ORDER_MARKS.values() if encoding != "UTF-8"]
# Offered all that it knows, charset-normalizer often prefers a code page that nobody uses.
_OTHER_LATIN = ["cp1250", "iso8859_2"]
_OTHER_SCRIPTS = [
    *("cp1251", "koi8_r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jp", "cp949", "gb18030", "big5"),
]
_OTHER_FORMATS = {
    b"%PDF-": "a PDF file. Extract its text first",
    b"PK\x03\x04": "a ZIP archive or an Office file. Unpack it, or save it as text or CSV",
    b"PAR1\x15": "a Parquet file. End its name in .parquet",
}
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not those that text or a terminal uses.
_ASCII = bytes(range(128))
_HIGH_RUN = re.compile(rb"[\x80-\xff]{3,}")
_SYMBOL_IN_A_WORD = re.compile(rb"[a-z][\x9d\xb1\xb3\xb6\xb9\xbb\xbe\xbf][a-z]")  # As in "by³o".


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, if text follows it."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark) and (encoding == "UTF-8" or _as_text(head, encoding)):
            return encoding
    return None


def wide_encoding(head: bytes, name: str) -> str | None:
    """UTF-16 or UTF-32 with no mark; None for an encoding that extends ASCII. Refuses non-text."""
    for magic, what in _OTHER_FORMATS.items():
        require(not head.startswith(magic), f"{name} is binary, not text: it is {what}.")
    if len(_CONTROL.findall(head)) <= len(head) / 100:
        return None
    likeness, encoding = max((_likeness(_as_text(head, e)), e) for e in _WIDE)
    require(
        likeness > 0.5,
        f"{name} is binary, not text. Give text, JSON Lines, CSV, TSV or Parquet; unpack a tar "
        "archive first; pick a folder's files with a glob such as '*.txt'.",
    )
    return encoding


def narrow_encoding(evidence: bytes, name: str) -> str:
    """UTF-8 or a legacy encoding, given `EVIDENCE_BYTES` from a file's first byte above 127."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text = decoder.decode(evidence, final=len(evidence) < EVIDENCE_BYTES)
    valid = len(text) - len(text.encode("ascii", "ignore"))
    invalid = len(evidence) - len(text.encode()) - len(decoder.getstate()[0])
    # A legacy encoding is seldom valid UTF-8 by chance, so a few bad bytes are damage.
    return "UTF-8" if valid >= invalid else _legacy_encoding(evidence, name)


def _legacy_encoding(evidence: bytes, name: str) -> str:
    """Windows-1252 unless that gives nonsense: charset-normalizer often mistakes it for another."""
    high, runs = evidence.translate(None, _ASCII), b"".join(_HIGH_RUN.findall(evidence))
    if len(runs) > len(high) / 2 and len(set(runs)) >= 8:  # Whole words of accented letters.
        encoding = _best_of(_OTHER_SCRIPTS, evidence)
        require(
            encoding,
            f"{name} is binary, or in an encoding that cannot be told. If it is text, convert it "
            "with: iconv -f ENCODING -t utf-8",
        )
        return encoding
    if len(_SYMBOL_IN_A_WORD.findall(evidence)) > 4 + len(high) / 50:
        return _best_of(_OTHER_LATIN, evidence) or WESTERN
    return WESTERN


def _best_of(encodings: list[str], evidence: bytes) -> str:
    lines = evidence.splitlines()
    if len(evidence) == EVIDENCE_BYTES and len(lines) > 1:
        lines.pop()  # It may end within a character.
    sample = b"\n".join(line for line in lines if not line.isascii())
    found = charset_normalizer.from_bytes(
        sample, cp_isolation=encodings, preemptive_behaviour=False
    )
    return best.encoding if (best := found.best()) is not None else ""


def _as_text(head: bytes, encoding: str) -> str:
    """`head` decoded, or nothing if that fails or gives many characters that no text holds."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return ""
    odd = sum(unicodedata.category(c) in ("Cc", "Cn", "Co") and not c.isspace() for c in text)
    return text if odd <= len(text) / 50 else ""


def _likeness(text: str) -> float:
    """Almost any bytes decode as UTF-16, but text is half ASCII, or has a break in 100 letters."""
    breaks = sum(map(text.count, " \n\r、。，"))
    return (len(text.encode("ascii", "ignore")) + 50 * breaks) / max(len(text), 1)
