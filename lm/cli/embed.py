"""`lm embed` and `lm search`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl.flags import FlagValues

from lm import storage
from lm.data import read_inputs
from lm.data.batches.texts import TOO_LONG, Prompts
from lm.data.formats.texts import read_named_inputs
from lm.data.text_pairs import TextPair, holds_analogies, read_text_pairs
from lm.errors import require, require_choice
from lm.experiment.plots.vectors import plot_vectors
from lm.inference.index import Index
from lm.inference.vectors import Embedder, Neighbour, WordVectors, cosines, evaluate_similarity
from lm.readable import visible
from lm.saved.loading import pinned
from lm.saved.vectors import load_embedder, load_word_vectors
from lm.ui.figures import METHODS, check_plot
from lm.ui.flags import (
    define,
    define_json,
    define_model,
    define_placement,
    define_text_field,
    define_too_long,
    define_trust,
    placement,
    require_needed,
)
from lm.ui.output import arriving_batches, print_json, print_scores, print_table, print_text

PLOTTED_WORDS, SHOWN_WORDS = 150, 10
_BATCH_TEXTS = 1024

_JOBS = ("neighbours", "analogy", "similarity", "benchmark", "input", "plot")


def define_embed(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "neighbours", [], "Show the nearest words to each of these.")
    define(flags, "analogy", [], "A,B,C: A is to B as C is to what?")
    define(flags, "similarity", [], "A,B: the cosine of two words, or of two sentences.")
    define(flags, "benchmark", "", "A file of scored pairs, or of analogies, to measure on.")
    define(flags, "input", "", "Give a vector for each line or record. - is standard input.")
    define(flags, "output", "", "Write those to this new .npy file, and not to stdout.")
    define(flags, "prompt", "", "For --input: query, document or another of the model's prompts.")
    define(flags, "plot", "", "Draw the words, or --input, in this .png, .svg or .pdf file.")
    define(flags, "words", [], "The words to draw. Default: the first of the vocabulary.")
    text = f"How many words to show ({SHOWN_WORDS}) or to draw ({PLOTTED_WORDS})."
    define(flags, "top", int, text, lower_bound=1)
    define(flags, "method", "pca", "For --plot.", choices=METHODS)
    define(flags, "seed", 0, "For t-SNE.", lower_bound=0, upper_bound=2**32 - 1)
    define_too_long(flags)
    define_text_field(flags)
    define_json(flags)


def run_embed(flags: FlagValues) -> None:
    """Explore the word vectors of a run, a vector file or any network, or give sentence vectors.

    usage: lm embed --model=M --neighbours=WORD,... | --analogy=A,B,C | --similarity=A,B
           lm embed --model=M --benchmark=FILE
           lm embed --model=M --plot=FILE [--method=pca|tsne] [--words=WORD,...]
           lm embed --model=M --input=FILE [--output=FILE.npy | --plot=FILE]
    """
    _check(flags)
    words = functools.cache(lambda: load_word_vectors(flags.model, flags.trust_code))
    top = flags.top or SHOWN_WORDS
    for word in flags.neighbours:
        _print_words({"word": word}, words().neighbours(word, top), word, flags.json)
    if flags.analogy:
        a, b, c = flags.analogy
        found, title = words().analogy(a, b, c, top), f"{b} - {a} + {c}"
        _print_words({"analogy": flags.analogy}, found, title, flags.json)
    if flags.similarity:
        _similarity(flags, words)
    if flags.benchmark:
        _benchmark(flags, words)
    if flags.input:
        _sentences(flags)
    elif flags.plot:
        labels = flags.words or words().words[: flags.top or PLOTTED_WORDS]
        _plot(labels, words().vectors[words().rows(labels)], flags)


def _check(flags: FlagValues) -> None:
    listed = ", ".join(f"--{job}" for job in _JOBS)
    require(any(flags[job].value for job in _JOBS), f"Say what to do, with one of: {listed}.")
    require(len(flags.analogy) in (0, 3), "--analogy takes three words, as in man,king,woman.")
    require(
        len(flags.similarity) in (0, 2),
        "--similarity takes two texts, as in cat,dog. Put double quotes round one with a comma.",
    )
    require_needed(flags, {"output": "input", "prompt": "input", "words": "plot", "method": "plot"})
    require(not (flags.words and flags.input), "Draw either --words or --input, not both.")
    if flags.plot:
        check_plot(flags.plot)
    if flags.output:
        require(flags.output.endswith(".npy"), f"Cannot write to {flags.output}. End it in .npy.")
        storage.new_file(flags.output)


def _print_words(asked: dict[str, Any], found: list[Neighbour], title: str, json: bool) -> None:
    if json:
        print_json(asked | {"neighbours": [neighbour._asdict() for neighbour in found]})
    else:
        print_table(found, (title, "cosine"))
        print()


def _similarity(flags: FlagValues, words: Callable[[], WordVectors]) -> None:
    pair = TextPair._make([*flags.similarity, np.nan])
    if pair.is_of_words:
        cosine = words().similarity(pair.first, pair.second)
    else:
        cosine = float(cosines(_embedder(flags), [pair])[0])
        require(not np.isnan(cosine), f"{flags.model} knows no word of one text. Try others.")
    print_json({"cosine": cosine}) if flags.json else print_text(f"{cosine:.4f}")


def _benchmark(flags: FlagValues, words: Callable[[], WordVectors]) -> None:
    """Pairs of words measure the embedding table, and pairs of sentences the whole network."""
    data, field = flags.benchmark, flags.text_field or ""
    if holds_analogies(data) or all(
        pair.is_of_words for pair in read_text_pairs(data, field, True)
    ):
        scores = words().evaluate(data, field)
    else:
        scores = evaluate_similarity(_embedder(flags), data, field)
    print_scores(dataclasses.asdict(scores), flags.json)


def _sentences(flags: FlagValues) -> None:
    inputs = read_named_inputs(flags.input, flags.text_field or "")
    embed, labels, kept = _with_prompt(_embedder(flags), flags.prompt), list[str](), []
    for batch in arriving_batches(inputs, flags.input, _BATCH_TEXTS):
        files, texts = zip(*batch, strict=True)
        vectors = embed(texts)
        if flags.output or flags.plot:
            kept.append(vectors)
            labels += texts if flags.plot else []
            continue
        for file, vector in zip(files, vectors, strict=True):
            if flags.json:
                print_json(({"file": file} if file else {}) | {"vector": vector.tolist()})
            else:
                print_text((file and f"{visible(file)}\t") + " ".join(map(str, vector)))
    if flags.output:
        with storage.output_file(flags.output) as file:
            np.save(file, np.concatenate(kept))
        _announce(flags.output, flags.json)
    if flags.plot:
        _plot(labels, np.concatenate(kept), flags)


def _with_prompt(model: Any, name: str) -> Callable[[Sequence[str]], np.ndarray]:
    prompts = getattr(model, "prompts", Prompts())
    known = {**prompts.named, "query": prompts.query, "document": prompts.document}
    require_choice("prompt", name or "query", known)
    return lambda texts: model.embed(texts, *([known[name]] if name and prompts.named else []))


def _plot(labels: Sequence[str], vectors: np.ndarray, flags: FlagValues) -> None:
    plot_vectors(labels, vectors, flags.plot, flags.method, flags.seed)
    _announce(flags.plot, flags.json)


def _announce(path: str, json: bool) -> None:
    print_json({"output": path}) if json else print_text(f"Wrote {path}.")


def define_search(flags: FlagValues) -> None:
    for name, text in [
        ("model", "What gives the vectors. Default: the model that built the index."),
        ("corpus", "Index each line or record of this file, folder or glob."),
        ("index", "The index's folder. Without one, a --corpus is searched and not stored."),
        ("query", "The text to search for."),
        ("input", "A file with a query on each line, or - for standard input."),
    ]:
        define(flags, name, "", text)
    define(flags, "top", 5, "Hits for each query.", lower_bound=1)
    define_too_long(flags)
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
    queries = read_inputs(flags.input, field) if flags.input else iter([flags.query])
    index, model = _build_index(flags) if flags.corpus else _open_index(flags)
    if flags.query or flags.input:
        for batch in arriving_batches(queries, flags.input, _BATCH_TEXTS):
            _answer(index, model, batch, flags)
    elif flags.json:
        print_json({"index": flags.index, "texts": len(index.texts), "model": index.model})
    else:
        print_text(f"Indexed {len(index.texts):,} texts in {flags.index}.")


def _build_index(flags: FlagValues) -> tuple[Index, Embedder]:
    require(flags.model, "Indexing needs a model. Add --model=M.")
    if flags.index:
        storage.new_folder(flags.index, "--index, or leave out --corpus to search this one")
    model = _embedder(flags)
    index = Index.of_corpus(model, flags.corpus, flags.text_field or "")
    if flags.index:
        index.save(flags.index)
    return index, model


def _open_index(flags: FlagValues) -> tuple[Index, Embedder]:
    index = Index.load(flags.index)
    require(
        flags.model or index.model.startswith(storage.HUB) or storage.as_path(index.model).exists(),
        f"The index was built by a model that is not at {index.model}. Give its place as --model.",
    )
    require(
        flags.too_long in (None, index.too_long),
        f"The index was built with --too_long={index.too_long}. Leave the flag out, or build anew.",
    )
    with pinned({index.model: index.commit}):
        return index, _embedder(flags, index.model)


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


def _embedder(flags: FlagValues, usual: str = "") -> Embedder:
    require_choice("too_long", flags.too_long or "split", TOO_LONG)
    model: Any = load_embedder(flags.model or usual, flags.trust_code, **placement(flags))
    if flags.too_long and hasattr(model, "too_long"):  # Word vectors have no context to outgrow.
        return dataclasses.replace(model, too_long=flags.too_long)
    return model
