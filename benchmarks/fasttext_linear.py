"""One fit of `classify:linear` on words and word pairs, beside fastText, from a file to a model.

The rows are SST-3's training set, repeated to 100,000 and shuffled, which fastText needs. Its file
is cut into our words beforehand, untimed. fastText's best accuracy on the development set is found
over a grid. Each side is then timed with the first, and so quickest, setting that reaches it.
"""

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sides import CannotRun, Options, Row, Side, Work, compare, take_turns
from turns import load_as_the_command

import lm
from lm.config import build
from lm.data import read_labelled
from lm.data.download import data_path
from lm.text.plain import split_terms

CONFIG, ROWS = "classify:linear", 100_000
# Ten dimensions, as in its paper (Joulin et al., 2017). Its default of 100 is slower.
FASTTEXT_GRID = [
    {"dim": 10, "epoch": epoch, "lr": rate}
    for epoch, rates in [(1, (0.05, 0.1, 0.2, 0.5)), (2, (0.05, 0.1)), (5, (0.1,))]
    for rate in rates
]
NOISE = 0.005  # Its threads move its accuracy about, so it need only come this near its best.
OUR_GRID = [{"max_steps": steps, "bayes": bayes} for steps in (1, 2, 3, 100) for bayes in (0, 3)]

Settings = Mapping[str, Any]


def write_data(folder: Path, count: int) -> None:
    for name in ("train", "dev"):
        data = read_labelled(data_path(f"sst3/{name}.txt"))
        words = (" ".join(split_terms(text)) for text in data.texts)
        rows = list(zip(data.labels, data.texts, words, strict=True))
        if name == "train":
            rows = list(itertools.islice(itertools.cycle(rows), count))
            random.Random(0).shuffle(rows)
        (folder / f"{name}.txt").write_text("".join(f"{y} ||| {x}\n" for y, x, _ in rows))
        (folder / f"{name}.ft").write_text("".join(f"__label__{y} {x}\n" for y, _, x in rows))


def fit_ours(folder: Path, settings: Settings) -> Callable[[], Any]:
    changes = {f"model.{key}": value for key, value in {"characters": 0, **settings}.items()}
    model = lm.load_config(CONFIG, changes).model
    return lambda: build(model, train=read_labelled(folder / "train.txt"), valid=None)


def fit_theirs(folder: Path, settings: Settings) -> Callable[[], Any]:
    import fasttext

    usual = {"wordNgrams": 2, "thread": os.cpu_count(), "verbose": 0}
    return lambda: fasttext.train_supervised(str(folder / "train.ft"), **usual, **settings)


def accuracy_of_ours(folder: Path, settings: Settings) -> float:
    model, dev = fit_ours(folder, settings)(), read_labelled(folder / "dev.txt")
    return float((model.logits(dev.texts).argmax(1) == dev.targets(model.labels)).mean())


def accuracy_of_theirs(folder: Path, settings: Settings) -> float:
    return float(fit_theirs(folder, settings)().test(str(folder / "dev.ft"))[1])


def ours(folder: Path, settings: Settings) -> Work:
    load_as_the_command(CONFIG)
    fit = fit_ours(folder, settings)
    return lambda: fit().labels


def peer(folder: Path, settings: Settings) -> Work:
    fit = fit_theirs(folder, settings)
    return lambda: fit().labels


def first_to_reach(goal: float, trials: Iterable[tuple[Settings, float]]) -> tuple[Settings, float]:
    for settings, accuracy in trials:
        if accuracy >= goal:
            return settings, accuracy
    raise CannotRun(f"None of our settings reaches fastText's accuracy, {goal:.4f}.")


def rows(options: Options) -> Iterator[Row]:
    folder = options.scratch
    write_data(folder, count := 2000 if options.tiny else ROWS)
    grid = FASTTEXT_GRID[:1] if options.tiny else FASTTEXT_GRID
    trials = [(settings, accuracy_of_theirs(folder, settings)) for settings in grid]
    best = max(accuracy for _, accuracy in trials)
    their_settings, _ = first_to_reach(best - NOISE, trials)
    our_trials = ((settings, accuracy_of_ours(folder, settings)) for settings in OUR_GRID)
    our_settings, accuracy = first_to_reach(best, our_trials)
    with (
        Side(ours, folder, our_settings, warm_up=False) as side,
        Side(peer, folder, their_settings, warm_up=False) as theirs,
    ):
        take_turns([side, theirs], options.rounds(5))
    with Side(ours, folder, {}, warm_up=False) as converged:
        converged.take_turn()
    notes = {
        "accuracy": round(accuracy, 4),
        "settings": our_settings,
        "fastText_accuracy": round(best, 4),
        "fastText_settings": their_settings,
        "seconds_for_ours_to_converge": round(converged.seconds[0], 2),
    }
    yield compare(f"linear classifier, {count:,} rows", "fastText", 0.5, side, theirs, **notes)
