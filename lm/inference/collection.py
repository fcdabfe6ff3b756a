"""The documents of an index: where each came from, and reading them again when that changes."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lm import storage
from lm.classical.archive import Packed
from lm.data.documents import Document, Reading, read_documents
from lm.data.formats.decoding import Input
from lm.data.formats.files import File, encoded_as, find_inputs, shown, stamp
from lm.data.formats.hub import is_on_hub
from lm.data.formats.texts import empty
from lm.errors import UserError, require

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """The documents that came from one file, folder or glob."""

    corpus: str = ""  # Empty if they cannot be read again.
    reading: Reading = Reading()
    encoding: str = ""
    documents: int = 0
    stamp: str = ""  # Of its files' names, sizes and times.

    @property
    def folder(self) -> str:
        """What its documents' files are named from, so that an index can move with them."""
        return os.path.dirname(self.corpus)

    def pack(self, document: Document) -> tuple[Any, ...]:
        text, id, title, file, *rest = document
        return text, id, title, _relative_file(file, self.folder), *rest

    def unpack(self, row: Sequence[Any]) -> Document:
        text, id, title, file, *rest = row
        return Document(text, id, title, _absolute_file(file, self.folder), *rest)


@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    rows: Packed = dataclasses.field(default_factory=lambda: Packed.of([]))
    parts: Sequence[Part] = ()

    @classmethod
    def of(cls, texts: Iterable[str | Document]) -> "Collection":
        require(not isinstance(texts, str), "Give a list of texts, such as [text].")
        rows = Packed.of(text if isinstance(text, Document) else Document(text) for text in texts)
        return cls(rows, [Part(documents=len(rows))])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Document:
        return self.parts[bisect.bisect(self._starts, row) - 1].unpack(self.rows[row])

    def __iter__(self) -> Iterator[Document]:
        parts = (itertools.repeat(part, part.documents) for part in self.parts)
        return map(Part.unpack, itertools.chain.from_iterable(parts), self.rows)

    def part(self, index: int) -> "Collection":
        return Collection(self.rows.slice(*self._starts[index : index + 2]), [self.parts[index]])

    def contents(self) -> Iterator[list[str]]:
        """The text, id and title of each document."""
        return (row[:3] for row in self.rows)

    def require_distinct_ids(self) -> None:
        first: dict[str, int] = {}
        for row, (_, id, _) in enumerate(self.contents()):
            if id and first.setdefault(id, row) != row:
                raise UserError(
                    f"{self[row].place}: the id {id!r} is also that of {self[first[id]].place}. "
                    "Make the ids differ, or set id_field to another field, or to - for none."
                )

    def up_to_date(self, corpus: storage.PathLike = "", **reading: str) -> "Collection":
        """With each part as it is now, and then with those files of `corpus` that none has.

        A part that cannot be read stays as it was. `reading` has the fields of `Reading`.
        """
        taken, found = set[str](), list[tuple[Part, Packed | None]]()
        for part in self.parts:
            try:
                found.append(_read(part, part.corpus, taken) if part.corpus else (part, None))
            except UserError as error:
                cause = str(error).partition(". ")[0]
                _log.warning("Hits may be texts that have since left the corpus: %s.", cause)
                found.append((part, None))
        if name := os.fspath(corpus):
            with encoded_as("") as options:
                new = Part(_place_of(name), Reading(**reading), options.encoding)
            part, rows = _read(new, name, taken)
            found += [(part, rows)] if part.documents else []
        if all(rows is None for _, rows in found):
            return self
        pieces = [self.part(i).rows if rows is None else rows for i, (_, rows) in enumerate(found)]
        return Collection(Packed.join(pieces), [part for part, _ in found])

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(part.documents for part in self.parts)]


def _read(part: Part, name: str, taken: set[str]) -> tuple[Part, Packed | None]:
    """The documents of its files that are not yet `taken`, or None if those have not changed."""
    files = [file for file in find_inputs(name, part.encoding) if str(file) not in taken]
    taken.update(map(str, files))
    now = _stamp(files, part.folder) if part.corpus else ""
    if now and now == part.stamp:
        return part, None
    documents = (each for file in files for each in read_documents(Input(file), part.reading))
    rows = Packed.of(map(part.pack, documents))
    if files and not any(text.strip() or title for text, _, title, *_ in rows):
        raise empty(shown(name))
    return part._replace(documents=len(rows), stamp=now), rows


def _stamp(files: Sequence[File], folder: str) -> str:
    facts = [(_relative_file(str(f), folder), stamp(f.path)) for f in files if f.path]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _place_of(corpus: str) -> str:
    """Nothing for a pipe."""
    place = corpus if is_on_hub(corpus) else str(storage.as_path(corpus))
    is_pipe = os.path.exists(place) and not (os.path.isfile(place) or os.path.isdir(place))
    is_pipe |= corpus == "-" or place.startswith("/dev/fd/") or place == "/dev/stdin"
    return "" if is_pipe else place


@functools.lru_cache(maxsize=1)  # A file's documents come in a row.
def _relative_file(file: str, folder: str) -> str:
    return os.path.relpath(file, folder) if os.path.isabs(folder) else file


@functools.lru_cache(maxsize=1)
def _absolute_file(file: str, folder: str) -> str:
    return os.path.normpath(f"{folder}/{file}") if file and os.path.isabs(folder) else file
