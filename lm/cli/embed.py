"""`lm embed`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl.flags import FlagValues

from lm import storage
from lm.data.batches.texts import Prompts
from lm.data.formats.texts import read_named_inputs
from lm.data.text_pairs import TextPair, holds_analogies, read_text_pairs
from lm.errors import require, require_choice
from lm.experiment.plots.vectors import plot_vectors
from lm.inference.vectors import Embedder, Neighbour, WordVectors, cosines, evaluate_similarity
from lm.readable import visible
from lm.saved.vectors import load_embedder, load_word_vectors
from lm.ui.figures import METHODS, check_plot
from lm.ui.flags import (
    define,
    define_json,
    define_model,
    define_text_field,
    define_too_long,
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
    text = "Pool this layer of a network: 0 is the embeddings, and -1 the last."
    define(flags, "layer", int, text)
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
           lm embed --model=M --input=FILE [--layer=N] [--output=FILE.npy | --plot=FILE]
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
    require(
        flags.layer is None
        or not (flags.neighbours or flags.analogy or (flags.plot and not flags.input)),
        "--layer is for the vectors of texts. Use it with --input, --similarity or --benchmark.",
    )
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
    if pair.is_of_words and flags.layer is None:
        cosine = words().similarity(pair.first, pair.second)
    else:
        cosine = float(cosines(_embedder(flags), [pair])[0])
        require(not np.isnan(cosine), f"{flags.model} knows no word of one text. Try others.")
    print_json({"cosine": cosine}) if flags.json else print_text(f"{cosine:.4f}")


def _benchmark(flags: FlagValues, words: Callable[[], WordVectors]) -> None:
    """Pairs of words measure the embedding table, and pairs of sentences the whole network."""
    data, field = flags.benchmark, flags.text_field or ""
    if holds_analogies(data):
        require(flags.layer is None, "Analogies measure the embedding table. Leave out --layer.")
        scores = words().evaluate(data, field)
    elif flags.layer is None and all(p.is_of_words for p in read_text_pairs(data, field, True)):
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


def _embedder(flags: FlagValues) -> Embedder:
    reading = {"too_long": flags.too_long or "", "layer": flags.layer}
    return load_embedder(flags.model, flags.trust_code, **placement(flags), **reading)
