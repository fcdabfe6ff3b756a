"""A stored index of texts, searched exactly by cosine.

An index is a folder of `index.npz`, with the vectors and the texts, and `index.json`, with a
checksum of that file and with how the vectors were made. Its paths are relative to the folder.
"""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm import storage
from lm.classical.archive import load_arrays, save_arrays
from lm.data import read_inputs
from lm.data.batches.texts import Prompts
from lm.data.formats.files import encoded_as, find_files
from lm.errors import UserError, require
from lm.inference.vectors import Embedder, unit_length

FORMAT = 2

_FILE, _REMEDY = "index.npz", "Build the index again."
# The fields of `Index` that `index.json` holds, by their keys there.
_KEYS = {"model_digest": "digest", "model_commit": "commit"} | {
    key: key
    for key in (
        *("model", "query_prompt", "document_prompt", "too_long"),
        *("corpus", "text_field", "encoding"),
    )
}
_BEFORE_FORMAT_2 = dict.fromkeys(_KEYS.keys() - {"model", "model_digest"}, "") | {"too_long": "cut"}

_log = logging.getLogger(__name__)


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
    query_prompt: str = ""
    document_prompt: str = ""
    too_long: str = "split"
    corpus: str = ""  # Where the texts were, if that can be read again.
    text_field: str = ""
    encoding: str = ""
    _current: list["Index"] = dataclasses.field(default_factory=list, init=False, repr=False)

    @classmethod
    def build(cls, model: Embedder, texts: Iterable[str], location: str = "") -> "Index":
        """`location` is the model's, if its name is not."""
        prompts = getattr(model, "prompts", Prompts())
        about = _absolute(location or model.name), model.digest, getattr(model, "commit", "")
        reading = prompts.query, prompts.document, getattr(model, "too_long", "split")
        index = cls([], np.zeros((0, 0), np.float32), *about, *reading)._with(model, list(texts))
        require(
            index.vectors.any(), f"{model.name} has a vector for none of the texts. Give others."
        )
        return index

    @classmethod
    def of_corpus(cls, model: Embedder, corpus: storage.PathLike, text_field: str = "") -> "Index":
        """Of each line or record of a file, folder or glob. Searches follow any change to it."""
        texts, place = list(read_inputs(corpus, text_field)), _absolute(os.fspath(corpus))
        _log.info("Embedding %s texts.", f"{len(texts):,}")
        is_pipe = os.path.exists(place) and not (os.path.isfile(place) or os.path.isdir(place))
        if is_pipe or corpus == "-" or place.startswith("/dev/fd/") or place == "/dev/stdin":
            place = ""
        with encoded_as("") as reading:
            source: Any = {"corpus": place, "text_field": text_field, "encoding": reading.encoding}
        index = dataclasses.replace(cls.build(model, texts), **source)
        index._current.append(index)
        return index

    def search(self, model: Embedder, queries: Sequence[str], top: int = 5) -> Iterator[list[Hit]]:
        """The best hits of each query. A blank one, or one with no vector, has none."""
        require(top >= 1, f"Ask for at least 1 hit, not {top}.")
        require(
            model.digest == self.digest,
            f"The index was built by another model than the one now at {model.name}, so their "
            f"vectors cannot be compared. Give the model that was at {self.model}, or build a new "
            "index.",
        )
        if not self._current:
            self._current.append(self._up_to_date(model))
        texts, vectors = self._current[0].texts, self._current[0].vectors
        findable = np.flatnonzero(vectors.any(1))
        for vector in self._embed(model, queries, self.query_prompt):
            cosines = vectors @ vector
            best = findable[np.argsort(-cosines[findable], kind="stable")[:top]]
            hits = [Hit(i + 1, float(cosines[i]), texts[i]) for i in best.tolist()]
            yield hits if vector.any() else []

    def save(self, directory: storage.PathLike) -> None:
        """Into a folder that is new or empty, for those alone who can read the corpus."""
        about = {key: getattr(self, field) for key, field in _KEYS.items()}
        about |= {key: _relative(about[key], directory) for key in ("model", "corpus")}
        texts = np.frombuffer(json.dumps(list(self.texts)).encode(), np.uint8)
        arrays, sources = {"vectors": self.vectors, "texts": texts}, []
        with contextlib.suppress(UserError):  # It has no corpus, or that is gone.
            sources = find_files(self.corpus)
        with storage.output_folder(directory, last="index.json", flag="--index") as folder:
            storage.keep_private(folder, sources)
            save_arrays(folder / _FILE, arrays, {"format": FORMAT, **about})
            storage.keep_private(folder, sources)  # Now its files too, as they move out of it.

    @classmethod
    def load(cls, directory: storage.PathLike) -> "Index":
        path = storage.as_path(directory) / _FILE
        require(
            path.with_suffix(".json").exists(),
            f"There is no index at {directory}. Build one with: lm search --model=M --corpus=FILE "
            f"--index={directory}",
        )
        arrays, about = load_arrays(path, FORMAT, "index", _REMEDY)
        about = _BEFORE_FORMAT_2 | about if about["format"] == 1 else about
        require(
            all(isinstance(about.get(key), str) for key in _KEYS),
            f"{path.with_suffix('.json')} is damaged. {_REMEDY}",
        )
        if about["format"] == 1:
            _log.info("%s does not name its corpus, so it has the texts as they were.", directory)
        elif not storage.is_remote(directory):
            folder = os.path.realpath(path.parent)
            about |= {key: _absolute(about[key], folder) for key in ("model", "corpus")}
        fields: dict[str, Any] = {field: about[key] for key, field in _KEYS.items()}
        return cls(json.loads(arrays["texts"].tobytes()), arrays["vectors"], **fields)

    def _up_to_date(self, model: Embedder) -> "Index":
        if not self.corpus:
            return self
        try:
            texts = list(read_inputs(self.corpus, self.text_field, encoding=self.encoding))
        except UserError as error:
            cause = str(error).partition(". ")[0]
            _log.warning("Hits may be texts that have since left the corpus: %s.", cause)
            return self
        if texts == self.texts:
            return self
        now, before = set(texts), set(self.texts)
        _log.warning(
            "%s has changed since it was indexed: %d text(s) are gone and %d are new. It is "
            "searched as it is now. Build a new index, so as not to embed the new ones each time.",
            *(self.corpus, len(before - now), len(now - before)),
        )
        return self._with(model, texts)

    def _with(self, model: Embedder, texts: Sequence[str]) -> "Index":
        """For other `texts`. Only those that it lacks are embedded."""
        rows = {text: row for row, text in enumerate(self.texts)}
        new = [text for text in dict.fromkeys(texts) if text not in rows]
        rows |= {text: row for row, text in enumerate(new, len(self.texts))}
        vectors = self._embed(model, new, self.document_prompt)
        vectors = np.vstack([self.vectors, vectors]) if self.texts else vectors
        return dataclasses.replace(self, texts=texts, vectors=vectors[[rows[t] for t in texts]])

    def _embed(self, model: Any, texts: Sequence[str], prompt: str) -> np.ndarray:
        reading = (prompt, self.too_long) if hasattr(model, "prompts") else ()
        vectors = unit_length(model.embed(texts, *reading))
        vectors[[row for row, text in enumerate(texts) if not text.strip()]] = 0
        return vectors


def _is_local(place: str) -> bool:
    return bool(place) and not place.startswith(storage.HUB) and not storage.is_remote(place)


def _absolute(place: str, folder: str = "") -> str:
    return str(storage.as_path(os.path.join(folder, place))) if _is_local(place) else place


def _relative(place: str, folder: storage.PathLike) -> str:
    """No path leads from a bucket to a disk, so there it is the path from the working directory."""
    if not _is_local(place):
        return place
    start = "." if storage.is_remote(folder) else os.path.realpath(storage.as_path(folder))
    return os.path.relpath(place, start)
