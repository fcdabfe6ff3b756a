"""From the names of a retriever's models, its corpus and its index, to the retriever."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from lm import storage
from lm.classical.bm25 import require_language
from lm.data import encoded_as
from lm.data.documents import Reading
from lm.errors import require
from lm.hub import pinned
from lm.inference.index import Hit, Index
from lm.inference.retrieval import RERANK_TOP, Retriever
from lm.saved.directory import RunDirectory
from lm.saved.loading import load
from lm.saved.placement import MeshLike
from lm.saved.vectors import load_embedder

BM25 = "bm25"
BM25_WEIGHT = 0.4  # The best on SciFact's training queries.


def search(
    queries: str | Sequence[str], model: Any = "", top: int = 5, passages: bool = False, **rest: Any
) -> list[list[Hit]]:
    """The best hits of each query. The other settings are those of `load_retriever`."""
    asked = [queries] if isinstance(queries, str) else queries
    return list(load_retriever(model, **rest).search(asked, top, passages))


def load_retriever(
    model: Any = "",
    corpus: storage.PathLike = "",
    index: storage.PathLike = "",
    rerank: Any = "",
    *,
    add: bool = False,
    rerank_top: int = RERANK_TOP,
    bm25_weight: float | None = None,
    language: str = "",
    passage_words: int | None = None,
    too_long: str = "",
    encoding: str = "",
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
    **reading: str,
) -> Retriever:
    """Indexes a `corpus` and stores that in `index`, or opens an `index`, or `add`s to one.

    `model` is "bm25", a model M that gives vectors, or "bm25+M" for both. Unset, it is what built
    the index. M and `rerank` may be loaded already. `reading` is `text_field`, `id_field`,
    `title_field` and `split`.
    """
    require(corpus or index, "Give a --corpus to index, or an --index to search.")
    require(index or not add, "--add needs the --index to add to.")
    require(rerank_top >= 1, f"Rerank at least 1 hit, not {rerank_top}.")
    stored = Index.load(index) if add or not corpus else None
    if stored:
        require_language(language)
        stored = dataclasses.replace(stored, language=stored.language or language)
        _require_as_built(stored, language=language, passage_words=passage_words, too_long=too_long)
    else:
        require(model, "Indexing needs a model. Add --model=bm25, or --model=M for its vectors.")
        if index:
            storage.new_folder(index, "--index, or give --add, or leave out --corpus to search it")
    dense, weight = _parts(_name(model), stored, bm25_weight)
    options: dict[str, Any] = {"trust_code": trust_code, "dtype": dtype, "mesh": mesh}
    reranker = load(rerank, **options) if rerank and _is_path(rerank) else rerank or None
    require(
        not rerank or hasattr(reranker, "relevance"),
        f"{_name(rerank)} gives no score to a query and a passage. Rerank with a cross-encoder, "
        "such as hf:cross-encoder/ms-marco-MiniLM-L6-v2.",
    )
    with pinned({stored.model: stored.commit} if stored else {}):
        embedder = None if _is_path(model) else model
        if dense and not embedder:
            embedder = load_embedder(dense, too_long=too_long, **options)
    require(
        not embedder or hasattr(embedder, "embed"),
        f"{dense} gives no vectors as it is loaded. Give its path as the model.",
    )
    with encoded_as(encoding):
        if add:
            stored = Index.add(index, embedder, os.fspath(corpus), **reading)
        elif not stored:
            words = 0 if too_long == "cut" and passage_words is None else passage_words
            settings: Any = {"language": language, "passage_words": words, "bm25_weight": weight}
            stored = Index.of_corpus(embedder, corpus, *Reading(**reading), **settings)
            if index:
                stored.save(index)
    assert stored is not None
    name = "+".join(filter(None, [BM25 if weight else "", dense, _name(rerank)]))
    return Retriever(stored, embedder, weight, reranker, rerank_top, name)


def rival(retriever: Retriever, model: str, **options: Any) -> Retriever:
    """`model` on the same passages, with no reranker. `options` are those of `load_embedder`."""
    index = retriever.index.current(retriever.embedder)
    dense, weight = _parts(model, None, None)
    with pinned({index.model: index.commit}):
        embedder = load_embedder(dense, too_long=index.too_long, **options) if dense else None
    if embedder and (embedder.digest != index.digest or index.vectors is None):
        index = Index.build(embedder, index.documents, "", index.language, index.passage_words)
    return Retriever(index, embedder, weight, name=model)


def _is_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def _name(model: Any) -> str:
    return str(os.fspath(model) if _is_path(model) else model.name)


def _parts(model: str, index: Index | None, weight: float | None) -> tuple[str, float]:
    """The model that gives vectors, if any does, and BM25's weight beside it."""
    if index and not model:
        place = index.model
        require(
            not place
            or place.startswith(storage.HUB)
            or RunDirectory.of_model(place).path.exists(),
            f"The index was built by a model that is not at {place}. Give its place as --model.",
        )
        dense, usual = place, index.bm25_weight
    elif model.lower() == BM25:
        dense, usual = "", 1.0
    else:
        dense = model.removeprefix(f"{BM25}+").removesuffix(f"+{BM25}")
        built = index.bm25_weight if index and index.model else 0
        usual = 0.0 if dense == model else built or BM25_WEIGHT
    require(dense or weight is None, "--bm25_weight needs vectors too. Give --model=bm25+M.")
    require(0 <= (weight or 0) <= 1, f"BM25's weight is a share, from 0 to 1, not {weight}.")
    return dense, usual if weight is None else weight


def _require_as_built(index: Index, **settings: Any) -> None:
    for name, value in settings.items():
        built = getattr(index, name)
        require(
            value in (None, "", built),
            f"The index was built with --{name}={built}. Leave the flag out, or build anew.",
        )
