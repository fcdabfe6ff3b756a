"""`lm search`."""

import logging

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm import storage
from lm.data import read_inputs
from lm.errors import require
from lm.inference.embedding.search import Index
from lm.inference.embedding.similarity import Embedder
from lm.readable import visible
from lm.saved.loading import pinned
from lm.saved.vectors import load_embedder
from lm.storage import HUB
from lm.ui.flags import define_json, define_placement, define_text_field, define_trust, placement
from lm.ui.output import print_json, print_table, print_text

_log = logging.getLogger(__name__)


def define_search(flags: FlagValues) -> None:
    for name, text in [
        ("model", "What gives the vectors. Default: the model that built the index."),
        ("corpus", "Index each line or record of this file, folder or glob."),
        ("index", "The index's folder. Without one, a --corpus is searched and not stored."),
        ("query", "The text to search for."),
        ("input", "A file with a query on each line, or - for standard input."),
    ]:
        absl_flags.DEFINE_string(name, "", text, flag_values=flags)
    absl_flags.DEFINE_integer("top", 5, "Hits for each query.", lower_bound=1, flag_values=flags)
    define_text_field(flags)
    define_trust(flags)
    define_placement(flags)
    define_json(flags)


def run_search(flags: FlagValues) -> None:
    """Build an index of a corpus, and find the texts nearest in meaning to a query.

    usage: lm search --model=M --corpus=FILE --index=DIR
           lm search --index=DIR --query=TEXT | --input=FILE [--top=K]
    """
    require(flags.corpus or flags.index, "Give a --corpus to index, or an --index to search.")
    require(not (flags.query and flags.input), "Give either --query or --input, not both.")
    require(
        flags.query.strip() or flags.input or (flags.corpus and flags.index),
        "There is nothing to search for. Add --query=TEXT or --input=FILE.",
    )
    # With a corpus, --text_field is that one's.
    field = "" if flags.corpus else flags.text_field or ""
    queries = list(read_inputs(flags.input, field)) if flags.input else [flags.query]
    if flags.corpus:
        index, model = _build(flags)
    else:
        index = Index.load(flags.index)
        require(
            flags.model or index.model.startswith(HUB) or storage.as_path(index.model).exists(),
            f"The index was built by {index.model}, which is gone. Give its new place as --model.",
        )
        with pinned({index.model: index.commit}):
            model = load_embedder(flags.model or index.model, flags.trust_code, **placement(flags))
    if flags.query or flags.input:
        _answer(index, model, queries, flags)
    elif flags.json:
        print_json({"index": flags.index, "texts": len(index.texts), "model": index.model})
    else:
        print_text(f"Indexed {len(index.texts):,} texts in {flags.index}.")


def _build(flags: FlagValues) -> tuple[Index, Embedder]:
    require(flags.model, "Indexing needs a model. Add --model=M.")
    if flags.index:
        storage.new_folder(flags.index, "--index, or leave out --corpus to search this one")
    texts = list(read_inputs(flags.corpus, flags.text_field or ""))
    model = load_embedder(flags.model, flags.trust_code, **placement(flags))
    _log.info("Embedding %s texts.", f"{len(texts):,}")
    location = flags.model if flags.model.startswith(HUB) else str(storage.as_path(flags.model))
    index = Index.build(model, texts, location)
    if flags.index:
        index.save(flags.index)
    return index, model


def _answer(index: Index, model: Embedder, queries: list[str], flags: FlagValues) -> None:
    for query, hits in zip(queries, index.search(model, queries, flags.top), strict=True):
        if flags.json:
            print_json({"query": query, "hits": [hit._asdict() for hit in hits]})
            continue
        if flags.input:
            print_text(f"\n{visible(query)}")
        if hits:
            print_table(hits, ("number", "cosine", "text"))
        else:
            print("No hits: the model knows no word of the query.")
