"""How good rankings of documents are, by the rules of trec_eval."""

from collections.abc import Mapping

import numpy as np

from lm.metrics.scores import Averages

METRICS = ("ndcg@10", "recall@100", "mrr@10")
DEPTH = 100  # The most documents of a ranking that they read.

_DISCOUNTS = 1 / np.log2(np.arange(2, 12))


class RankingScores(Averages):
    """Means over queries. Index it for a figure, as in `scores["ndcg@10"]`."""

    def __getitem__(self, name: str) -> float:
        return float(vars(self)[name])


def score_run(
    run: Mapping[str, Mapping[str, float]], qrels: Mapping[str, Mapping[str, int]]
) -> RankingScores:
    """Over the queries of `qrels`. One that the run lacks scores 0, as with `trec_eval -c`."""
    rows = [_score_query(run.get(query, {}), judged) for query, judged in qrels.items()]
    scores = RankingScores(**dict(zip(METRICS, np.transpose(rows), strict=True)))
    vars(scores)["queries"] = vars(scores).pop("examples")
    return scores


def _score_query(found: Mapping[str, float], judged: Mapping[str, int]) -> tuple[float, ...]:
    ideal = sorted((grade for grade in judged.values() if grade > 0), reverse=True)
    # trec_eval holds scores in single precision, and breaks a tie in favour of the later id.
    scores = np.array(list(found.values()), np.float32).tolist()
    ranked = sorted(zip(scores, found, strict=True), reverse=True)
    gains = np.array([max(judged.get(document, 0), 0) for _, document in ranked[:DEPTH]])
    if not gains.any():
        return 0.0, 0.0, 0.0
    dcg, best = (np.dot(own[:10], _DISCOUNTS[: len(own)]) for own in (gains, ideal))
    first = 1 + np.flatnonzero(gains)[0]
    return dcg / best, np.count_nonzero(gains) / len(ideal), (first <= 10) / first
