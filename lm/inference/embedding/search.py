"""A stored index of texts, searched exactly by cosine.

An index is a folder of `index.npz`, with the vectors and the texts, and `index.json`, with the
format, the model's place and digest, and a checksum of the other file.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm import storage
from lm.classical.archive import load_arrays, save_arrays
from lm.errors import require
from lm.inference.embedding.similarity import Embedder, unit_length

FORMAT = 1

_FILE, _REMEDY = "index.npz", "Build the index again."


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
    commit: str = ""  # And its commit, if it is on the Hub.

    @classmethod
    def build(cls, model: Embedder, texts: Iterable[str], location: str = "") -> "Index":
        texts = list(texts)
        vectors = unit_length(model.embed(texts))
        vectors[[not text.strip() for text in texts]] = 0  # Kept, so that the numbers are right.
        require(vectors.any(), f"{model.name} has a vector for none of the texts. Give others.")
        return cls(
            texts, vectors, location or model.name, model.digest, getattr(model, "commit", "")
        )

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
        """Into a folder that is new or empty."""
        texts = np.frombuffer(json.dumps(list(self.texts)).encode(), np.uint8)
        about = {"model": self.model, "model_digest": self.digest, "model_commit": self.commit}
        with storage.output_folder(directory, last="index.json", flag="--index") as folder:
            arrays = {"vectors": self.vectors, "texts": texts}
            save_arrays(folder / _FILE, arrays, {"format": FORMAT, **about})

    @classmethod
    def load(cls, directory: storage.PathLike) -> "Index":
        path = storage.as_path(directory) / _FILE
        require(
            path.with_suffix(".json").exists(),
            f"There is no index at {directory}. Build one with: lm search --model=M --corpus=FILE "
            f"--index={directory}",
        )
        arrays, about = load_arrays(path, FORMAT, "index", _REMEDY)
        require(
            all(isinstance(about.get(key), str) for key in ("model", "model_digest")),
            f"{path.with_suffix('.json')} is damaged. {_REMEDY}",
        )
        texts = json.loads(arrays["texts"].tobytes())
        return cls(
            texts,
            arrays["vectors"],
            about["model"],
            about["model_digest"],
            str(about.get("model_commit", "")),
        )
