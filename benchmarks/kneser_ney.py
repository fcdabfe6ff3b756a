"""Estimating a 5-gram model of five million words beside KenLM's `lmplz`, from a text to a file.

Ours is `lm.train` with `text:ngram`, an empty token cache, and the validation that `lmplz` does not
do. The whole command also has its imports and its closing figures.
"""

import dataclasses
import gzip
import itertools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sides import LM, CannotRun, Options, Row, Side, Work, compare, run, take_turns
from turns import load_as_the_command

ORDER, WORDS = 5, 5_000_000
# Debian's dict-gcide, as `make bench` unpacks it, or as it is installed.
DICTIONARIES = [Path(root, "usr/share/dictd/gcide.dict.dz") for root in (sys.prefix, "/")]
COMPARED, TOLERANCE = 2000, 2e-3  # N-grams, and nats. See `docs/ngrams.md` on the difference.


def write_text(folder: Path, words: int) -> str:
    """Whole lines of at least so many `words` to train on, and some more. Gives their source."""
    if dictionary := next(filter(Path.exists, DICTIONARIES), None):
        text = gzip.decompress(dictionary.read_bytes()).decode("ascii", "ignore")
    else:
        from counting import write_corpus

        write_corpus(folder / "all.txt", round(1.08 * words))
        text = (folder / "all.txt").read_text()
    lines = [f"{line}\n" for line in text[: 20 * words].split("\n") if line.strip()]
    cut = int(np.cumsum([len(line.split()) for line in lines]).searchsorted(words)) + 1
    (folder / "train.txt").write_text("".join(lines[:cut]))
    (folder / "valid.txt").write_text("".join(lines[cut:]))
    return "dict-gcide" if dictionary else "made up, as dict-gcide was not found"


def settings(folder: Path) -> dict[str, object]:
    files = {f"data.{part}": str(folder / f"{part}.txt") for part in ("train", "valid")}
    return files | {"data.split": "lines", "tokenizer.kind": "words", "model.order": ORDER}


def ours(folder: Path) -> Work:
    from lm import train

    config = load_as_the_command("text:ngram", settings(folder))

    def work() -> str:
        os.environ["LM_CACHE_DIR"] = cache = tempfile.mkdtemp(dir=folder)
        return train(config, f"{cache}/run").workdir

    return work


def command(folder: Path) -> Work:
    flags = [f"--config.{key}={value}" for key, value in settings(folder).items()]

    def work() -> str:
        cache = tempfile.mkdtemp(dir=folder)
        run(
            *LM,
            "train",
            "--config=text:ngram",
            *flags,
            f"--workdir={cache}/run",
            LM_CACHE_DIR=cache,
        )
        return f"{cache}/run"

    return work


def peer(folder: Path) -> Work:
    files = f"--text={folder}/train.txt", f"--arpa={folder}/kenlm.arpa", f"-T{folder}"
    return lambda: run("lmplz", f"-o{ORDER}", "-S1G", "--discount_fallback", *files)


def require_same_model(workdir: str, arpa: Path) -> int:
    """Both must list as many n-grams, and agree on a sample from all through. Gives the count."""
    import lm
    from lm.classical.ngram import ABSENT, find_all

    loaded = lm.load(workdir)
    levels, ids = loaded.model.levels, {w: i for i, w in enumerate(loaded.tokenizer.tokens)}
    sizes = [len(level.keys) for level in levels]
    with arpa.open() as file:
        listed = [int(line.partition("=")[2]) for line in itertools.islice(file, 1, 1 + ORDER)]
        sample = list(itertools.islice(file, 10, None, sum(listed) // COMPARED + 1))
    if listed != sizes:
        raise CannotRun(f"lmplz lists {listed} n-grams of each order, and we list {sizes}.")
    for log_prob, words, *backoff in (line.split("\t") for line in sample if "\t" in line):
        ngram = np.array([[ids[word] for word in words.split()]])
        n = ngram.size
        index = find_all([level.keys for level in levels[:n]], ngram)[-1][0, -1]
        found = [levels[n - 1].log_probs[index], *(levels[n].log_backoffs[index] for _ in backoff)]
        expected = np.array([log_prob, *backoff], float) * math.log(10)
        if index == ABSENT or not np.allclose(found, expected, rtol=0, atol=TOLERANCE):
            raise CannotRun(f"For {words!r}, lmplz has {expected} and we have {found}.")
    return sum(sizes)


def rows(options: Options) -> Iterator[Row]:
    if not shutil.which("lmplz"):
        raise CannotRun("KenLM's lmplz is not on PATH. Build it with `.ci/install-kenlm DIR`.")
    folder, words = options.scratch, 50_000 if options.tiny else WORDS
    notes: dict[str, object] = {"text": write_text(folder, words)}
    with (
        Side(ours, folder, warm_up=False) as side,
        Side(command, folder, warm_up=False) as whole,
        Side(peer, folder, warm_up=False) as theirs,
    ):
        take_turns([side, whole, theirs], 1)
        notes["n-grams"] = require_same_model(whole.result, folder / "kenlm.arpa")
        take_turns([side, whole, theirs], options.rounds(3) - 1)
    yield compare(f"5-gram of {words:,} words", "lmplz", 1.0, side, theirs, **notes)
    yield (row := compare("the whole 5-gram command", "lmplz", 1.5, whole, theirs))
    ratio = row.theirs.peak_megabytes / row.ours.peak_megabytes
    yield dataclasses.replace(
        row, work="its peak memory", target=1 / 1.5, ratio=ratio, ratio_range=(ratio, ratio)
    )
