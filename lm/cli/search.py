"""`lm search`."""

import os
from typing import Any

from absl.flags import FlagValues

from lm import storage
from lm.data.documents import SPLITS, Document, read_queries
from lm.data.formats.files import find_inputs
from lm.data.formats.trec import Qrels, Run, read_qrels, read_run, write_run
from lm.data.formats.vector_files import holds_vectors
from lm.errors import require, warn_once
from lm.inference.index import PASSAGE_WORDS, Hit
from lm.inference.retrieval import (
    RERANK_TOP,
    Queries,
    Retriever,
    compare_runs,
    judged_queries,
    queries_by_id,
)
from lm.metrics.ranking import DEPTH, METRICS, score_run
from lm.readable import visible
from lm.saved.retrievers import BM25_WEIGHT, load_retriever, rival
from lm.ui.flags import (
    define,
    define_json,
    define_placement,
    define_text_field,
    define_too_long,
    define_trust,
    given,
    placement,
    require_needed,
)
from lm.ui.output import arriving_batches, print_json, print_scores, print_table, print_text

SHOWN_HITS = 5
_BATCH_QUERIES = 1024
_READING = ("text_field", "id_field", "title_field", "split")
_SETTINGS = (
    *("model", "corpus", "index", "rerank", "add", "rerank_top", "bm25_weight"),
    *("language", "passage_words", "too_long", "trust_code"),
)


def define_search(flags: FlagValues) -> None:
    for name, text in [
        ("model", "bm25, a model M that gives vectors, or bm25+M. Default: what built the index."),
        ("corpus", "The file, folder or glob of documents to index."),
        ("index", "The index's folder. Without one, a --corpus is searched and not stored."),
        ("query", "The text to search for."),
        ("input", "A file with a query on each line or record, or - for standard input."),
        ("rerank", "A cross-encoder that reorders the best hits."),
        ("qrels", "Measure the hits against these judgements, in BEIR's or TREC's format."),
        ("baseline", "With --qrels, compare with this: what --model takes, or a TREC run."),
        ("output", "Write the hits of --input to this new file, as a TREC run."),
        ("run", "With --qrels, measure this TREC run, and search nothing."),
        ("language", "What BM25 stems words as, such as german, or none. Default: detected."),
        ("id_field", "The field that holds a document's id, or - for none. Default: found."),
        ("title_field", "The field that holds its title, or - for none. Default: found."),
    ]:
        define(flags, name, "", text)
    define(flags, "add", False, "Add --corpus to the --index, and store any changes to its texts.")
    text = f"Hits for each query: {SHOWN_HITS}, or {DEPTH} in a run."
    define(flags, "top", int, text, lower_bound=1)
    define(flags, "passages", False, "Let a document give a hit for each of its passages.")
    text = f"The most words in a passage ({PASSAGE_WORDS}). 0 leaves documents whole."
    define(flags, "passage_words", int, text, lower_bound=0)
    text = "What a document of plain text is. Default: paragraphs if it is wrapped, or else lines."
    define(flags, "split", str, text, choices=SPLITS)
    define(flags, "bm25_weight", float, f"BM25's share in the score of bm25+M ({BM25_WEIGHT}).")
    define(flags, "rerank_top", RERANK_TOP, "How many hits are reranked.", lower_bound=1)
    define_too_long(flags)
    define_text_field(flags)
    define_trust(flags)
    define_placement(flags)
    define_json(flags)


def run_search(flags: FlagValues) -> None:
    """Index a corpus, find the documents that best match a query, and measure how well that works.

    usage: lm search --model=bm25|M|bm25+M --corpus=FILE --index=DIR [--add]
           lm search --index=DIR --query=TEXT | --input=FILE [--top=K] [--rerank=M]
           lm search --index=DIR --input=FILE --qrels=FILE [--baseline=M] [--output=RUN]
           lm search --run=RUN --qrels=FILE [--baseline=RUN]
    """
    _check(flags)
    field = "" if flags.corpus else flags.text_field or ""  # With a corpus, it is that one's.
    if flags.run:
        qrels = read_qrels(flags.qrels)
        baseline = _stored_run(flags.baseline, qrels) if flags.baseline else None
        _print_figures(_stored_run(flags.run, qrels), baseline, qrels, flags)
    elif flags.qrels or flags.output:
        _make_run(queries_by_id(flags.input, field), flags)
    elif flags.query or flags.input:
        queries = read_queries(flags.input, field) if flags.input else [Document(flags.query)]
        retriever = _retriever(flags)
        for batch in arriving_batches(queries, flags.input, _BATCH_QUERIES):
            found = retriever.search(
                [q.text for q in batch], flags.top or SHOWN_HITS, flags.passages
            )
            for query, hits in zip(batch, found, strict=True):
                _print_hits(query, hits, flags)
    else:
        _print_size(_retriever(flags), flags)


def _check(flags: FlagValues) -> None:
    require_needed(flags, {"baseline": "qrels", "run": "qrels", "rerank_top": "rerank"})
    require_needed(flags, {"output": "input", **dict.fromkeys(_READING[1:], "corpus")})
    if flags.run:
        extra = ", --".join(given(flags, [*_SETTINGS, "query", "input", "top", "passages"]))
        require(not extra, f"--run measures a finished run. Leave out --{extra}.")
        return
    require(flags.corpus or flags.index, "Give a --corpus to index, or an --index to search.")
    require(not (flags.query and flags.input), "Give either --query or --input, not both.")
    require_needed(flags, {"qrels": "input"})
    require(
        flags.query.strip() or flags.input or flags.add or (flags.corpus and flags.index),
        "There is nothing to search for. Add --query=TEXT or --input=FILE.",
    )
    is_run = flags.qrels or flags.output
    require(not (flags.passages and is_run), "A run ranks whole documents. Leave out --passages.")
    if flags.output:
        storage.new_file(flags.output)
    if flags.input not in ("", "-"):
        find_inputs(flags.input)  # A wrong path should not wait for the corpus to be indexed.


def _retriever(flags: FlagValues) -> Retriever:
    settings = given(flags, [*_SETTINGS, *(_READING if flags.corpus else ())])
    return load_retriever(**settings, **placement(flags))


def _make_run(queries: Queries, flags: FlagValues) -> None:
    qrels, baseline, top = None, None, flags.top or DEPTH
    if flags.qrels:
        queries, qrels = judged_queries(queries, flags.qrels)
        if storage.is_file(flags.baseline) and not holds_vectors(storage.as_path(flags.baseline)):
            baseline = _stored_run(flags.baseline, qrels)
    retriever = _retriever(flags)
    if qrels:
        retriever.check_judged(qrels)
        top = max(top, DEPTH)
        if flags.baseline and baseline is None:
            other = rival(
                retriever, flags.baseline, trust_code=flags.trust_code, **placement(flags)
            )
            baseline = other.run(queries)
    run = retriever.run(queries, top)
    if flags.output:
        write_run(flags.output, run, retriever.name)
    if qrels:
        _print_figures(run, baseline, qrels, flags)
    elif flags.json:
        print_json({"output": flags.output, "queries": len(run)})
    else:
        print_text(f"Wrote {flags.output}.")


def _stored_run(path: str, qrels: Qrels) -> Run:
    run = read_run(path)
    absent = qrels.keys() - run.keys()
    require(len(absent) < len(qrels), f"{path} has none of the judged queries. Give its own qrels.")
    if absent:
        warn_once(f"{path} has no hits for {len(absent):,} judged queries. They score 0.")
    return run


def _print_figures(run: Run, baseline: Run | None, qrels: Qrels, flags: FlagValues) -> None:
    figures: dict[str, Any] = dict(vars(score_run(run, qrels)))
    if baseline is None:
        return print_scores(figures, flags.json)
    compared = compare_runs(run, baseline, qrels)
    if flags.json:
        return print_json(figures | {"baseline": flags.baseline, "comparison": compared})
    rows = []
    for name in METRICS:
        theirs, difference, interval = compared[name].values()
        bounds = f" [{interval.low:+.4f}, {interval.high:+.4f}]" if interval else ""
        rows.append((name, figures[name], theirs, f"{difference:+.4f}{bounds}"))
    print_table(rows, ("metric", "value", "baseline", "difference"))
    return print(f"\nIn brackets: 95% intervals from a paired bootstrap over {len(qrels)} queries.")


def _print_hits(query: Document, hits: list[Hit], flags: FlagValues) -> None:
    if flags.json:
        named = {"id": query.id} if query.id else {}
        return print_json({"query": query.text, **named, "hits": [hit._asdict() for hit in hits]})
    if flags.input:
        print_text(f"\n{visible(query.text)}")
    if not hits:
        return print("No hits: no word of the query is known.")
    here = os.path.join(os.getcwd(), "")
    rows = (
        (h.source.removeprefix(here), h.score, ": ".join(filter(None, [h.title, h.text])))
        for h in hits
    )
    lines = ((source, score, " ".join(text.split())) for source, score, text in rows)
    return print_table(lines, ("source", "score", "text"))


def _print_size(retriever: Retriever, flags: FlagValues) -> None:
    texts, passages = len(retriever.index.documents), len(retriever.index.passages)
    if flags.json:
        model = retriever.index.model or retriever.name
        print_json({"index": flags.index, "texts": texts, "passages": passages, "model": model})
    else:
        print_text(f"{flags.index} holds {texts:,} texts, in {passages:,} passages.")
