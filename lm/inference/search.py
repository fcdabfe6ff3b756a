"""A stored index of texts, searched exactly by cosine.

An index is a folder of `vectors.npy`, `texts.json` and `index.json`. The last is written last, and
holds the format, the model's name and digest, and a checksum of each of the others.
"""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from lm import storage
from lm.errors import require
from lm.inference.similarity import Embedder, unit_length

FORMAT = 1

_MANIFEST, _VECTORS, _TEXTS = "index.json", "vectors.npy", "texts.json"


class Hit(NamedTuple):
    number: int  # Of the line or record in the corpus, from 1.
    cosine: float
    text: str


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    texts: Sequence[str]
    vectors: np.ndarray  # [N, D], of unit length, or zeros for a text that no query finds.
    model: str  # Where the model that made them was.
    digest: str  # That model's.

    @classmethod
    def build(cls, model: Embedder, texts: Iterable[str], location: str = "") -> "Index":
        texts = list(texts)
        vectors = unit_length(model.embed(texts))
        vectors[[not text.strip() for text in texts]] = 0  # Kept, so that the numbers are right.
        require(vectors.any(), f"{model.name} has a vector for none of the texts. Give others.")
        return cls(texts, vectors, location or model.name, model.digest)

    def search(self, model: Embedder, queries: Sequence[str], top: int = 5) -> Iterator[list[Hit]]:
        """The best hits of each query. A blank one, or one with no vector, has none."""
        require(top >= 1, f"Ask for at least 1 hit, not {top}.")
        require(
            model.digest == self.digest,
            f"The index was built by another model than the one now at {model.name}, so their "
            f"vectors cannot be compared. Give the model that was at {self.model}, or build a new "
            "index.",
        )
        findable = np.flatnonzero(self.vectors.any(1))
        for query, vector in zip(queries, unit_length(model.embed(queries)), strict=True):
            cosines = self.vectors @ vector
            best = findable[np.argsort(-cosines[findable], kind="stable")[:top]]
            hits = [Hit(i + 1, float(cosines[i]), self.texts[i]) for i in best.tolist()]
            yield hits if query.strip() and vector.any() else []

    def save(self, directory: storage.PathLike) -> None:
        folder = require_room(directory)
        vectors = io.BytesIO()
        np.save(vectors, self.vectors)
        files = {_VECTORS: vectors.getvalue(), _TEXTS: json.dumps(list(self.texts)).encode()}
        for name, content in files.items():
            with storage.atomic_writer(folder / name) as file:
                file.write(content)
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        about = {"format": FORMAT, "model": self.model, "model_digest": self.digest, "sha256": sums}
        storage.write_json(folder / _MANIFEST, about)

    @classmethod
    def load(cls, directory: storage.PathLike) -> "Index":
        folder = storage.as_path(directory)
        require(
            (folder / _MANIFEST).exists(),
            f"There is no index at {directory}. Build one with: lm search --model=M --corpus=FILE "
            f"--index={directory}",
        )
        about = storage.read_versioned(folder / _MANIFEST, FORMAT)
        kinds = {"model": str, "model_digest": str, "sha256": dict}
        whole = all(isinstance(about.get(key), kind) for key, kind in kinds.items())
        require(whole, f"{folder / _MANIFEST} is damaged. Build the index again.")

        def checked(name: str) -> bytes:
            content = (folder / name).read_bytes() if (folder / name).exists() else b""
            require(
                hashlib.sha256(content).hexdigest() == about["sha256"].get(name),
                f"{folder / name} is missing or damaged. Build the index again.",
            )
            return content

        vectors = np.load(io.BytesIO(checked(_VECTORS)), allow_pickle=False)
        return cls(json.loads(checked(_TEXTS)), vectors, about["model"], about["model_digest"])


def require_room(directory: storage.PathLike) -> epath.Path:
    """Refuses a place where a new index would replace something."""
    folder = storage.as_path(directory)
    require(
        not folder.exists() or (folder.is_dir() and not storage.children(folder)),
        f"{directory} exists. To search it, leave out --corpus; to build an index, choose a new "
        "folder or remove this one.",
    )
    return folder
