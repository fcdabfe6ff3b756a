"""ARPA files: reads those of SRILM, KenLM, IRSTLM and CMU's toolkit, and writes KenLM's form.

ARPA knows only words between spaces. Read as words, a model of characters or subwords would find
most of a text unknown, and give wrong figures with no sign of it. So such a model's tokenizer is
carried in comments at the top of the file, which other tools skip. It also knows only sentences, so
a comment says if the model reads running text, or a field of records.

The reader takes text before `\\data\\`, spaces for tabs, n-grams in any order and `<UNK>`. A
missing back-off weight is 1, a pruned context backs off, and `<s>` gets no probability. The writer
gives a unigram model an empty section of bigrams, without which KenLM refuses it.
"""

import base64
import collections
import contextlib
import gzip
import itertools
import logging
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import numpy as np

from lm import storage
from lm.classical.ngram import ABSENT, Level, NGram, find
from lm.data.formats.decoding import read_lines
from lm.errors import UserError, require
from lm.text import Tokenizer, load_tokenizer
from lm.text.plain import WordTokenizer
from lm.text.tokenizer import BOS, EOS, SPACE_MARK, SPECIALS, UNK

LOG10_ZERO = -99  # How SRILM writes a probability of zero. CMU's toolkit writes -99.999.
READ_LINES = 1 << 10  # Lines converted at a time.
WRITE_LINES = 1 << 16  # Lines formatted at a time.

_NUMBER = re.compile(r"[-+]?(inf|(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?)")
_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})")
_KENLM_MAGIC = b"mmap lm "
_REMEDY = "Restore the file from a copy, or write it again."
_TOKENIZER_MARK = "# lm-tokenizer "
_TOKENIZER_LINE = re.compile(_TOKENIZER_MARK + r"(tokenizer\.\w+) (\S+)")
_READING_MARK = "# lm-reading "
_USUAL_READING = {"split": "lines", "text_field": "", "markers": "auto"}

_log = logging.getLogger(__name__)


class _Section(NamedTuple):
    """The n-grams of one order, as the file lists them."""

    words: np.ndarray  # int32 [N, n], numbered in the order of the unigrams.
    log_probs: np.ndarray  # float32 [N], natural logarithms.
    log_backoffs: np.ndarray  # float32 [N]
    lines: np.ndarray  # int64 [N]


class ArpaModel(NamedTuple):
    ngram: NGram
    tokenizer: Tokenizer
    reading: dict[str, Any]  # The `split`, `text_field` and `markers` of the model's `Corpus`.


def read_arpa(path: storage.PathLike) -> tuple[NGram, Tokenizer]:
    """The model in an ARPA file, and a `WordTokenizer` unless the file carries another.

    A special token that the file does not list has probability zero.
    """
    return open_arpa(path)[:2]


def open_arpa(path: storage.PathLike) -> ArpaModel:
    """Unless the file says otherwise, a model reads lines if it has ever seen one end."""
    if _is_kenlm_binary(path):
        raise UserError(f"{path} is in KenLM's binary format. Give the ARPA file it came from.")
    parser = _Parser(read_lines(storage.as_path(path)), str(path))
    comments = parser.preamble()
    sections = parser.sections()
    words = list(parser.numbers)
    if UNK not in words:
        words = [UNK if word == "<UNK>" else word for word in words]
    ordinary = [word for word in words if word not in SPECIALS]
    tokenizer = _recover_tokenizer(comments, ordinary, str(path))
    ids = {tokenizer.piece(id): id for id in range(tokenizer.vocab_size)}
    if UNK in words and UNK not in ids:
        raise UserError(f"{path} lists {UNK}, but the tokenizer in it has none. {_REMEDY}")
    token_ids = np.array([ids[word] for word in words], np.int32)
    for section in sections:
        section.words[:] = token_ids[section.words]
        # KenLM gives the start token a probability of 1, and CMU's toolkit a real one.
        section.log_probs[section.words[:, -1] == ids[BOS]] = -np.inf
    if len(sections) == 2 and not len(sections[1].words) and not sections[0].log_backoffs.any():
        sections.pop()  # A unigram model, in the form that KenLM needs.
    ends_lines = EOS in words and (not sections[1:] or ids[EOS] in sections[1].words[:, 1])
    reading = _USUAL_READING | ({} if ends_lines else {"split": "file"})
    stated = "&".join(c.removeprefix(_READING_MARK) for c in comments if _READING_MARK in c)
    reading |= {key: value for key, value in parse_qsl(stated) if key in reading}
    return ArpaModel(_link(sections, tokenizer.vocab_size, str(path)), tokenizer, reading)


def _is_kenlm_binary(path: storage.PathLike) -> bool:
    source = storage.as_path(path)
    with contextlib.suppress(OSError):  # `read_text` will report it.
        if source.is_file():  # A pipe cannot be read twice.
            with source.open("rb") as file:
                return file.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC
    return False


class _Parser:
    """Reads from top to bottom, and knows which line it is on."""

    def __init__(self, lines: Iterable[str], name: str):
        self.numbers: dict[str, int] = {}  # Of each word.
        self._name = name
        self._number, self._line = 0, ""
        self._lines = self._not_blank(lines)

    def preamble(self) -> list[str]:
        """Reads up to `\\data\\`, and gives the comments that `write_arpa` wrote."""
        comments: list[str] = []
        for line in self._lines:
            if line == "\\data\\":
                return comments
            if line in ("iARPA", "qARPA"):
                raise self._error(
                    f"this is IRSTLM's {line} format", "Convert it with compile-lm --text=yes."
                )
            if line.startswith((_TOKENIZER_MARK, _READING_MARK)):
                comments.append(line)
        raise self._error("the file ends with no \\data\\ line", "Give a whole ARPA file.")

    def sections(self) -> list[_Section]:
        declared: list[tuple[int, int]] = []  # Each order's count, and the line that gives it.
        while (match := _COUNT.fullmatch(self._next())) and int(match[1]) == len(declared) + 1:
            declared.append((int(match[2]), self._number))
        if match or not declared:
            raise self._unexpected(f"ngram {len(declared) + 1}=COUNT")
        sections = []
        for n, (count, declared_on) in enumerate(declared, 1):
            if self._line != f"\\{n}-grams:":
                raise self._unexpected(f"\\{n}-grams:")
            sections.append(self._section(n, highest=n == len(declared)))
            if (found := len(sections[-1].words)) != count:
                raise self._error(
                    f"the {n}-grams end here after {found:,}, but line {declared_on} "
                    f"declares {count:,}"
                )
        if self._line != "\\end\\":
            raise self._unexpected("\\end\\")
        if not self.numbers:
            raise self._error("the file lists no words")
        return sections

    def _section(self, n: int, highest: bool) -> _Section:
        """Reads n-grams, up to and including the next line that begins with a backslash."""
        blocks: list[_Section] = []
        fields: list[str] = []
        lines: list[int] = []
        for line in self._lines:
            if line[0] == "\\":
                blocks.append(self._convert(fields, lines, n, highest))
                return _Section(*map(np.concatenate, zip(*blocks, strict=True)))
            # Only spaces and tabs divide fields: a form feed or a no-break space is part of a word.
            row = line.replace("\t", " ").split(" ")
            if "" in row:
                row = [field for field in row if field]
            if len(row) == n + 1:
                row.append("0")
            elif len(row) != n + 2:
                raise self._unexpected(f"a log-probability, {n} word(s) and perhaps a weight")
            fields += row
            lines.append(self._number)
            if len(lines) == READ_LINES:
                blocks.append(self._convert(fields, lines, n, highest))
                fields, lines = [], []
        raise self._cut_off()

    def _convert(self, fields: list[str], lines: list[int], n: int, highest: bool) -> _Section:
        """Turns rows of `n + 2` fields into numbers, a column at a time, which is quicker."""

        def check(valid: np.ndarray, column: int, cause: str) -> None:
            if not valid.all():
                row = int(valid.argmin())
                self._number = lines[row]
                raise self._error(f"{fields[row * (n + 2) + column][:80]!r} {cause}")

        log_probs, log_backoffs = _logs(fields[:: n + 2]), _logs(fields[n + 1 :: n + 2])
        check(log_probs <= 0, 0, "is not a log-probability, a number of 0 or less")
        check(log_backoffs < np.inf, n + 1, f"follows a {n}-gram, and is not a back-off weight")
        if highest:
            check(log_backoffs == 0, n + 1, "is a back-off weight, but no higher order is declared")
        if n == 1:
            for word in fields[1::3]:
                self.numbers.setdefault(word, len(self.numbers))
        words = np.empty((len(lines), n), np.int32)
        for k in range(n):
            numbers = map(self.numbers.get, fields[k + 1 :: n + 2], itertools.repeat(ABSENT))
            words[:, k] = np.fromiter(numbers, np.int32, len(lines))
            check(words[:, k] != ABSENT, k + 1, "is not among the 1-grams")
        return _Section(words, log_probs, log_backoffs, np.array(lines, np.int64))

    def _not_blank(self, lines: Iterable[str]) -> Iterator[str]:
        for self._number, line in enumerate(lines, 1):
            if line := line.strip(" \t"):
                self._line = line
                yield line

    def _next(self) -> str:
        for line in self._lines:
            return line
        raise self._cut_off()

    def _cut_off(self) -> UserError:
        return self._error("the file is cut off, with no \\end\\")

    def _unexpected(self, expected: str) -> UserError:
        return self._error(f"expected {expected}, but found {self._line[:80]!r}")

    def _error(self, cause: str, remedy: str = _REMEDY) -> UserError:
        return UserError(f"{self._name}, line {self._number}: {cause}. {remedy}")


def _logs(fields: list[str]) -> np.ndarray:
    """Natural logarithms for ARPA's, to base 10. What is not a number becomes NaN."""
    try:
        log10 = np.fromiter(map(float, fields), np.float64, len(fields))
    except ValueError:
        log10 = np.array([float(f) if _NUMBER.fullmatch(f) else math.nan for f in fields])
    with np.errstate(over="ignore"):
        return np.where(log10 <= LOG10_ZERO, -np.inf, log10 * math.log(10)).astype(np.float32)


def _link(sections: list[_Section], vocab_size: int, name: str) -> NGram:
    """Sorts the sections into levels. A context that was pruned away is put back."""
    levels: list[Level] = []
    context_backoffs = np.zeros(1, np.float32)
    # For each n-gram of the file, the index of as much of it as `levels` covers so far.
    prefixes = [np.zeros(len(section.words), np.int64) for section in sections]
    for n, section in enumerate(sections):
        listed = prefixes[n] * vocab_size + section.words[:, n]
        order = np.argsort(listed, kind="stable")
        keys, log_probs = listed[order], section.log_probs[order]
        if (repeats := order[1:][keys[1:] == keys[:-1]]).size:
            line = section.lines[repeats.min()]
            raise UserError(f"{name}, line {line}: this {n + 1}-gram is listed twice. {_REMEDY}")

        if n == 0:
            missing = np.setdiff1d(np.arange(vocab_size), keys)
            implied = np.full(len(missing), -np.inf)
        else:
            model = NGram([*levels, Level(keys, log_probs, context_backoffs)])
            missing, implied = _pruned_contexts(model, sections[n + 1 :], prefixes[n + 1 :])
        places = keys.searchsorted(missing)
        keys, log_probs = np.insert(keys, places, missing), np.insert(log_probs, places, implied)
        levels.append(Level(keys, log_probs, context_backoffs))

        context_backoffs = np.insert(section.log_backoffs[order], places, 0)
        for k in range(n + 1, len(sections)):
            prefixes[k] = find(keys, prefixes[k], sections[k].words[:, n], vocab_size)
    return NGram(levels)


def _pruned_contexts(
    model: NGram, higher: list[_Section], prefixes: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The keys that `higher` n-grams need in the top level, and the scores that backing off gives.

    With those scores and a weight of 1, listing them changes no probability.
    """
    n, size = model.order, model.vocab_size
    keys, ngrams = [np.empty(0, np.int64)], [np.empty((0, n), np.int32)]
    for section, contexts in zip(higher, prefixes, strict=True):
        tokens = section.words[:, n - 1]
        pruned = find(model.levels[-1].keys, contexts, tokens, size) == ABSENT
        keys.append(contexts[pruned] * size + tokens[pruned])
        ngrams.append(section.words[pruned, :n])
    missing, firsts = np.unique(np.concatenate(keys), return_index=True)
    rows = np.concatenate(ngrams)[firsts]
    return missing, model.score(rows, np.ones(rows.shape, bool))[:, -1]


def write_arpa(model: NGram, tokenizer: Tokenizer, path: storage.PathLike, **reading: str) -> None:
    """Writes a new file, whole or not at all, and gzipped if the name ends in `.gz`.

    `reading` is as in `ArpaModel`.
    """
    target = storage.as_path(path)
    require(
        model.vocab_size == tokenizer.vocab_size,
        f"The model has {model.vocab_size:,} tokens and the tokenizer {tokenizer.vocab_size:,}. "
        "Export a model with its own tokenizer.",
    )
    require(
        tokenizer.kind != "imported",
        "An ARPA file cannot hold an imported tokenizer. To move the model, copy its directory.",
    )
    require(
        target.suffix not in (".bz2", ".xz", ".zst"),
        f"An ARPA file is written plain or gzipped, not as {target.suffix}. Use .arpa or .arpa.gz.",
    )
    pieces = [tokenizer.piece(id) for id in range(tokenizer.vocab_size)]
    if "<UNK>" in pieces:
        _log.warning("KenLM will take this model's ordinary word <UNK> for the unknown word.")
    unusual = {key: value for key, value in reading.items() if value != _USUAL_READING[key]}
    head = [f"{_READING_MARK}{urlencode(unusual)}\n"] if unusual else []
    body = _arpa_text(model, tokenizer, np.array(pieces, object))
    blocks = (text.encode() for text in itertools.chain(head, body))
    with storage.output_file(path) as file:
        if target.suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
                compressed.writelines(blocks)
        else:
            file.writelines(blocks)


def _arpa_text(model: NGram, tokenizer: Tokenizer, pieces: np.ndarray) -> Iterator[str]:
    levels = list(model.levels)
    if model.order == 1:  # KenLM refuses a model with no section of bigrams.
        levels.append(Level(np.empty(0, np.int64), np.empty(0), np.zeros(model.vocab_size)))
    yield from _embed_tokenizer(tokenizer)
    yield "\\data\\\n"
    for n, level in enumerate(levels, 1):
        yield f"ngram {n}={len(level.keys)}\n"
    for n, level in enumerate(levels, 1):
        yield f"\n\\{n}-grams:\n"
        for start in range(0, len(level.keys), WRITE_LINES):
            block = slice(start, start + WRITE_LINES)
            columns = [_log10(level.log_probs[block]), *_spell(levels[:n], block, pieces)]
            # Nine digits give back a float32 exactly.
            line = "%.9g\t" + " ".join(["%s"] * n)
            if n < len(levels):
                columns.append(_log10(levels[n].log_backoffs[block]))
                line += "\t%.9g"
            yield "".join(map((line + "\n").__mod__, zip(*columns, strict=True)))
    yield "\n\\end\\\n"


def _spell(levels: list[Level], block: slice, pieces: np.ndarray) -> list[list[str]]:
    """The first token, the second, and so on, of a `block` of the last level's n-grams."""
    columns = []
    ngrams: slice | np.ndarray = block
    for level in reversed(levels):
        ngrams, tokens = np.divmod(level.keys[ngrams], len(pieces))
        columns.append(pieces[tokens].tolist())
    return columns[::-1]


def _log10(logs: np.ndarray) -> list[float]:
    values = logs.astype(np.float64) / math.log(10)
    require(
        not (np.isfinite(values) & (values <= LOG10_ZERO)).any(),
        f"The model has a probability of 1e{LOG10_ZERO} or less, which in ARPA means zero. "
        "Fit it with a larger pseudocount or discount.",
    )
    return values.clip(min=LOG10_ZERO).tolist()


def _embed_tokenizer(tokenizer: Tokenizer) -> Iterator[str]:
    """Comment lines that hold the tokenizer's files in Base64. Plain words need none."""
    if tokenizer.kind == "words" and not tokenizer.lowercase:
        return
    case = ", of lowercased text" if tokenizer.lowercase else ""
    yield f"# The tokens are those of a {tokenizer.kind} tokenizer{case}, which follows.\n"
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save(directory)
        for file in sorted(Path(directory).iterdir()):
            for part in base64.encodebytes(file.read_bytes()).decode().split():
                yield f"{_TOKENIZER_MARK}{file.name} {part}\n"


def _recover_tokenizer(comments: Iterable[str], words: Sequence[str], name: str) -> Tokenizer:
    """The tokenizer that `_embed_tokenizer` wrote, or else one that knows `words`."""
    parts = collections.defaultdict(list)
    for match in filter(None, map(_TOKENIZER_LINE.match, comments)):
        parts[match[1]].append(match[2])
    if not parts:
        _warn_of_pieces(words, name)
        return WordTokenizer(words)
    remedy = "Export the model again."
    with tempfile.TemporaryDirectory() as directory:
        try:
            for file, lines in parts.items():
                Path(directory, file).write_bytes(base64.b64decode("".join(lines), validate=True))
            tokenizer = load_tokenizer(directory)
        except ValueError as error:
            raise UserError(
                f"The tokenizer in the comments of {name} is damaged, or from a newer lm. {remedy}"
            ) from error
    pieces = {tokenizer.piece(id) for id in range(tokenizer.vocab_size)}
    require(
        pieces.issuperset(words),
        f"{name} lists tokens that the tokenizer in its comments does not have. {remedy}",
    )
    return tokenizer


def _warn_of_pieces(words: Sequence[str], name: str) -> None:
    marked = sum(word.startswith(SPACE_MARK) for word in words)
    if marked and (marked > len(words) / 10 or sum(len(w) == 1 for w in words) > len(words) / 4):
        _log.warning(
            "%s seems to list subwords or characters, but holds no tokenizer. They are read as "
            "words, so give it only text that is already cut into them, with spaces between.",
            name,
        )
