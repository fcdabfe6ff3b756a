"""Does pretraining help a tagger that has few labels?

    python scripts/pretraining_study.py DIR [--pretraining=masked_lm|elmo] [--seeds=3]

It pretrains one small encoder on the text of English EWT's training set, with no labels. For each
seed it draws a few labelled sentences and trains two part-of-speech taggers on them: one from that
encoder, and one from the same encoder and tokenizer untrained. Each side's learning rate is chosen
on the development set, with the first seed. It all takes about five minutes of one core.
"""

from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import lm
from lm.data import Tagged, read_tagged
from lm.data.download import data_path
from lm.metrics import paired_interval
from lm.training import MeshShape, cpu
from lm.ui.output import print_table

EWT = "ud_english_ewt/en_ewt-ud-{}.conllu.gz"
SMALL = {"model.width": 64, "data.context": 48, "train.batch_size": 32, "train.eval_batches": 10}
SETTINGS: dict[str, dict[str, Any]] = {
    "masked_lm": SMALL | {"model.layers": 2, "data.split": "file", "data.shapes": 1},
    "elmo": SMALL,
}
UNTRAINED = {"train.steps": 1, "optimizer.name": "sgd", "optimizer.learning_rate": 1e-20}
ARMS = ("untrained", "pretrained")

PRETRAINING = flags.DEFINE_enum("pretraining", "masked_lm", list(SETTINGS), "The config.")
STEPS = flags.DEFINE_integer("steps", 2000, "Of pretraining.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Each draws its own sentences, head and dropout.", 2)
SENTENCES = flags.DEFINE_integer("sentences", 200, "How many have labels.")
RATES = flags.DEFINE_list("rates", ["5e-3", "2e-2"], "The taggers' learning rates to try.")


def pretrain(encoder: Path, text: Path) -> None:
    settings = SETTINGS[PRETRAINING.value] | {"data.train": str(text), "train.steps": STEPS.value}
    settings |= {"train.eval_every": 500, "train.checkpoint_every": 500}
    settings |= UNTRAINED if encoder.name == "untrained" else {}
    lm.train(lm.load_config(PRETRAINING.value, settings), encoder)


def write_sentences(path: Path, treebank: Tagged, seed: int) -> None:
    few = treebank.select(np.random.default_rng(seed).permutation(len(treebank))[: SENTENCES.value])
    rows = (zip(words, tags, strict=True) for words, tags in zip(few.words, few.tags, strict=True))
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows))


def tagger(encoder: Path, treebank: Tagged, rate: float, seed: int) -> Any:
    workdir = encoder.with_name(f"{encoder.name}-{SENTENCES.value}-{rate}-{seed}")
    labelled = encoder.with_name(f"{SENTENCES.value}-{seed}.conll")
    write_sentences(labelled, treebank, seed)
    settings = {
        "seed": seed,
        "init": str(encoder),
        "data.train": str(labelled),
        "data.valid": str(labelled),  # No other labels are seen: the last step is the one kept.
        "train.best_by": "",
        "model.dropout": 0.2,
        "optimizer.learning_rate": rate,
    }
    return lm.load(lm.train(lm.load_config("tag:softmax", settings), workdir).workdir)


def accuracies(encoder: Path, train: Tagged, dev: Tagged, test: Tagged) -> list[float]:
    """On the test set, for each seed."""
    tried = {rate: tagger(encoder, train, rate, 0) for rate in map(float, RATES.value)}
    scores = {rate: model.evaluate(dev).accuracy for rate, model in tried.items()}
    print(f"{encoder.name}, on dev by learning rate: {scores}", flush=True)
    rate = max(scores, key=lambda rate: scores[rate])
    others = (tagger(encoder, train, rate, seed) for seed in range(1, SEEDS.value))
    return [model.evaluate(test).accuracy for model in (tried[rate], *others)]


def main(argv: list[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("Name one folder to work in.")
    logging.set_verbosity(logging.ERROR)  # orbax tells of every file.
    cpu.set_up(MeshShape())
    train, dev, test = (read_tagged(data_path(EWT.format(p))) for p in ("train", "dev", "test"))
    folder = Path(argv[1], PRETRAINING.value)
    folder.mkdir(parents=True, exist_ok=True)
    text = folder / "text.txt"
    text.write_text("".join(f"{' '.join(words)}\n" for words in train.words))
    for arm in ARMS:
        pretrain(folder / arm, text)
    untrained, pretrained = (accuracies(folder / arm, train, dev, test) for arm in ARMS)
    print_table(zip(range(SEEDS.value), untrained, pretrained, strict=True), ("seed", *ARMS))
    gain = np.mean(pretrained) - np.mean(untrained)
    low, high = paired_interval(untrained, pretrained)
    print(f"difference {gain:+.4f} (95% interval {low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    app.run(main)
