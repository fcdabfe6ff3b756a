"""A retriever: an index with the models that search it. Its runs, and how they measure up."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from lm.data.documents import read_queries
from lm.data.formats.files import Source, shown
from lm.data.formats.trec import Qrels, Run, read_qrels
from lm.errors import UserError, require
from lm.inference.index import Hit, Index, titled
from lm.inference.vectors import Embedder
from lm.metrics.intervals import interval_of
from lm.metrics.ranking import DEPTH, METRICS, RankingScores, score_run
from lm.text.tokenizer import TwoTexts

RERANK_TOP = 50

Queries = Mapping[str, str]  # Their texts, by id.

_log = logging.getLogger(__name__)


class Reranker(Protocol):
    def relevance(self, pairs: Sequence[TwoTexts]) -> np.ndarray:
        """`[N]`, for pairs of a query and a passage. Higher is better."""


@dataclasses.dataclass(frozen=True, eq=False)
class Retriever:
    index: Index
    embedder: Embedder | None = dataclasses.field(default=None, repr=False)
    bm25_weight: float | None = None
    reranker: Reranker | None = dataclasses.field(default=None, repr=False)
    rerank_top: int = RERANK_TOP
    name: str = "bm25"

    def search(
        self, queries: Sequence[str], top: int = 5, passages: bool = False
    ) -> Iterator[list[Hit]]:
        """As `Index.search`. A reranker then reorders the first `rerank_top` hits."""
        require(top >= 1, f"Ask for at least 1 hit, not {top}.")
        depth = max(top, self.rerank_top) if self.reranker else top
        found = self.index.search(self.embedder, queries, depth, passages, self.bm25_weight)
        for hits, query in zip(found, queries, strict=True):
            yield self._reranked(query, hits)[:top]

    def run(self, queries: Queries, top: int = DEPTH) -> Run:
        """The scores of each query's best documents, by their ids or else their numbers."""
        found = zip(queries, self.search(list(queries.values()), top), strict=True)
        return {query: {hit.key: hit.score for hit in hits} for query, hits in found}

    def evaluate(self, queries: Queries | Source, qrels: Qrels | Source) -> RankingScores:
        """nDCG@10, recall@100 and MRR@10, over the queries that have judgements."""
        asked, judged = judged_queries(queries, qrels)
        self.check_judged(judged)
        return score_run(self.run(asked), judged)

    def check_judged(self, qrels: Qrels) -> None:
        """A judged document that the corpus lacks counts as missed, as in trec_eval."""
        contents = self.index.current(self.embedder).documents.contents()
        ids = (id or str(number) for number, (_, id, _) in enumerate(contents, 1))
        absent = (judged := {id for own in qrels.values() for id in own}).copy()
        absent.difference_update(ids)
        if absent:
            said = _absence(absent, judged, "judged documents are not in the corpus")
            remedy = "Give the corpus that was judged, or set id_field."
            require(2 * len(absent) <= len(judged), f"{said} {remedy}")
            _log.warning("%s Those that are relevant count as missed.", said)

    def _reranked(self, query: str, hits: list[Hit]) -> list[Hit]:
        if not (self.reranker and hits):
            return hits
        head, tail = hits[: self.rerank_top], hits[self.rerank_top :]
        pairs = [TwoTexts(query, titled(hit.title, hit.text)) for hit in head]
        scores = self.reranker.relevance(pairs).tolist()
        # A run is ranked by its scores, so the rest get ones that keep them in their places.
        scores += [min(scores) - 1 - rank for rank in range(len(tail))]
        scored = (hit._replace(score=score) for hit, score in zip(hits, scores, strict=True))
        return sorted(scored, key=lambda hit: -hit.score)


def queries_by_id(source: Source, text_field: str = "") -> Queries:
    queries: dict[str, str] = {}
    for query in read_queries(source, text_field):
        if queries.setdefault(query.id, query.text) != query.text:
            raise UserError(f"{query.place}: an earlier query has the id {query.id!r}. Change one.")
    return queries


def judged_queries(queries: Queries | Source, qrels: Qrels | Source) -> tuple[Queries, Qrels]:
    """Those that are in both. BEIR keeps the queries of all its splits in one file."""
    name = "the queries" if isinstance(queries, Mapping) else shown(queries)
    queries = queries if isinstance(queries, Mapping) else queries_by_id(queries)
    qrels = qrels if isinstance(qrels, Mapping) else read_qrels(qrels)
    if absent := qrels.keys() - queries.keys():
        said = _absence(absent, qrels, f"judged queries are not in {name}")
        require(len(absent) < len(qrels), f"{said} Give queries with the judgements' ids.")
        _log.warning("%s They are left out.", said)
    both = [query for query in queries if query in qrels]
    return {query: queries[query] for query in both}, {query: qrels[query] for query in both}


def compare_runs(run: Run, baseline: Run, qrels: Qrels, seed: int = 0) -> dict[str, Any]:
    """By metric: the baseline's figure, the run's gain on it, and that gain's paired interval."""
    ours, theirs, compared = score_run(run, qrels), score_run(baseline, qrels), {}
    for name in METRICS:
        one, other = ours.per_example[name], theirs.per_example[name]
        compared[name] = {
            "baseline": theirs[name],
            "difference": ours[name] - theirs[name],
            "interval": interval_of(one.resample(seed) - other.resample(seed), one.units),
        }
    return compared


def _absence(absent: Collection[str], among: Collection[str], what: str) -> str:
    return f"{len(absent):,} of the {len(among):,} {what}, such as {min(absent)!r}."
