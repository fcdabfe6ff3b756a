"""An index of documents in passages, searched exactly: by BM25, by cosine, or by both."""

import array
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm import locks, storage
from lm.classical.archive import Packed
from lm.classical.bm25 import BM25, detect_language, require_language
from lm.data.batches.texts import Prompts
from lm.data.documents import Document, Reading, passage_spans
from lm.errors import UserError, require
from lm.inference import index_files
from lm.inference.collection import Collection
from lm.inference.vectors import Embedder, unit_length

PASSAGE_WORDS = 200

_CELLS = 1 << 24  # The most cosines held at a time.
_EMBEDDED_AT_ONCE, _SAMPLED_PASSAGES = 8192, 300
_BM25_ARRAYS = ("columns", "data", "indices", "indptr")
# The fields of `Index` that `index.json` holds, by their keys there.
_KEYS = {"model_digest": "digest", "model_commit": "commit"} | {
    key: key
    for key in (
        *("model", "query_prompt", "document_prompt", "too_long"),
        *("language", "passage_words", "bm25_weight"),
    )
}

_log = logging.getLogger(__name__)


class Hit(NamedTuple):
    number: int  # Of the document in the corpus, from 1.
    cosine: float | None  # None if no vectors were used.
    text: str  # The passage: a slice of the document's text.
    score: float  # What the hits are ranked by.
    id: str  # The document's own, if it has one.
    title: str
    file: str
    line: int

    @property
    def key(self) -> str:
        """What judgements and runs know its document by."""
        return self.id or str(self.number)

    @property
    def source(self) -> str:
        return self.id or (f"{self.file}:{self.line}" if self.file else str(self.number))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Index:
    """Wherever a method takes a `model` that gives vectors, None stands for BM25 alone."""

    documents: Collection
    passages: np.ndarray  # [P, 3]: a document, and a slice of its text. Each has at least one.
    vectors: np.ndarray | None = None  # [P, D], of unit length, or zeros for one that is not found.
    stored_bm25: BM25 | None = None
    model: str = ""  # Where the model that made the vectors was.
    digest: str = ""  # That model's.
    commit: str = ""  # And its commit, if it is on the Hub.
    query_prompt: str = ""
    document_prompt: str = ""
    too_long: str = "split"
    language: str = ""
    passage_words: int = PASSAGE_WORDS
    bm25_weight: float = 0.0  # BM25's share in a score, unless a search sets another.
    _current: dict[bool, "Index"] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Index({len(self.documents):,} documents, {len(self.passages):,} passages)"

    @classmethod
    def build(
        cls,
        model: Embedder | None,
        texts: Iterable[str | Document] | Collection,
        location: str = "",
        language: str = "",
        passage_words: int | None = None,
        bm25_weight: float = 0.0,
    ) -> "Index":
        """`location` is the model's, if its name is not. `language` is found if it is unset.

        A model that is to "cut" long texts reads each document as one passage.
        """
        require_language(language)
        too_long, prompts = (
            getattr(model, "too_long", "split"),
            getattr(model, "prompts", Prompts()),
        )
        if passage_words is None:
            passage_words = PASSAGE_WORDS if too_long == "split" else 0
        require(passage_words >= 0, f"A passage cannot have {passage_words} words. Give 0 or more.")
        index = cls(
            Collection(),
            np.zeros((0, 3), np.int64),
            model=index_files.absolute(location or model.name) if model else "",
            digest=model.digest if model else "",
            commit=getattr(model, "commit", ""),
            query_prompt=prompts.query,
            document_prompt=prompts.document,
            too_long=too_long,
            language=language,
            passage_words=passage_words,
            bm25_weight=bm25_weight if model else 1.0,
        )
        documents = texts if isinstance(texts, Collection) else Collection.of(texts)
        require(len(documents), "There are no texts to index. Give some.")
        return index._with(model, documents)

    @classmethod
    def of_corpus(
        cls,
        model: Embedder | None,
        corpus: storage.PathLike,
        text_field: str = "",
        id_field: str = "",
        title_field: str = "",
        split: str = "",
        **settings: Any,
    ) -> "Index":
        """Of a file, folder or glob, with `build`'s settings. Searches follow any change to it."""
        reading = Reading(text_field, id_field, title_field, split)._asdict()
        return cls.build(model, Collection().up_to_date(corpus, **reading), **settings)

    @classmethod
    def add(
        cls, directory: storage.PathLike, model: Embedder | None, corpus: str, **reading: str
    ) -> "Index":
        """Adds to a stored index those files of `corpus` that it lacks, and stores any changes to
        those that it has. Only new passages are embedded.
        """
        index_files.describe(directory)  # Before the lock would make the folder.
        with locks.hold(storage.as_path(directory) / index_files.LOCK, wait=True):
            old = cls.load(directory, check_all=True)
            require(model or not old.model, f"Adding to this index needs its model, {old.model}.")
            old._require_own(model)
            documents = old.documents.up_to_date(corpus, **reading)
            if documents is old.documents:
                return old
            _require_most_kept(old.documents, documents)
            new = old._with(model, documents)
            index_files.replace(directory, *new._stored())
            return new

    def save(self, directory: storage.PathLike) -> None:
        """Into a folder that is new or empty, for those alone who can read the corpus."""
        index_files.create(directory, *self._stored())

    @classmethod
    def load(cls, directory: storage.PathLike, check_all: bool = False) -> "Index":
        """Memory-mapped. Without `check_all`, the checksums of large files are not checked."""
        try:
            about, arrays = index_files.read(directory, check_all)
            rows, bm25 = Packed(arrays["documents"], arrays["document_offsets"]), None
            if "terms" in arrays:
                terms = Packed(arrays["terms"], arrays["term_offsets"])
                matrix = (arrays[name] for name in _BM25_ARRAYS)
                bm25 = BM25(about["language"], len(arrays["passages"]), terms, *matrix)
            fields = {field: about[key] for key, field in _KEYS.items()}
            types = cls.__annotations__
            if wrong := [name for name in fields if not isinstance(fields[name], types[name])]:
                raise TypeError(*wrong)
            documents = Collection(rows, about["parts"])
            return cls(documents, arrays["passages"], arrays.get("vectors"), bm25, **fields)
        except (AttributeError, KeyError, TypeError) as error:
            place = f"{directory}/{index_files.FILE}"
            raise UserError(f"{place} is damaged ({error}). {index_files.REMEDY}") from error

    def search(
        self,
        model: Embedder | None,
        queries: Sequence[str],
        top: int = 5,
        passages: bool = False,
        bm25_weight: float | None = None,
    ) -> Iterator[list[Hit]]:
        """The best documents for each query, each by its best passage, or the best `passages`.

        A query that is blank, or that has neither a vector nor a known term, has none.
        """
        require(top >= 1, f"Ask for at least 1 hit, not {top}.")
        require(not isinstance(queries, str), "Give a list of queries, such as [query].")
        weight = self.bm25_weight if bm25_weight is None else bm25_weight
        require(0 <= weight <= 1, f"BM25's weight is a share, from 0 to 1, not {weight}.")
        index = self.current(model)
        dense = index._cosines(model, queries) if model else itertools.repeat(None)
        for query, cosines in zip(queries, dense, strict=False):
            if cosines is None or weight == 1:
                scores = index.bm25.scores(query)
                rows = np.flatnonzero(scores)
            else:
                scores = _fused(cosines, index.bm25.scores(query), weight) if weight else cosines
                rows = np.flatnonzero(scores > -np.inf)
            best = index._best(rows, scores[rows], top, passages)
            yield [index._hit(row, scores, cosines) for row in best]

    def current(self, model: Embedder | None) -> "Index":
        """For the corpus as it is when this is first asked."""
        self._require_own(model)
        if bool(model) not in self._current:
            self._current[bool(model)] = self._up_to_date(model)
        return self._current[bool(model)]

    @functools.cached_property
    def bm25(self) -> BM25:
        if self.stored_bm25:
            return self.stored_bm25
        language = self.language
        if not language:
            rows = self.passages[:: len(self.passages) // _SAMPLED_PASSAGES + 1].tolist()
            sample = ((self.documents[row], start, end) for row, start, end in rows)
            language = detect_language(titled(d.title, d.text[a:b][:2000]) for d, a, b in sample)
            _log.info("BM25 stems words as --language=%s.", language)
        return BM25.fit(self._texts(), language)

    def _require_own(self, model: Embedder | None) -> None:
        if model and model.digest != self.digest:
            require(self.model, "This index has no vectors. Search it with bm25, or build another.")
            raise UserError(
                f"The index was built by another model than the one now at {model.name}, so their "
                f"vectors cannot be compared. Give the model that was at {self.model}, or build a "
                "new index."
            )

    def _up_to_date(self, model: Embedder | None) -> "Index":
        documents = self.documents.up_to_date()
        if documents is self.documents:
            return self
        pairs = itertools.zip_longest(documents.contents(), self.documents.contents())
        if all(now == before for now, before in pairs):
            return dataclasses.replace(self, documents=documents)
        _log.warning(
            "The corpus has changed since it was indexed: %d text(s) are gone and %d are new. It "
            "is searched as it is now. To store that, run lm search --index=DIR --add.",
            *_changes(self.documents, documents),
        )
        return self._with(model, documents)

    def _with(self, model: Embedder | None, documents: Collection) -> "Index":
        """For other `documents`. Only the passages that it lacks are embedded."""
        documents.require_distinct_ids()
        spans = array.array("q")
        for row, (text, *_) in enumerate(documents.contents()):
            for span in passage_spans(text, self.passage_words):
                spans.extend((row, *span))
        passages = np.frombuffer(spans, np.int64).reshape(-1, 3)
        index = dataclasses.replace(
            self, documents=documents, passages=passages, vectors=None, stored_bm25=None
        )
        if model:
            index = dataclasses.replace(index, vectors=self._vectors(model, list(index._texts())))
        return index

    def _vectors(self, model: Embedder, texts: Sequence[str]) -> np.ndarray:
        rows = {text: row for row, text in enumerate(self._texts())}
        new = [text for text in dict.fromkeys(texts) if text not in rows]
        rows |= {text: row for row, text in enumerate(new, len(self.passages))}
        blocks = [] if self.vectors is None else [self.vectors]
        for first in range(0, len(new), _EMBEDDED_AT_ONCE):
            block = new[first : first + _EMBEDDED_AT_ONCE]
            if self.vectors is None or len(new) > len(block):
                _log.info("Embedding %d of %d passages.", first + len(block), len(new))
            blocks.append(self._embed(model, block, self.document_prompt))
        vectors = np.vstack(blocks)[[rows[text] for text in texts]]
        require(vectors.any(), f"{model.name} has a vector for none of the texts. Give others.")
        return vectors

    def _texts(self) -> Iterator[str]:
        """What is read of each passage."""
        documents, latest = self.documents.contents(), -1
        for row, start, end in zip(*(column.data for column in self.passages.T), strict=True):
            if row != latest:
                (text, _, title), latest = next(documents), row
            yield titled(title, text[start:end])

    def _embed(self, model: Any, texts: Sequence[str], prompt: str) -> np.ndarray:
        reading = (prompt, self.too_long) if hasattr(model, "prompts") else ()
        vectors = unit_length(model.embed(texts, *reading))
        vectors[[row for row, text in enumerate(texts) if not text.strip()]] = 0
        return vectors

    def _cosines(self, model: Embedder, queries: Sequence[str]) -> Iterator[np.ndarray]:
        """`[P]` for each query, with minus infinity where either has no vector."""
        assert self.vectors is not None
        asked = self._embed(model, queries, self.query_prompt)
        for block in np.array_split(asked, 1 + len(asked) * len(self.vectors) // _CELLS):
            cosines = block @ self.vectors.T
            cosines[:, self._unfindable] = cosines[~block.any(1)] = -np.inf
            yield from cosines

    @functools.cached_property
    def _unfindable(self) -> np.ndarray:
        return np.flatnonzero(~np.any(self.vectors, 1))

    def _best(self, rows: np.ndarray, scores: np.ndarray, top: int, each: bool) -> list[int]:
        """Of the passages `rows`, with those `scores`. A tie goes to the earlier."""
        count = top
        while True:  # One document may hold many of the best passages.
            least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
            kept = np.flatnonzero(scores >= least)
            best = rows[kept[np.argsort(-scores[kept], kind="stable")]]
            if not each:
                best = best[np.sort(np.unique(self.passages[best, 0], return_index=True)[1])]
            if len(best) >= top or len(kept) == len(scores):
                return list(best[:top])
            count *= 4

    def _hit(self, row: int, scores: np.ndarray, cosines: np.ndarray | None) -> Hit:
        number, start, end = self.passages[row].tolist()
        text, id, title, file, line, is_plain = self.documents[number]
        line += text.count("\n", 0, start) if is_plain else 0
        cosine = None if cosines is None or cosines[row] == -np.inf else float(cosines[row])
        return Hit(number + 1, cosine, text[start:end], float(scores[row]), id, title, file, line)

    def _stored(self) -> tuple[dict[str, Any], index_files.Arrays]:
        about = {key: getattr(self, field) for key, field in _KEYS.items()}
        about |= {"parts": self.documents.parts, "bm25_weight": float(self.bm25_weight)}
        rows = self.documents.rows
        arrays = {"documents": rows.content, "document_offsets": rows.offsets}
        arrays |= {"passages": self.passages}
        if self.vectors is not None:
            arrays["vectors"] = self.vectors
        if self.bm25_weight:
            about["language"], terms = self.bm25.language, self.bm25.terms
            arrays |= {"terms": terms.content, "term_offsets": terms.offsets}
            arrays |= {name: getattr(self.bm25, name) for name in _BM25_ARRAYS}
        return about, arrays


def titled(title: str, text: str) -> str:
    """A passage as models read it, which is how BEIR joins the two."""
    return f"{title} {text}".rstrip() if title else text


def _fused(cosines: np.ndarray, bm25: np.ndarray, weight: float) -> np.ndarray:
    """The weighted mean of the two scores, once each is scaled to run from 0 to 1."""
    known, dense = cosines > -np.inf, np.zeros_like(cosines)
    if known.any():
        dense[known] = (cosines[known] - cosines[known].min()) / (np.ptp(cosines[known]) or 1)
    fused = weight * bm25 / (bm25.max() or 1) + (1 - weight) * dense
    return np.where(known | (bm25 > 0), fused, -np.inf).astype(np.float32)


def _changes(before: Collection, now: Collection) -> tuple[int, int]:
    """How many texts are gone, and how many are new."""
    old, new = ({hash(text) for text, *_ in each.contents()} for each in (before, now))
    return len(old - new), len(new - old)


def _require_most_kept(before: Collection, now: Collection) -> None:
    """A file may have been written over with the next batch, and the index has the only copy."""
    for index, (old, new) in enumerate(zip(before.parts, now.parts, strict=False)):
        if old.stamp != new.stamp and old.documents > 1:
            gone, _ = _changes(before.part(index), now)
            require(
                2 * gone <= old.documents,
                f"{old.corpus} no longer has {gone:,} of the {old.documents:,} texts that the "
                "index holds from it. To keep them, give it another name and add that. To drop "
                "them, build a new index.",
            )
