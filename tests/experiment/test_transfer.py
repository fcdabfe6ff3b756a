"""A classifier learns from each kind of starting point, and loads again."""

import pytest
from tiny_models import write_model

import lm
from support import made_up_prose

LINES = made_up_prose(200).replace(" .", "").splitlines()
BRIEF = {"train.steps": 2, "train.batch_size": 4, "train.eval_batches": 1}
SMALL = {"model.width": 16, "model.layers": 1, "data.context": 16, "tokenizer.kind": "words"}


def pretrained(config, folder, settings):
    (folder / "text.txt").write_text("\n".join(LINES))
    settings = BRIEF | settings | {"data.train": str(folder / "text.txt")}
    return lm.train(lm.load_config(config, settings), folder / "first").workdir


def imported(family, folder):
    write_model(folder / "first", family)
    return str(folder / "first")


STARTS = {
    "masked_lm": lambda at: ("classify", {"init": pretrained("masked_lm", at, SMALL)}),
    "elmo": lambda at: ("classify", {"init": pretrained("elmo", at, SMALL)}),
    "decoder": lambda at: ("classify", {"init": imported("gpt2", at)}),
    "vectors": lambda at: (
        "classify:cbow",
        {"vectors": pretrained("word2vec", at, {"model.width": 16}), "model.width": 16},
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_a_classifier_learns_from(start, tmp_path):
    config, settings = STARTS[start](tmp_path)
    phrases = [" ".join(line.split()[-2:]) for line in LINES[:60]]
    rows = [f"{word} ||| {phrase} {word}\n" for phrase in phrases for word in ("cat", "owl")]
    (tmp_path / "rows.txt").write_text("".join(rows))
    settings |= {"data.train": str(tmp_path / "rows.txt"), "train.batch_size": 16}
    settings |= {"train.steps": 60, "optimizer.learning_rate": 0.02}
    lm.train(lm.load_config(config, settings), tmp_path / "run")
    assert lm.evaluate(lm.load(tmp_path / "run"), tmp_path / "rows.txt").accuracy > 0.85
