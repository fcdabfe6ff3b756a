"""Arrays in a file, beside a description that holds its checksum."""

import array
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from lm import storage
from lm.errors import require


def save_arrays(path: epath.Path, arrays: Mapping[str, Any], description: dict[str, Any]) -> None:
    """Writes `path`, a .npz file, and then the .json file of the same name."""
    with storage.atomic_writer(path) as file:
        np.savez(file, **arrays)
    storage.write_json(path.with_suffix(".json"), description | {"sha256": storage.checksum(path)})


def load_arrays(
    path: epath.Path,
    newest: int,
    kind: str = "model",
    remedy: str = "Restore it from a copy, or train again in a new directory.",
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    described = path.with_suffix(".json")
    description = storage.read_versioned(described, newest)
    require(
        path.exists() and storage.checksum(path) == description.get("sha256"),
        f"The {kind} is damaged: {path} is missing or does not match the checksum in "
        f"{described.name}. {remedy}",
    )
    with path.open("rb") as file, np.load(file) as arrays:
        return dict(arrays), description


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A list of JSON values as two arrays, so that it can be memory-mapped and read in part."""

    content: np.ndarray  # uint8
    offsets: np.ndarray  # [N + 1]

    @classmethod
    def of(cls, values: Iterable[Any]) -> Self:
        content, offsets = bytearray(), array.array("q", [0])
        for value in map(json.JSONEncoder(ensure_ascii=False).encode, values):
            content += value.encode(errors="surrogatepass")
            offsets.append(len(content))
        return cls(np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64))

    @classmethod
    def join(cls, lists: Sequence[Self]) -> Self:
        if len(lists) == 1:
            return lists[0]
        sizes = np.concatenate([[0], *(np.diff(each.offsets) for each in lists)])
        return cls(np.concatenate([each.content for each in lists]), sizes.cumsum())

    def slice(self, start: int, stop: int) -> "Packed":
        offsets = self.offsets[start : stop + 1]
        return Packed(self.content[offsets[0] : offsets[-1]], offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        return json.loads(self.content[self.offsets[row] : self.offsets[row + 1]].tobytes())

    def __iter__(self) -> Iterator[Any]:
        content, spans = self.content.data, itertools.pairwise(self.offsets.data)
        return (json.loads(str(content[a:b], "utf-8", "surrogatepass")) for a, b in spans)
