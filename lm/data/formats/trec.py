"""Relevance judgements in TREC's format or BEIR's, and TREC's runs."""

import itertools
import re
from collections.abc import Iterator, Mapping

from lm import storage
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import Role, number
from lm.data.formats.files import Source, shown
from lm.data.formats.records import open_records
from lm.data.labels import clean_label
from lm.errors import UserError, require

Qrels = Mapping[str, Mapping[str, int]]  # By query, and then by document.
Run = Mapping[str, Mapping[str, float]]

_COLUMNS = (
    Role("query", "header", ("query-id", "query_id", "qid", "query")),
    Role("document", "header", ("corpus-id", "corpus_id", "doc_id", "docid", "docno", "pid")),
    Role("relevance", "header", ("score", "relevance", "rel", "label")),
)
_LAYOUTS = "Write 'QUERY 0 DOCUMENT RELEVANCE' on each line, or query-id, corpus-id and score."


def read_qrels(source: Source) -> Qrels:
    """How relevant each judged document is to each query. Above 0 is relevant."""
    qrels: dict[str, dict[str, int]] = {}
    for opened in open_inputs(source):
        for line, cells in _judgements(opened):
            if len(cells) not in (3, 4) or not (grade := number(cells[-1])).is_integer():
                raise UserError(
                    f"{opened.name}, line {line}: this is no judgement with a whole number for its "
                    f"relevance. {_LAYOUTS}"
                )
            if qrels.setdefault(cells[0], {}).setdefault(cells[-2], int(grade)) != grade:
                raise UserError(
                    f"{opened.name}, line {line}: document {cells[-2]} has had another relevance "
                    f"to query {cells[0]}. Keep one of the two."
                )
    require(qrels, f"{shown(source)} holds no judgements. {_LAYOUTS}")
    return qrels


def read_run(source: Source) -> Run:
    """Each retrieved document's score. As in trec_eval, the ranks are not read."""
    run: dict[str, dict[str, float]] = {}
    for opened in open_inputs(source):
        for line, cells in _rows(opened):
            if len(cells) != 6 or (score := number(cells[4])) != score:
                raise UserError(
                    f"{opened.name}, line {line}: this is not a line of a TREC run. Write it as "
                    "'QUERY Q0 DOCUMENT RANK SCORE NAME'."
                )
            if cells[2] in (scores := run.setdefault(cells[0], {})):
                raise UserError(
                    f"{opened.name}, line {line}: query {cells[0]} has document {cells[2]} twice. "
                    "Keep one of the two."
                )
            scores[cells[2]] = score
    require(run, f"{shown(source)} is empty. Give a TREC run.")
    return run


def write_run(path: storage.PathLike, run: Run, name: str = "lm") -> None:
    """Each query's documents must be in order, best first."""
    name = "_".join(name.split())
    with storage.output_file(path) as file:
        for query, scores in run.items():
            if spaced := next(filter(re.compile(r"\s").search, [query, *scores]), None):
                raise UserError(f"A TREC run cannot hold the id {spaced!r}. Take out its spaces.")
            for rank, (document, score) in enumerate(scores.items(), 1):
                file.write(f"{query} Q0 {document} {rank} {score:.9g} {name}\n".encode())


def _judgements(opened: Input) -> Iterator[tuple[int, list[str]]]:
    """A table's columns are found by their names or, failing that, by their order."""
    sample = opened.sample() if opened.file.format in ("text", "tsv") else []
    first = next(filter(None, map(str.split, sample)), [""])
    has_header = first[0].casefold() in _COLUMNS[0].names
    is_bare = opened.file.format == "tsv" and len(first) > 2 and first[-1].lstrip("-").isdecimal()
    if opened.file.format == "text" or is_bare:
        return itertools.islice(_rows(opened), has_header, None)
    table = open_records(opened, *_COLUMNS)
    named = [field for role in _COLUMNS for field in table.present(role.names)[:1]]
    fields = named if len(named) == len(_COLUMNS) else table.names
    return ((r.line, [table.text(r, f, clean_label).strip() for f in fields]) for r in table)


def _rows(opened: Input) -> Iterator[tuple[int, list[str]]]:
    """Only where tabs part the cells may an id have a space."""
    for line, text in enumerate(opened, 1):
        cells = text.strip().split("\t" if text.strip().count("\t") >= 2 else None)
        if cells:
            yield line, [cell.strip() for cell in cells]
