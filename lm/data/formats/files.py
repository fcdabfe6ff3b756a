"""Finds the files that a name, a folder or a glob stands for."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence

from etils import epath

from lm.data.formats.compression import plain_name
from lm.data.formats.own_outputs import is_own_output
from lm.errors import UserError, require
from lm.storage import PARTIAL_SUFFIX, PathLike, as_path, children, is_remote

Source = PathLike | Sequence[PathLike]

_LONGEST_PATH = 4096
_WILDCARD = re.compile(r"[*?[]")
# What editors, file managers, archivers and batch jobs leave beside the data.
_LITTER = re.compile(
    r"\..*|.*~|~\$.*|#.*#|__MACOSX|__pycache__|_SUCCESS|Icon\r|(?i:thumbs\.db|desktop\.ini)"
    rf"|.*:Zone\.Identifier|.*{re.escape(PARTIAL_SUFFIX)}"
)


def source_names(source: Source) -> list[str]:
    several = [source] if isinstance(source, str | os.PathLike) else source
    return [os.fspath(name) for name in several]


def find_files(source: Source) -> list[epath.Path]:
    """The files of each name in turn. Those of a folder, at any depth, or of a glob are sorted."""
    names = source_names(source)
    require(names and all(names), "No data was named. Give a file, a folder or a glob.")
    return [path for name in names for path in _find(name)]


def find_inputs(source: Source) -> list[epath.Path | None]:
    """As `find_files`, but "-" is standard input, for which it gives None."""
    return [
        p for name in source_names(source) for p in ([None] if name == "-" else find_files(name))
    ]


def shown(source: Source | None) -> str:
    """For messages. None is standard input too."""
    names = ["-"] if source is None else source_names(source)
    return ", ".join("standard input" if name == "-" else name for name in names)


def stamp(path: epath.Path) -> tuple[int, int]:
    """The size and the time of change: if they stay, so presumably did the content."""
    if is_remote(path):
        remote = path.stat()
        return remote.length, remote.mtime
    local = os.stat(path)
    return local.st_size, local.st_mtime_ns


def _find(name: str) -> list[epath.Path]:
    path = as_path(name)
    if path.is_dir():
        found = set(_files_under(path))
        require(
            found,
            f"The folder {name} holds no files, or only hidden ones and lm's own. Give another.",
        )
    elif path.exists():  # Before globbing, since "notes [old].txt" is a name.
        return [path]
    elif "\n" in name or len(name) > _LONGEST_PATH:
        raise UserError(
            f"{name[:40]!r}... is text, where a path is wanted. Save it in a file, or in Python "
            "give lm.data.Corpus.from_text(text)."
        )
    elif _WILDCARD.search(name):
        base = next(parent for parent in path.parents if _is_literal(parent))
        matches = _matches(base, path.relative_to(base).parts)
        found = {file for match in matches for file in _files_under(match)}
        require(found, f"No file matches {name}. Check the pattern.")
    else:
        raise UserError(f"{name} does not exist. Check the path.")
    return sorted(found, key=lambda file: (file.parent.parts, plain_name(file.name), file.name))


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
    named = (child for child in children(folder) if not _LITTER.fullmatch(child.name))
    return [child for child in named if not _loops(child) and not is_own_output(child)]


def _loops(path: epath.Path) -> bool:
    """Whether `path` is a link to a folder that we came through to reach it."""
    if is_remote(path) or not os.path.islink(path):
        return False
    return os.path.realpath(path) in map(os.path.realpath, path.parents)
