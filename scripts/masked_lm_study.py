"""Does masked-LM pretraining help a tagger that has few labels?

    python scripts/masked_lm_study.py DIR [--seeds=0,1,2] [--stages=pretrain,tag] [--on=dev]

For each seed it pretrains `masked_lm` on 820,000 words with no labels, which takes an accelerator
or most of an hour of one core. Then it trains two part-of-speech taggers on the same few sentences
of English EWT: one from that encoder, and one from the same encoder and tokenizer untrained.
"""

from pathlib import Path

import numpy as np
from absl import app, flags

import lm
from lm.cli.output import print_table
from lm.data import Tagged, data_path, read_inputs, read_tagged
from lm.metrics import paired_interval
from lm.training import cpu

EWT = "ud_english_ewt/en_ewt-ud-{}.conllu.gz"
WIKIPEDIA = ("wikitext2_raw/wiki.valid.raw.gz", "wikitext2_raw/wiki.test.raw.gz")
PRETRAINING = {"data.split": "lines", "data.context": 64, "data.shapes": 1, "train.batch_size": 256}
ARMS = ("untrained", "pretrained")

SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Of the weights, the masks and the sentences.")
STAGES = flags.DEFINE_list("stages", ["pretrain", "tag"], "They may run on different machines.")
STEPS = flags.DEFINE_integer("steps", 3000, "Of pretraining.")
SENTENCES = flags.DEFINE_integer("sentences", 200, "How many have labels.")
RATES = flags.DEFINE_list("rates", ["6e-3", "3e-3"], "Untrained and pretrained, as chosen on dev.")
ON = flags.DEFINE_enum("on", "test", ["dev", "test"], "What the taggers are measured on.")


def unlabelled_text(path: Path, treebank: Tagged) -> Path:
    """The sentences of EWT's training set, of WikiText-2 and of SST's training set."""
    lines = [" ".join(words) for words in treebank.words]
    lines += read_inputs([data_path(name) for name in WIKIPEDIA])
    lines += (line.partition("|||")[2] for line in read_inputs(data_path("sst3/train.txt")))
    path.write_text("".join(f"{line.strip()}\n" for line in lines if line.strip()))
    return path


def pretrain(folder: Path, text: Path, seed: int) -> None:
    shared = PRETRAINING | {"seed": seed, "data.train": str(text)}
    idle = {"train.steps": 1, "optimizer.name": "sgd", "optimizer.learning_rate": 1e-20}
    lengthy = {"train.steps": STEPS.value, "train.eval_every": 500, "train.checkpoint_every": 500}
    for arm, settings in zip(ARMS, (idle, lengthy), strict=True):
        lm.train(lm.load_config("masked_lm", shared | settings), folder / arm)


def few_sentences(path: Path, treebank: Tagged, seed: int) -> Path:
    few = treebank.select(np.random.default_rng(seed).permutation(len(treebank))[: SENTENCES.value])
    rows = (zip(words, tags, strict=True) for words, tags in zip(few.words, few.tags, strict=True))
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows))
    return path


def accuracy(encoder: Path, labelled: Path, rate: str, seed: int) -> float:
    settings = {
        "seed": seed,
        "init": str(encoder),
        "data.train": str(labelled),
        "data.valid": str(labelled),  # No other labels are seen: the last step is the one kept.
        "train.best_by": "",
        "model.dropout": 0.2,
        "optimizer.learning_rate": float(rate),
    }
    workdir = labelled.with_name(f"{labelled.stem}-{encoder.name}-{rate}")
    lm.train(lm.load_config("tag:softmax", settings), workdir)
    return float(lm.load(workdir).evaluate(data_path(EWT.format(ON.value))).accuracy)


def main(argv: list[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("Name one folder to work in.")
    cpu.keep_freed_memory()
    treebank, rows = read_tagged(data_path(EWT.format("train"))), []
    for seed in map(int, SEEDS.value):
        folder = Path(argv[1], f"seed-{seed}")
        folder.mkdir(parents=True, exist_ok=True)
        if "pretrain" in STAGES.value:
            pretrain(folder, unlabelled_text(folder / "text.txt", treebank), seed)
        if "tag" in STAGES.value:
            labelled = few_sentences(folder / f"tag-{SENTENCES.value}.conll", treebank, seed)
            arms = zip(ARMS, RATES.value, strict=True)
            rows.append((seed, *(accuracy(folder / arm, labelled, r, seed) for arm, r in arms)))
    if rows:
        print_table(rows, ("seed", *ARMS))
    if len(rows) > 1:
        _, untrained, pretrained = np.transpose(rows)
        low, high = paired_interval(untrained, pretrained)
        print(f"difference {np.mean(pretrained - untrained):+.4f} (95%: {low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    app.run(main)
