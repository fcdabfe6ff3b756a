"""Time and peak memory of a Kneser-Ney 5-gram, at the Penn Treebank's size and at ten times it.

    python benchmarks/counting.py [--repeats=3]

Exits 1 if ten times the text takes more than 15 times as long, or 2 GB.
"""

import concurrent.futures
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from lm.classical import fit_ngram, write_arpa
from lm.data import Corpus, tokenize_corpus
from lm.text import fit_tokenizer
from lm.ui.output import print_table

PTB_WORDS, WORDS_PER_LINE, ORDER = 887_521, 21, 5
MAX_RATIO, MAX_MEGABYTES = 15, 2000

REPEATS = flags.DEFINE_integer("repeats", 3, "Fits at each size. The quickest counts.", 1)


def write_corpus(path: Path, words: int) -> None:
    """Zipfian words, often bound to the one before, so that new n-grams never stop coming."""
    rng = np.random.default_rng(0)
    odds = 1 / (np.arange(200_000) + 2.7) ** 1.25
    tokens = rng.choice(len(odds), words, p=odds / odds.sum())
    favourites = rng.choice(len(odds), (len(odds), 2), p=odds / odds.sum())
    bound = np.flatnonzero(rng.random(words - 1) < 0.25)
    picks = rng.integers(2, size=len(bound))
    for _ in range(5):  # Each pass lengthens the set phrases by a word.
        tokens[bound + 1] = favourites[tokens[bound], picks]
    with path.open("w") as file:
        for line in np.split(tokens, np.flatnonzero(rng.random(words) < 1 / WORDS_PER_LINE)):
            if len(line):
                print(*line.tolist(), file=file)


def run_lm(path: Path, export: bool) -> dict[str, float]:
    """Seconds for each stage from text to ARPA, and the peak memory."""
    began = time.perf_counter()
    corpus = Corpus(str(path), split="lines")
    texts = (chunk.text for chunk in corpus.chunks())
    tokenizer = fit_tokenizer(texts, corpus.summary.bytes, "words")
    store = tokenize_corpus(corpus, tokenizer)
    tokenized = time.perf_counter()
    model = fit_ngram(store, None, tokenizer, ORDER)
    fitted = time.perf_counter()
    if export:
        write_arpa(model, tokenizer, path.with_suffix(".arpa"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "ngrams": sum(len(level.keys) for level in model.levels),
        "tokenize": tokenized - began,
        "fit": fitted - tokenized,
        "export": time.perf_counter() - fitted,
        "megabytes": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps one run's peak memory out of the next one's."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(_: Sequence[str]) -> int:
    sizes = (PTB_WORDS, 10 * PTB_WORDS)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LM_CACHE_DIR"] = directory
        paths = [Path(directory, f"{words}.txt") for words in sizes]
        results = []
        for path, words in zip(paths, sizes, strict=True):
            in_new_process(write_corpus, path, words)
            results.append(in_new_process(run_lm, path, True))
        for _repeat in range(REPEATS.value - 1):
            for path, result in zip(paths, results, strict=True):
                result["fit"] = min(result["fit"], in_new_process(run_lm, path, False)["fit"])

    header = ["words", "n-grams", "tokenize s", "fit s", "export s", "peak MB"]
    print_table([[n, *result.values()] for n, result in zip(sizes, results, strict=True)], header)
    small, large = results
    ratio = large["fit"] / small["fit"]
    print(f"Ten times the text: {ratio:.1f} times as long to fit, in {large['megabytes']:,.0f} MB.")
    return int(ratio > MAX_RATIO or large["megabytes"] >= MAX_MEGABYTES)


if __name__ == "__main__":
    app.run(main)
