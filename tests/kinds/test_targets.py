"""Several labels, a number, and rare classes."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tiny_models

import lm
import made_up
from lm.data.targets import MultiLabelled, read_multilabelled, read_rated
from lm.errors import UserError
from lm.storage import read_rows
from support import call_lm, data_file

ROWS = [("a dog ran off", ["cat", "dog"]), ("one big fish", ["fish"]), ("an old cat", ["cat"])]
LAYOUTS = {
    "list.jsonl": [json.dumps({"text": t, "labels": own}) for t, own in ROWS],
    "unnamed.jsonl": [json.dumps({"id": t[0], "text": t, "pets": own}) for t, own in ROWS],
    "semicolons.csv": ["text,tags", *(f"{t},{'; '.join(own)}" for t, own in ROWS)],
    "bars.csv": ["text,pets", *(f"{t},{'|'.join(own)}" for t, own in ROWS)],
    "commas.csv": ["text,label", *(f'{t},"{",".join(own)}"' for t, own in ROWS)],
    "pandas.csv": ["text,label", *(f'{t},"{own}"' for t, own in ROWS)],
    "columns.csv": [
        "id,text,cat,dog,fish",
        *("7,a dog ran off,1,1,0", "8,one big fish,0,0,1", "9,an old cat,x,,0"),
        *("10,not seen yet,-1,-1,-1", "11,nor this one,0,NA,0"),
    ],
    "lines.csv": ["text,tags", *('{},"{}"'.format(t, "\n".join(own)) for t, own in ROWS)],
    "slots.csv": ["text,Tag,Tag 2", *(f"{t},{own[0]},{''.join(own[1:])}" for t, own in ROWS)],
    "rows.csv": ["text,label", *(f"{t},{label}" for t, own in ROWS for label in own)],
    "fasttext.txt": [" ".join([*(f"__label__{x}" for x in own), t]) for t, own in ROWS],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up.write_files(tmp_path, 120, ["tags.csv", "stars.csv", "new.csv", "reviews.csv"])


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_labels(name):
    found = read_multilabelled(write(name, LAYOUTS[name]))
    assert list(zip(found.texts, found.sets, strict=True)) == ROWS
    again = read_multilabelled(name, known=found.classes, usual=found.fields)
    assert again.digest == found.digest


def test_a_blank_cell_is_no_label_and_a_comma_may_be_part_of_a_name():
    lines = ["text,label", 'one text,"Food, Drink"', "one text,Art", "another text,"]
    assert read_multilabelled(write("a.csv", lines)).sets == [["Art", "Food, Drink"], []]


def test_cells_as_several_people_type_them():
    lines = ["text,tags", "a text,cat; dog", 'b text,"dog, cat"', "c text,NA", 'd text,"eel, cat"']
    both = ["cat", "dog"]
    assert read_multilabelled(write("a.csv", lines)).sets == [both, both, [], ["eel, cat"]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["text,a,b,c", *(f"text {i},1,0,{i % 2}" for i in range(20)), "a text,1,0,11"], "line 22"),
        (["text,tag", "one text,a", ",b", "another text,a", ",c"], "line 3.*merged"),
    ],
)
def test_a_slip_loses_no_label(lines, cause):
    with pytest.raises(UserError, match=cause):
        read_multilabelled(write("a.csv", lines))


def test_every_fold_leaves_every_label_to_train_on():
    for seed in range(20):
        rng = random.Random(seed)
        sets = [[f"t{rng.randrange(100)}" for _ in range(3)] for _ in range(150)]
        rows = MultiLabelled([f"text {i}" for i in range(150)], sets)
        folds = rows.folds(3)
        for fold in range(3):
            assert rows.select(np.flatnonzero(folds != fold)).classes == rows.classes


def test_a_labels_column_must_hold_marks():
    write("a.csv", ["text,a,b", "one text,1,0", "another text,0,0.7"])
    with pytest.raises(UserError, match=r"line 3: 'b' holds '0\.7'"):
        read_multilabelled("a.csv", label_field="a,b")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "NA", "-2e3", "", "1.000"], [1.5, -2000, 1]),
        (['"1,5"', '"2,250"'], [1.5, 2.25]),
        (['"1.250,5"', "2.000", '"3 000,5"', '"0,125"'], [1250.5, 2000, 3000.5, 0.125]),
        (['"1,250"', "980"], [1250, 980]),
        (['"1,250"', '"2,500"'], "line 2: the comma"),
        (["1", "2", "high"], "line 4: 'high' is not a finite number"),
        (["1", "inf"], "line 3"),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    write("a.csv", ["text,score", *(f"some text,{cell}" for cell in cells)])
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_rated("a.csv")
    else:
        assert read_rated("a.csv").values.tolist() == expected


def test_several_labels_are_learned_written_and_compared():
    call_lm("train", "--config=multilabel", "--config.data.train=tags.csv", "--workdir=run")
    call_lm("predict", "--model=run", "--input=new.csv", "--output=out.csv")
    with open("out.csv", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            assert made_up.label(row["text"]) in row["predicted"].split("; ")
    lines = call_lm("predict", "--model=run", "--input=tags.csv", "--json").stdout
    found = lm.compare(["run", write("own.jsonl", lines.splitlines())], "tags.csv")
    assert found.models[0].value == found.models[1].value > 0.9


@pytest.mark.parametrize("config", ["regress", "regress:cbow"])
def test_a_number_is_learned_at_any_scale(config):
    texts = made_up.sentences(200, 0)
    write("a.csv", ["text,price", *(f"{t},{1e9 + 10 * made_up.stars(t)}" for t in texts)])
    keys = {"data.train": "a.csv", "data.context": 16, "train.steps": 150}
    lm.train(lm.load_config(config, keys | {"optimizer.learning_rate": 0.01}), "run")
    scores = lm.load("run").evaluate("a.csv")
    assert scores.rmse < scores.mean_rmse / 2 and scores.pearson > 0.9
    assert lm.predict(lm.load("run"), "the great dog sees the cat .")[0] > 1e9 + 35
    if config != "regress":
        assert "gives a number" in call_lm("export", "--model=run", "--output=o", status=2).stderr


@pytest.mark.parametrize(("config", "data"), [("multilabel", "tags.csv"), ("regress", "pairs.csv")])
def test_a_pretrained_encoder_is_tuned(config, data):
    tiny_models.write_model(Path("bert"), "bert")
    rows = (f"{text},{text[4:]},{n / 7}" for n, text in enumerate(made_up.sentences(40, 0)))
    write("pairs.csv", ["sentence1,sentence2,score", *rows])
    keys = {"init": "bert", "data.train": data, "train.steps": 2, "train.batch_size": 4}
    lm.train(lm.load_config(config, keys | {"optimizer.name": "sgd"}), "run")
    model = lm.load("run")
    assert np.isfinite(getattr(model.evaluate(data), next(iter(model.metrics))))
    assert model.paired == (config == "regress")


def noisy(name, rows, seed):
    """One row in 14 is rare. Its word makes that likelier, but never more likely than not."""
    rng, lines = random.Random(seed), ["text,label"]
    for row in range(rows):
        is_marked = rng.random() < 0.2
        label = "rare" if is_marked and rng.random() < 0.35 else "usual"
        lines.append(f"{'odd' if is_marked else 'plain'} {seed}x{row},{label}")
    return write(name, lines)


@pytest.mark.parametrize("config", ["classify", "classify:cbow"])
def test_a_rare_class_is_found_at_a_threshold_from_validation(config):
    keys = {"data.train": noisy("a.csv", 800, 0), "data.valid": noisy("b.csv", 400, 1)}
    keys |= {"data.context": 16, "train.steps": 60, "train.eval_every": 20}
    lm.train(lm.load_config(config, keys | {"optimizer.learning_rate": 0.01}), "run")
    model = lm.load("run")
    scores = model.evaluate(noisy("c.csv", 400, 2))
    assert scores.classes["rare"].recall > 0.7 and scores.f1 > scores.majority_f1 + 0.15
    lm.save(model, "saved")
    assert lm.load("saved").evaluate("c.csv").f1 == scores.f1
    if config != "classify":
        best = max(row.get("valid_f1", 0) for row in read_rows("run/metrics.jsonl"))
        assert model.evaluate("b.csv").f1 == pytest.approx(best)


@pytest.mark.data
def test_thinned_sst3_beats_the_majority():
    for part in ("train", "test"):
        lines = data_file(f"sst3/{part}.txt").read_text().splitlines()
        good, bad = ([x for x in lines if x.startswith(mark)] for mark in ("1 ", "-1 "))
        write(f"{part}.txt", good + random.Random(0).sample(bad, len(good) * 7 // 93))
    lm.train(lm.load_config("classify", {"data.train": "train.txt"}), "run")
    assert lm.load("run").evaluate("test.txt").f1 > 0.61


@pytest.mark.peer
def test_ridge_is_scikit_learns():
    linear_model = pytest.importorskip("sklearn.linear_model")
    from lm.classical.classifiers import fit_ridge

    rows = read_rated("stars.csv")
    model = fit_ridge(rows, characters=0, cost=0.5)
    x = model.features.matrix(rows.texts)[0].ngrams
    theirs = linear_model.Ridge(2.0).fit(x, rows.values).predict(x)
    np.testing.assert_allclose(model.logits(rows.texts)[:, 0], theirs, atol=0.05)
