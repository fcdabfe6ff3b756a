"""Finds the files that a name, a folder, a glob or an archive stands for, and opens them."""

import codecs
import contextlib
import contextvars
import dataclasses
import fnmatch
import functools
import os
import re
import sys
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from etils import epath

from lm.data.formats.compression import broken, decompress, plain_name
from lm.data.formats.hub import HubSplit, is_on_hub
from lm.data.formats.own_outputs import is_own_output
from lm.errors import UserError, require
from lm.storage import PARTIAL_SUFFIX, PathLike, as_path, children, is_remote

Source = PathLike | Sequence[PathLike]

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".tar", ".tgz", ".tbz2", ".txz"), "tar"),
    ".csv": "csv",
    ".zip": "zip",
}
_ARCHIVES = ("tar", "zip")
_LONGEST_PATH = 4096
_WILDCARD = re.compile(r"[*?[]")
# What editors, file managers, archivers and batch jobs leave beside the data.
_LITTER = re.compile(
    r"\..*|.*~|~\$.*|#.*#|__MACOSX|__pycache__|_SUCCESS|Icon\r|(?i:thumbs\.db|desktop\.ini)"
    rf"|.*:Zone\.Identifier|.*{re.escape(PARTIAL_SUFFIX)}"
)
_JOB_LITTER = re.compile(r"_(committed|started)_.*|_(common_)?metadata|_temporary")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read the files that are found while it is in force."""

    encoding: str = ""  # Of those that are not Unicode. Of several, with commas, the likeliest.
    former: str = ""  # For a run of release 0.1, whether its tables had a "header" or "no_header".
    guessed: set[str] = dataclasses.field(default_factory=set, compare=False)  # Encodings, so far.


_READING = contextvars.ContextVar("reading", default=ReadOptions())  # noqa: B039


@contextlib.contextmanager
def encoded_as(encoding: str, former: str | None = None) -> Iterator[ReadOptions]:
    """Within it, a file that is not Unicode is read in `encoding`. "" leaves that as it was."""
    for name in filter(None, encoding.split(",")):
        try:
            b"a".decode(codecs.lookup(name).name, "ignore")  # Python has codecs such as hex too.
        except (LookupError, ValueError):
            raise UserError(f"Unknown encoding {name!r}. Give one such as windows-1250.") from None
    reading = _READING.get()
    if encoding not in ("", reading.encoding) or former is not None:
        reading = ReadOptions(encoding or reading.encoding, former or "")
    token = _READING.set(reading)
    try:
        yield reading
    finally:
        _READING.reset(token)


@dataclasses.dataclass(frozen=True)
class File:
    path: epath.Path | None  # None is standard input.
    member: str = ""  # A file in the archive at `path`, or a sheet of the workbook.
    folders: tuple[str, ...] = ()  # Those between it and what the user named.
    gathered: bool = False  # Whether the user named a folder or an archive that holds it.
    reading: ReadOptions = dataclasses.field(default_factory=_READING.get)

    def __str__(self) -> str:
        return "/".join(filter(None, [str(self.path or "standard input"), self.member]))

    @property
    def is_packed(self) -> bool:
        return bool(self.path and self.member and _format(self.path.name) in _ARCHIVES)

    @property
    def format(self) -> str:
        """By the name: "json", "csv", "tsv", "parquet", "workbook", or else "text"."""
        return _format(self.member if self.is_packed else self.path.name if self.path else "")

    @functools.cached_property
    def is_pipe(self) -> bool:
        """If so, it can be read only once, and the rest of it may be long in coming."""
        return self.path is None or not (is_remote(self.path) or os.path.isfile(self.path))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _errors_of(self):
            if self.path is None:
                yield sys.stdin.buffer
            elif self.is_packed:
                with _open_archive(self.path, stamp(self.path)).members[self.member]() as file:
                    yield file
            else:
                with self.path.open("rb") as file:
                    yield file

    @contextlib.contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Its content, which is unpacked into a temporary file if need be."""
        with self.open() as file:
            if not (self.is_packed or self.is_pipe):
                is_plain = file.read(4) in (b"PAR1", b"PK\x03\x04")
                file.seek(0)
                if is_plain:
                    yield file
                    return
            with tempfile.TemporaryFile() as unpacked:
                unpacked.writelines(decompress(file, str(self)))
                unpacked.seek(0)
                yield unpacked


def source_names(source: Source) -> list[str]:
    several = [source] if isinstance(source, str | os.PathLike) else source
    return [os.fspath(name) for name in several]


def find_files(source: Source) -> list[epath.Path]:
    """What `source` stands for on disk: an archive is one file."""
    return [file.path for name in _names(source) for file in _find(name) if file.path]


def find_inputs(source: Source, encoding: str = "") -> list[File]:
    """The files of each name in turn. Those of a folder, an archive or a glob are sorted."""
    with encoded_as(encoding):
        return [found for name in _names(source) for f in _find(name) for found in _unpack(f)]


def find_regular(source: Source, encoding: str = "") -> list[File]:
    """As `find_inputs`, for data that is read more than once."""
    files = find_inputs(source, encoding)
    for file in files:
        require(
            not file.is_pipe,
            f"{file} is not a regular file, and this data is read more than once. Save its content "
            "to a file first.",
        )
    return files


def shown(source: Source | File) -> str:
    """For messages."""
    names = [str(source)] if isinstance(source, File) else source_names(source)
    return ", ".join("standard input" if name == "-" else name for name in names)


def stamp(path: epath.Path) -> tuple[int, int]:
    """The size and the time of change: if they stay, so presumably did the content."""
    if is_remote(path):
        remote = path.stat()
        return remote.length, remote.mtime
    local = os.stat(path)
    return local.st_size, local.st_mtime_ns


def _format(name: str) -> str:
    return _FORMATS.get(os.path.splitext(plain_name(name))[1].lower(), "text")


def _names(source: Source) -> list[str]:
    names = source_names(source)
    require(names and all(names), "No data was named. Give a file, a folder or a glob.")
    return names


def _find(name: str) -> list[File]:
    if name == "-":
        return [File(None)]
    if is_on_hub(name):
        return [File(epath.Path(shard)) for shard in HubSplit.named(name).fetch()]
    base = path = as_path(name)
    if path.is_dir():
        found = set(_files_under(path))
        require(
            found,
            f"The folder {name} holds no files, or only hidden ones and lm's own. Give another.",
        )
    elif path.exists():  # Before globbing, since "notes [old].txt" is a name.
        return [File(path)]
    elif "\n" in name or len(name) > _LONGEST_PATH:
        raise UserError(
            f"{name[:40]!r}... is text, where a path is wanted. Save it in a file, or in Python "
            "give lm.data.Corpus.from_text(text)."
        )
    elif outer := next(filter(_has_members, path.parents), None):
        return [File(outer, "/".join(path.relative_to(outer).parts))]
    elif _WILDCARD.search(name):
        base = next(parent for parent in path.parents if _is_literal(parent))
        matches = _matches(base, path.relative_to(base).parts)
        found = {file for match in matches for file in _files_under(match)}
        require(found, f"No file matches {name}. Check the pattern.")
    else:
        raise UserError(f"{name} does not exist. Check the path.")
    ordered = sorted(found, key=lambda file: _order(file.parts))
    return [File(file, "", file.parts[len(base.parts) : -1], base == path) for file in ordered]


def _order(parts: Sequence[str]) -> tuple[Sequence[str], str, str]:
    return parts[:-1], plain_name(parts[-1]), parts[-1]


def _is_literal(path: epath.Path) -> bool:
    return not _WILDCARD.search(os.fspath(path)) or (not is_remote(path) and path.exists())


def _matches(base: epath.Path, pattern: Sequence[str]) -> Iterator[epath.Path]:
    """Like `glob`, but epath's own knows no `**`."""
    if not pattern:
        yield base
    elif base.is_dir():
        if pattern[0] == "**":
            yield from _matches(base, pattern[1:])
        for child in _children(base):
            if pattern[0] == "**":
                yield from _matches(child, pattern)
            elif fnmatch.fnmatchcase(child.name, pattern[0]):
                yield from _matches(child, pattern[1:])


def _files_under(path: epath.Path) -> Iterator[epath.Path]:
    if path.is_dir():
        for child in _children(path):
            yield from _files_under(child)
    else:
        yield path


def _children(folder: epath.Path) -> list[epath.Path]:
    named = (child for child in children(folder) if not _is_litter(child.name))
    return [child for child in named if not _loops(child) and not is_own_output(child)]


def _is_litter(name: str) -> bool:
    is_a_jobs = _JOB_LITTER.fullmatch(name) and not _READING.get().former
    return bool(is_a_jobs or _LITTER.fullmatch(name))


def _loops(path: epath.Path) -> bool:
    """Whether `path` is a link to a folder that we came through to reach it."""
    if is_remote(path) or not os.path.islink(path):
        return False
    return os.path.realpath(path) in map(os.path.realpath, path.parents)


def _has_members(path: epath.Path) -> bool:
    return _format(path.name) in (*_ARCHIVES, "workbook") and path.exists() and not path.is_dir()


def _unpack(file: File) -> list[File]:
    """An archive is read as the folder that it would unpack to."""
    if file.path is None or _format(file.path.name) not in _ARCHIVES:
        return [file]
    with _errors_of(file):
        members = _open_archive(file.path, stamp(file.path)).members
    if file.member in members:
        return [file]
    prefix = file.member and file.member + "/"
    below = (name.removeprefix(prefix).split("/") for name in members if name.startswith(prefix))
    kept = sorted((parts for parts in below if not any(map(_is_litter, parts))), key=_order)
    require(kept, f"{file} holds no files, or only hidden ones. Check the path.")
    return [File(file.path, prefix + "/".join(p), (*file.folders, *p[:-1]), True) for p in kept]


class _Archive:
    """`members` opens each file by its name. Nothing is extracted under a name of its own."""

    def __init__(self, path: epath.Path):
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        file = stack.enter_context(File(path).open_seekable())
        found: dict[str, Callable[..., IO[bytes]]]
        if _format(path.name) == "zip":
            zipped = zipfile.ZipFile(file)
            names = (name for name in zipped.namelist() if not name.endswith("/"))
            found = {name: functools.partial(zipped.open, name) for name in names}
        else:
            tar = tarfile.TarFile(fileobj=file)
            files = (member for member in tar if member.isfile() or member.islnk())
            found = {m.name: functools.partial(tar.extractfile, m) for m in files}  # type: ignore[misc]
        self.members = {re.sub(r"^(\.*/)+", "", name): opener for name, opener in found.items()}


@functools.lru_cache(maxsize=2)  # Those of training and of validation.
def _open_archive(path: epath.Path, _stamp: tuple[int, int]) -> _Archive:
    return _Archive(path)


@contextlib.contextmanager
def _errors_of(file: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot read {file}: {cause}. Check it and its permissions.") from error
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise broken(str(file), f"cut off or damaged ({error})") from error
    except RuntimeError as error:  # How zipfile refuses a password, or a method that it lacks.
        if not file.is_packed:
            raise
        raise UserError(f"Cannot read {file}: {error}. Unpack the archive first.") from error
