"""An index on disk: `index.json`, and beside it a file `GENERATION.NAME.npy` for each array.

No array is ever changed. Adding writes the next generation, then replaces `index.json` in one step,
and only then deletes the last. So a kill leaves the old index or the new one.
"""

import contextlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from lm import storage
from lm.classical.archive import load_arrays
from lm.data.documents import NO_FIELD, Reading
from lm.data.formats.files import find_files
from lm.errors import UserError, require
from lm.inference.collection import Collection, Part

FORMAT = 3
FILE, LOCK, REMEDY = "index.json", ".lock", "Build the index again."

_CHECKED_BYTES = 1 << 26  # A search checks only the size of a larger file, so as not to read it.
_ARRAY = re.compile(r"\.?(\d+\.\w+\.npy|index\.npz)(\.\w+\.partial)?")
_BEFORE_FORMAT_2 = {"too_long": "cut"} | dict.fromkeys(
    ("model_commit", "query_prompt", "document_prompt", "corpus", "text_field", "encoding"), ""
)

Arrays = Mapping[str, np.ndarray]

_log = logging.getLogger(__name__)


def create(directory: storage.PathLike, about: dict[str, Any], arrays: Arrays) -> None:
    """In a folder that is new or empty."""
    with storage.output_folder(directory, last=FILE, flag="--index") as folder:
        _write(folder, directory, about, arrays, 1)


def replace(directory: storage.PathLike, about: dict[str, Any], arrays: Arrays) -> None:
    """The caller holds the folder's `LOCK`."""
    folder = storage.as_path(directory)
    generation = 1 + int(describe(directory).get("generation", 0))
    _write(folder, directory, about, arrays, generation)
    for file in storage.children(folder):
        if _ARRAY.fullmatch(file.name) and not file.name.startswith(f"{generation}."):
            file.unlink()


def describe(directory: storage.PathLike) -> dict[str, Any]:
    path = storage.as_path(directory) / FILE
    require(
        path.exists(),
        f"There is no index at {directory}. Build one with: lm search --model=M --corpus=FILE "
        f"--index={directory}",
    )
    return storage.read_versioned(path, FORMAT)


def read(directory: storage.PathLike, check_all: bool = False) -> tuple[dict[str, Any], Arrays]:
    """What was given to `create`, whatever its format. Local arrays are memory-mapped."""
    folder, about = storage.as_path(directory), describe(directory)
    start = "" if about["format"] == 1 or storage.is_remote(folder) else os.path.realpath(folder)
    if about["format"] < 3:
        about, arrays = _converted(folder)
    else:
        try:
            arrays = {name: _array(folder, about, name, check_all) for name in about["arrays"]}
        except (UserError, FileNotFoundError):
            if describe(directory) == about:
                raise
            return read(directory, check_all)  # It has just been added to.
    parts = [
        Part(**part | {"corpus": absolute(part["corpus"], start)})._replace(
            reading=Reading(*part["reading"])
        )
        for part in about["parts"]
    ]
    return about | {"model": absolute(about["model"], start), "parts": parts}, arrays


def absolute(place: str, folder: str = "") -> str:
    return str(storage.as_path(os.path.join(folder, place))) if _is_local(place) else place


def _write(
    folder: epath.Path, home: storage.PathLike, about: dict[str, Any], arrays: Arrays, number: int
) -> None:
    """Paths are stored from `home`. Only those who can read the corpus can read the files."""
    parts: Sequence[Part] = about["parts"]
    sources, described = [], {}
    with contextlib.suppress(UserError):  # A part has no corpus, or that is gone.
        sources = find_files([part.corpus for part in parts])
    storage.keep_private(folder, sources)
    for name, array in arrays.items():
        path = folder / f"{number}.{name}.npy"
        with storage.atomic_writer(path) as file:
            np.save(file, array)
        described[name] = {"bytes": storage.size_of(path), "sha256": storage.checksum(path)}
    placed = {
        "model": _relative(about["model"], home),
        "parts": [part._asdict() | {"corpus": _relative(part.corpus, home)} for part in parts],
    }
    stored = {"generation": number, "arrays": described}
    storage.write_json(folder / FILE, {"format": FORMAT} | about | placed | stored)
    storage.keep_private(folder, sources)  # Now its files too, as they may move out of it.


def _array(folder: epath.Path, about: dict[str, Any], name: str, check_all: bool) -> np.ndarray:
    path, expected = folder / f"{about['generation']}.{name}.npy", about["arrays"][name]
    size = storage.size_of(path) if _ARRAY.fullmatch(f"{about['generation']}.{name}.npy") else None
    is_trusted = size and size > _CHECKED_BYTES and not check_all
    require(
        size == expected["bytes"] and (is_trusted or storage.checksum(path) == expected["sha256"]),
        f"The index is damaged: {path} is missing or does not match the checksum in {FILE}. "
        f"{REMEDY}",
    )
    if not storage.is_remote(path):
        return np.asarray(np.load(os.fspath(path), mmap_mode="r"))
    with path.open("rb") as file:
        return np.asarray(np.load(file))


def _converted(folder: epath.Path) -> tuple[dict[str, Any], Arrays]:
    """Formats 1 and 2 have one vector for each whole text, and no ids or titles."""
    arrays, about = load_arrays(folder / "index.npz", FORMAT, "index", REMEDY)
    if about["format"] == 1:
        _log.info("%s does not name its corpus, so it has the texts as they were.", folder)
        about = _BEFORE_FORMAT_2 | about
    texts = json.loads(arrays["texts"].tobytes())
    reading = Reading(about["text_field"], NO_FIELD, NO_FIELD, "lines")
    part = Part(about["corpus"], reading, about["encoding"], len(texts))
    rows = Collection.of(texts).rows
    spans = np.array([(row, 0, len(text)) for row, text in enumerate(texts)])
    new = {"parts": [part._asdict()], "language": "", "passage_words": 0, "bm25_weight": 0.0}
    packed = {"documents": rows.content, "document_offsets": rows.offsets}
    return about | new, packed | {"passages": spans, "vectors": arrays["vectors"]}


def _is_local(place: str) -> bool:
    return bool(place) and not place.startswith(storage.HUB) and not storage.is_remote(place)


def _relative(place: str, folder: storage.PathLike) -> str:
    """No path leads from a bucket to a disk, so there it is the path from the working directory."""
    if not _is_local(place):
        return place
    start = "." if storage.is_remote(folder) else os.path.realpath(storage.as_path(folder))
    return os.path.relpath(place, start)
