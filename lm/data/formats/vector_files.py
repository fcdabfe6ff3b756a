"""Word vectors as text: a word and its numbers on each line.

word2vec's format, which fastText's `.vec` shares, begins with a line of the two sizes. GloVe's
does not.
"""

import contextlib
import gzip
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from lm import storage
from lm.data.formats.compression import plain_name
from lm.data.formats.decoding import read_lines
from lm.errors import UserError, require, require_choice, warn_once

FORMATS = ("word2vec", "glove")

_LARGEST = float(np.finfo(np.float32).max)


def holds_vectors(file: storage.PathLike) -> bool:
    """Whether it begins as such a file does."""
    with contextlib.suppress(UserError):
        return _sizes(next(_lines(storage.as_path(file)), (1, b""))[1])[1] > 1
    return False


def read_vectors(file: storage.PathLike) -> tuple[list[str], np.ndarray]:
    """The words and their float32 vectors `[N, D]`. Of a repeated word, the first counts."""
    path = storage.as_path(file)
    require(
        not plain_name(path.name).endswith(".bin"),
        f"{file} is named as binary vectors are, and lm reads them as text. Convert it with "
        "gensim's save_word2vec_format(binary=False), or rename it if it is text.",
    )
    lines = _lines(path)
    first = next(lines, (1, b""))
    promised, width = _sizes(first[1])
    if promised is None:
        lines = itertools.chain([first], lines)
    require(
        width,
        f"{file}, line {first[0]}: this is not a word and its numbers, with spaces between. Give "
        "a file in word2vec's or GloVe's text format.",
    )
    vectors: dict[str, np.ndarray] = {}
    count = 0
    for number, line in lines:
        vectors.setdefault(*_entry(line, width, f"{file}, line {number}"))
        count += 1
    require(
        count and promised in (None, count),
        f"{file}, line {first[0]}: it promises {promised} vectors, and {count} follow. Copy the "
        "file again or, if you cut it on purpose, delete that line.",
    )
    if count > len(vectors):
        warn_once(f"{file} repeats {count - len(vectors):,} word(s). Using each one's first line.")
    return list(vectors), np.stack(list(vectors.values()))


def write_vectors(
    words: Sequence[str], vectors: np.ndarray, file: storage.PathLike, format: str = "word2vec"
) -> None:
    """Writes a new file, whole or not at all, and gzipped if its name ends in `.gz`."""
    require_choice("format", format, FORMATS)
    path = storage.as_path(file)
    require(
        path.suffix == ".gz" or plain_name(path.name) == path.name,
        f"Vectors are written plain or gzipped, not as {path.suffix}. Use .txt or .txt.gz.",
    )
    line = "%s" + " %.9g" * vectors.shape[1] + "\n"  # Nine digits give back a float32 exactly.
    with storage.output_file(file) as raw, contextlib.ExitStack() as stack:
        write = raw.write
        if path.suffix == ".gz":
            write = stack.enter_context(gzip.GzipFile("", "wb", 3, raw, mtime=0)).write
        if format == "word2vec":
            write(b"%d %d\n" % vectors.shape)
        for word, vector in zip(words, vectors, strict=True):
            write((line % (word, *vector.tolist())).encode())


def _lines(path: epath.Path) -> Iterator[tuple[int, bytes]]:
    """As bytes, which split at ASCII white space alone: a no-break space may be a word."""
    numbered = enumerate(read_lines(path), 1)
    return ((number, line.encode()) for number, line in numbered if line.strip())


def _sizes(first: bytes) -> tuple[int | None, int]:
    """The count of vectors, if the first line gives it, and their width."""
    fields = first.split()
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        return int(fields[0]), int(fields[1])
    return None, len(list(itertools.takewhile(_is_number, reversed(fields[1:]))))


def _entry(line: bytes, width: int, place: str) -> tuple[str, np.ndarray]:
    word, *numbers = line.strip().rsplit(None, width)  # Some of GloVe's words hold spaces.
    if len(numbers) < width or any(map(_is_number, word.split()[1:][-1:])):
        raise UserError(
            f"{place}: there are {len(line.split()) - 1} numbers after the word, and the vectors "
            f"have {width}. Mend or remove the line."
        )
    with contextlib.suppress(ValueError):
        vector = np.array(numbers, np.float64)
        if np.abs(vector).max() <= _LARGEST:
            return word.decode(), vector.astype(np.float32)
    raise UserError(
        f"{place}: a value is not a finite number, such as -0.25. Mend or remove the line."
    )


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
