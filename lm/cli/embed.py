"""`lm embed`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from lm import storage
from lm.data import read_inputs
from lm.data.analogies import holds_analogies
from lm.data.text_pairs import TextPair, read_text_pairs
from lm.errors import require
from lm.experiment.plots.vectors import plot_vectors
from lm.inference.embedding.similarity import Embedder, cosines, evaluate_similarity
from lm.inference.embedding.word_vectors import Neighbour, WordVectors
from lm.saved.vectors import load_embedder, load_word_vectors
from lm.ui.figures import METHODS, check_plot
from lm.ui.flags import define_json, define_model, define_text_field, placement, require_needed
from lm.ui.output import print_json, print_scores, print_table, print_text

PLOTTED_WORDS, SHOWN_WORDS = 150, 10

_JOBS = ("neighbours", "analogy", "similarity", "benchmark", "input", "plot")


def define_embed(flags: FlagValues) -> None:
    define_model(flags)
    for kind, name, default, text in [
        ("list", "neighbours", [], "Show the nearest words to each of these."),
        ("list", "analogy", [], "A,B,C: A is to B as C is to what?"),
        ("list", "similarity", [], "A,B: the cosine of two words, or of two sentences."),
        ("string", "benchmark", "", "A file of scored pairs, or of analogies, to measure on."),
        ("string", "input", "", "Give a vector for each line or record. - is standard input."),
        ("string", "output", "", "Write those to this new .npy file, and not to stdout."),
        ("string", "plot", "", "Draw the words, or --input, in this .png, .svg or .pdf file."),
        ("list", "words", [], "The words to draw. Default: the first of the vocabulary."),
    ]:
        getattr(absl_flags, f"DEFINE_{kind}")(name, default, text, flag_values=flags)
    text = f"How many words to show ({SHOWN_WORDS}) or to draw ({PLOTTED_WORDS})."
    absl_flags.DEFINE_integer("top", None, text, lower_bound=1, flag_values=flags)
    absl_flags.DEFINE_enum("method", "pca", list(METHODS), "For --plot.", flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "For t-SNE.", 0, 2**32 - 1, flag_values=flags)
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
    require_needed(flags, {"output": "input", "words": "plot", "method": "plot"})
    require(not (flags.words and flags.input), "Draw either --words or --input, not both.")
    if flags.plot:
        check_plot(flags.plot)
    if flags.output:
        is_new = flags.output.endswith(".npy") and not storage.as_path(flags.output).exists()
        require(is_new, f"Cannot write to {flags.output}. Name a new file that ends in .npy.")


def _embedder(flags: FlagValues) -> Embedder:
    return load_embedder(flags.model, flags.trust_code, **placement(flags))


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
    texts = list(read_inputs(flags.input, flags.text_field or ""))
    vectors = _embedder(flags).embed(texts)
    if flags.output:
        with storage.atomic_writer(flags.output) as file:
            np.save(file, vectors)
        _announce(flags.output, flags.json)
    if flags.plot:
        _plot(texts, vectors, flags)
    for vector in [] if flags.output or flags.plot else vectors:
        if flags.json:
            print_json({"vector": vector.tolist()})
        else:
            print(*vector)


def _plot(labels: Sequence[str], vectors: np.ndarray, flags: FlagValues) -> None:
    plot_vectors(labels, vectors, flags.plot, flags.method, flags.seed)
    _announce(flags.plot, flags.json)


def _announce(path: str, json: bool) -> None:
    print_json({"output": path}) if json else print_text(f"Wrote {path}.")
