"""Does pretraining help a tagger that has few labels?

    python scripts/pretraining_study.py DIR [--pretraining=masked_lm|elmo] [--seeds=0,1,2]

For each seed it pretrains an encoder on 820,000 words with no labels, which takes an accelerator
or hours of one core. Then it trains two part-of-speech taggers on the same few sentences of English
EWT: one from that encoder, and one from the same encoder and tokenizer untrained.
"""

from pathlib import Path

import numpy as np
from absl import app, flags, logging

import lm
from lm.cli.output import print_table
from lm.data import Tagged, data_path, read_inputs, read_tagged
from lm.metrics import paired_interval
from lm.training import cpu

EWT = "ud_english_ewt/en_ewt-ud-{}.conllu.gz"
WIKIPEDIA = ("wikitext2_raw/wiki.valid.raw.gz", "wikitext2_raw/wiki.test.raw.gz")
SHAPE = {"data.split": "lines", "data.context": 64, "train.batch_size": 256}
SETTINGS = {"masked_lm": SHAPE | {"data.shapes": 1}, "elmo": SHAPE}
RATES = {  # The taggers' learning rates, as chosen with --on=dev.
    "masked_lm": {"untrained": 6e-3, "pretrained": 3e-3},
    "elmo": {"untrained": 6e-3, "pretrained": 3e-3},
}
ARMS = ["untrained", "pretrained"]

PRETRAINING = flags.DEFINE_enum("pretraining", "masked_lm", list(SETTINGS), "The config.")
SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Of the weights, the masks and the sentences.")
STEPS = flags.DEFINE_integer("steps", 3000, "Of pretraining.")
SENTENCES = flags.DEFINE_integer("sentences", 200, "How many have labels.")
RATE = flags.DEFINE_float("rate", 0, "Another learning rate for the taggers.")
ON = flags.DEFINE_enum("on", "test", ["dev", "test"], "What the taggers are measured on.")
ONLY = flags.DEFINE_list("arms", ARMS, "To share the work among processes.")
STAGES = flags.DEFINE_list("stages", ["pretrain", "tag"], "Likewise.")


def unlabelled_text(path: Path, treebank: Tagged) -> Path:
    """The sentences of EWT's training set, of WikiText-2 and of SST's training set."""
    lines = [" ".join(words) for words in treebank.words]
    lines += read_inputs([data_path(name) for name in WIKIPEDIA])
    lines += (line.partition("|||")[2] for line in read_inputs(data_path("sst3/train.txt")))
    path.write_text("".join(f"{line.strip()}\n" for line in lines if line.strip()))
    return path


def pretrain(encoder: Path, treebank: Tagged, seed: int) -> None:
    text = unlabelled_text(encoder.with_suffix(".txt"), treebank)
    settings = {"seed": seed, "data.train": str(text), **SETTINGS[PRETRAINING.value]}
    settings |= {"train.steps": STEPS.value, "train.eval_every": 500, "train.checkpoint_every": 500}
    if encoder.name == "untrained":
        settings |= {"train.steps": 1, "optimizer.name": "sgd", "optimizer.learning_rate": 1e-20}
    lm.train(lm.load_config(PRETRAINING.value, settings), encoder)


def few_sentences(path: Path, treebank: Tagged, seed: int) -> Path:
    few = treebank.select(np.random.default_rng(seed).permutation(len(treebank))[: SENTENCES.value])
    rows = (zip(words, tags, strict=True) for words, tags in zip(few.words, few.tags, strict=True))
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows))
    return path


def accuracy(encoder: Path, treebank: Tagged, seed: int) -> float:
    rate = RATE.value or RATES[PRETRAINING.value][encoder.name]
    workdir = encoder.with_name(f"{encoder.name}-{SENTENCES.value}-{rate}")
    labelled = few_sentences(Path(f"{workdir}.conll"), treebank, seed)
    settings = {
        "seed": seed,
        "init": str(encoder),
        "data.train": str(labelled),
        "data.valid": str(labelled),  # No other labels are seen: the last step is the one kept.
        "train.best_by": "",
        "model.dropout": 0.2,
        "optimizer.learning_rate": rate,
    }
    lm.train(lm.load_config("tag:softmax", settings), workdir)
    return float(lm.load(workdir).evaluate(data_path(EWT.format(ON.value))).accuracy)


def main(argv: list[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("Name one folder to work in.")
    logging.set_verbosity(logging.WARNING)  # orbax tells of every file.
    cpu.keep_freed_memory()
    treebank, rows = read_tagged(data_path(EWT.format("train"))), []
    for seed in map(int, SEEDS.value):
        folder = Path(argv[1], f"{PRETRAINING.value}-{seed}")
        folder.mkdir(parents=True, exist_ok=True)
        for arm in ONLY.value if "pretrain" in STAGES.value else ():
            pretrain(folder / arm, treebank, seed)
        if "tag" in STAGES.value:
            rows.append((seed, *(accuracy(folder / arm, treebank, seed) for arm in ONLY.value)))
    if rows:
        print_table(rows, ("seed", *ONLY.value))
    if len(rows) > 1 and ONLY.value == ARMS:
        _, untrained, pretrained = np.transpose(rows)
        low, high = paired_interval(untrained, pretrained)
        print(f"difference {np.mean(pretrained - untrained):+.4f} (95%: {low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    app.run(main)
