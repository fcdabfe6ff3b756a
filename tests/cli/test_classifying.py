import csv
import dataclasses
import json
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
from tiny_models import write_model

import lm
from lm.data import Labelled
from lm.errors import UserError
from lm.problem.protocol import Start
from lm.saved.loading import open_stored
from support import LM, call_lm, data_file, made_up_prose, planned_from, resolved

CUES = {"bad": "awful dull poor", "fine": "okay fair plain", "good": "great lovely superb"}


def reviews(size, seed):
    rng = random.Random(seed)
    labels = sorted(rng.choices(list(CUES), k=size))
    lines = made_up_prose(size, seed).splitlines()
    return [
        (f"{line} {rng.choice(CUES[y].split())}", y) for line, y in zip(lines, labels, strict=True)
    ]


def save(path, rows, header=("Opinion", "Mood")):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("classifying")
    save(home / "train.csv", reviews(150, 0))
    save(home / "test.csv", reviews(30, 1))
    return home


def train(home, name, workdir=None, status=0, **overrides):
    keys = {"data.train": home / "train.csv"} | {
        k.replace("__", "."): v for k, v in overrides.items()
    }
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    workdir = workdir or home / (name or "plain")
    config = f"--config=classify:{name}".rstrip(":")
    done = call_lm("train", config, f"--workdir={workdir}", *flags, "--json", status=status)
    return done.stderr if status else workdir


def result(*arguments):
    return json.loads(call_lm(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def plain(home):
    return train(home, "")


@pytest.fixture(scope="module")
def network(home):
    return train(home, "cbow", train__steps=60, optimizer__learning_rate=0.02, data__context=16)


@pytest.mark.parametrize("name", ["rules", "perceptron", "linear", "generative"])
def test_each_fitted_model_learns_a_sorted_spreadsheet(home, name):
    scores = result("eval", f"--model={train(home, name)}", f"--data={home}/test.csv")
    assert scores["accuracy"] >= 0.9 and scores["examples"] == 30 and scores["ece"] < 0.2


@pytest.mark.parametrize("name", ["deep_cbow", "cnn", "lstm", "transformer"])
def test_each_network_can_be_built(home, name):
    config = lm.load_config(f"classify:{name}", {"data.train": str(home / "train.csv")})
    config, plan = resolved(config, home / "unused")
    assert config.train.steps == 30 * len(plan.batches)  # Few rows get the most epochs.


def test_plain_classify_refits_but_reports_held_out_scores(tmp_path):
    rng = random.Random(0)
    noise = [(f"{i} w", rng.choice("ab")) for i in range(200)]
    path = save(tmp_path / "train.csv", noise)
    flags = "train", "--config=classify", f"--config.data.train={path}"
    summary = result(*flags, f"--workdir={tmp_path}/all")
    assert summary["examples"] == 20 and summary["accuracy"] < 0.8
    assert len(lm.load(tmp_path / "all").model.features.vocabulary) == 201
    valid = save(tmp_path / "valid.csv", [("new", "a"), ("words", "b"), ("here", "b")])
    result(*flags, f"--config.data.valid={valid}", f"--workdir={tmp_path}/given")
    assert "new" not in lm.load(tmp_path / "given").model.features.vocabulary


def test_eval_reports_unseen_labels_and_rows_with_none(plain, tmp_path):
    rows = [("great", " GOOD"), ("awful", "good"), ("okay", "odd"), ("dull", "")]
    flags = "eval", f"--model={plain}", f"--data={save(tmp_path / 'a.csv', rows)}"
    scores, done = result(*flags), call_lm(*flags)
    assert (scores["examples"], scores["unlabelled"], scores["unseen"]) == (3, 1, {"odd": 1})
    assert scores["accuracy"] == pytest.approx(1 / 3)
    assert scores["parameters"] == lm.load(plain).parameters
    assert "'odd'" in done.stderr and "line 5" in done.stderr
    assert ["good", "1", "0", "1", "0"] in [line.split() for line in done.stdout.splitlines()]


def test_predict_gives_a_row_for_each_input(plain):
    flags = "predict", f"--model={plain}", "--input=-"
    text = "a superb ship\n\n\x1b[2Jdull\n"
    rows = list(map(json.loads, call_lm(*flags, "--json", input=text).stdout.splitlines()))
    assert [rows[0]["label"], rows[2]["label"], len(rows)] == ["good", "bad", 3]
    assert sum(rows[1]["probabilities"].values()) == pytest.approx(1)
    assert next(iter(rows[0]["words"])) == "superb"
    shown = call_lm(*flags, input=text).stdout
    assert [line.split("\t")[0] for line in shown.splitlines()] == [row["label"] for row in rows]


def test_predict_writes_a_safe_spreadsheet_and_overwrites_none(plain, tmp_path):
    path = save(tmp_path / "a.csv", [("1", "=great()"), ("2", "")], ("predicted", "opinion"))
    flags = "predict", f"--model={plain}", f"--input={path}", f"--output={tmp_path}/b.csv"
    call_lm(*flags)
    first, second = csv.DictReader((tmp_path / "b.csv").read_text("utf-8-sig").splitlines())
    assert (first["opinion"], first["predicted (new)"]) == ("'=great()", "good")
    assert second["predicted"] == "2" and float(first["p(good)"]) > 0.5
    assert "already exists" in call_lm(*flags, status=2).stderr


def test_edited_lists_take_effect_and_are_never_lost(home, tmp_path):
    run = train(home, "rules", tmp_path / "run")
    lists = run / "checkpoints/fitted/rules.txt"
    lists.write_text(mine := "good: zesty\nbad: soggy\n")
    assert [p.label for p in lm.load(run).predict(["soggy", "awful"])] == ["bad", "fine"]
    train(home, "rules", run)
    assert lists.read_text() == mine


def test_compare(home, plain, tmp_path):
    weak = train(home, "rules", tmp_path / "weak", model__lists="good: great")
    first, second = result("compare", weak, plain, f"--data={home}/test.csv")["models"]
    assert (first["model"], second["verdict"]) == (str(plain), "worse")
    low, high = second["difference_interval"]
    assert low < second["accuracy"] - first["accuracy"] < high < 0


def test_a_linear_model_is_used_without_jax(plain):
    code = f"import lm, sys; lm.load({str(plain)!r}).predict('a'); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_network_learns_and_reads_a_long_text_to_its_end(home, network):
    model = lm.load(network)
    assert model.evaluate(home / "test.csv").accuracy >= 0.9
    filler = "the " * 40
    answers = model.predict([filler + "superb " * 14, filler + "awful " * 14])
    assert [(answer.label, answer.words) for answer in answers] == [("good", None), ("bad", None)]


def first_params(path, init):
    config = lm.load_config("classify", {"data.train": str(path), "init": str(init)})
    origin = open_stored(init)
    start = Start(origin.tokenizer, origin.facts, origin)
    return planned_from(config, start).params


def test_init_keeps_the_head_only_for_the_same_labels(home, network, tmp_path):
    other = save(tmp_path / "a.csv", [(text, y + "ish") for text, y in reviews(30, 2)])
    kept, fresh = first_params(home / "test.csv", network), first_params(other, network)
    assert "output" in kept["head"] and "output" not in fresh["head"]
    np.testing.assert_array_equal(fresh["body"]["embedding"], kept["body"]["embedding"])


def test_plain_classify_starts_from_a_language_model(home, tmp_path):
    write_model(tmp_path, "gpt2")
    params = first_params(home / "test.csv", tmp_path)
    assert params.keys() == {"body"}
    table = open_stored(tmp_path).params["embedding"]
    np.testing.assert_array_equal(params["body"]["embedding"], table)


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "first"), ("gpt2", "last"), ("bert_classifier", "first")]
)
def test_an_imported_model_gets_the_settings_for_fine_tuning(tmp_path, family, pooling):
    write_model(tmp_path, family)
    config = lm.load_config("classify", {"init": str(tmp_path)})
    assert (config.head.pooling, config.data.context) == (pooling, 40)
    assert config.optimizer.learning_rate == 1e-4


def test_an_imported_classifier_is_used_as_it_is(tmp_path):
    write_model(tmp_path, "bert_classifier")
    model = lm.load(tmp_path)
    short, long = model.predict(["a b", "a b " * 30])
    assert list(short.probabilities) == ["O", "B-PER", "I-PER"]
    assert model.evaluate(Labelled(["a b", "a b " * 30], [short.label, long.label])).accuracy == 1


def test_numbered_labels_need_names_unless_an_imported_model_declares_them(network, tmp_path):
    path = save(tmp_path / "a.csv", [("great", 0), ("awful", 2), ("okay", 1)], ("text", "label"))
    flags = "eval", f"--model={network}", f"--data={path}"
    assert "--relabel=0=LABEL,1=LABEL,2=LABEL" in call_lm(*flags, status=2).stderr
    assert result(*flags, "--relabel=0=good,1=fine,2=bad")["classes"].keys() == CUES.keys()
    model = lm.load(write_model(tmp_path / "theirs", "bert_classifier"))
    assert model.read(path).labels == ["O", "I-PER", "B-PER"]
    lm.export(model, tmp_path / "same")
    assert lm.load(tmp_path / "same").read(path).labels == ["O", "I-PER", "B-PER"]
    lm.export(dataclasses.replace(model, numbered=False), tmp_path / "ours")
    with pytest.raises(UserError, match="Say which is which"):
        lm.load(tmp_path / "ours").read(path)


def test_a_run_keeps_its_word_on_labels(tmp_path):
    rows = [(f"{text} {y}", {"good": "mW", "bad": "MW"}.get(y, "NA")) for text, y in reviews(40, 0)]
    path = save(tmp_path / "train.csv", rows)
    assert "problem.relabel" in train(tmp_path, "linear", status=2)
    model = lm.load(train(tmp_path, "linear", problem__relabel="NA=,exact"))
    scores = model.evaluate(path)
    assert model.labels == ["MW", "mW"] and scores.accuracy == 1
    assert scores.unlabelled == sum(y == "NA" for _, y in rows)


def entailments(size, seed):
    """Neither text says anything of the label by itself."""
    rng, things = random.Random(seed), ["cat", "dog", "owl", "ship", "lamp"]
    pairs = [rng.sample(things, 2) if i % 2 else [rng.choice(things)] * 2 for i in range(size)]
    return [
        (f"a {a} no. {i}", f"some {b}", "yes" if a == b else "no") for i, (a, b) in enumerate(pairs)
    ]


def test_a_linear_model_compares_the_texts_of_a_pair(tmp_path):
    save(tmp_path / "train.csv", entailments(80, 0), ("premise", "hypothesis", "label"))
    test = save(tmp_path / "test.csv", entailments(60, 1), ("sentence1", "sentence2", "label"))
    run, blind = train(tmp_path, "linear"), train(tmp_path, "generative")
    best, other = result("compare", blind, run, f"--data={test}")["models"]
    assert (best["model"], best["accuracy"], other["verdict"]) == (str(run), 1, "worse")
    lines = "a cat is here\tsome cat\nan owl is here\tsome dog\n"
    shown = call_lm("predict", f"--model={run}", "--input=-", input=lines).stdout
    assert [line.split("\t")[0] for line in shown.splitlines()] == ["yes", "no"]
    model = lm.load(run)
    assert [p.label for p in model.predict([("a cat", "some cat"), ("a cat", "some owl")])] == [
        "yes",
        "no",
    ]
    assert model.predict(("a cat", "some cat"))[0].label == "yes"
    with pytest.raises(UserError, match="labels pairs of texts"):
        model.predict(["a cat"])


def test_a_new_network_tells_the_texts_of_a_pair_apart(plain, tmp_path):
    rows = [(f"{a} {i}", f"{b} {i}", a) for i in range(40) for a, b in ("xy", "yx")]
    path = save(tmp_path / "train.csv", rows, ("text", "text_pair", "label"))
    steps = {"train__steps": 40, "optimizer__learning_rate": 0.03, "data__context": 8}
    # With no layers and no positions, only the marks of the two texts give their order.
    run = train(tmp_path, "cbow", head__pooling="max", model__word_dropout=0, **steps)
    assert lm.load(run).evaluate(path).accuracy > 0.9
    with pytest.raises(UserError, match="labels single texts"):
        lm.load(plain).predict([("a", "b")])


@pytest.mark.peer
def test_an_imported_model_reads_a_pair_as_transformers_does(tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    lm.export(write_model(tmp_path / "tiny", "bert_classifier"), folder := tmp_path / "out")
    model, tokenizer = lm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = [("a b", "c d e"), ("a " * 50, "b"), ("a " * 30, "b " * 31), ("a " * 31, "b " * 30)]
    batch = tokenizer(
        *map(list, zip(*pairs, strict=True)), truncation=True, padding=True, return_tensors="pt"
    )
    assert batch["token_type_ids"].any(1).all()
    with torch.no_grad():
        expected = theirs(**batch).logits.log_softmax(1)
    np.testing.assert_allclose(model.with_too_long("cut").logprobs(pairs), expected, atol=1e-4)


@pytest.mark.parametrize("command", ["predict", "embed"])
def test_each_file_of_a_folder_is_named(network, tmp_path, command):
    for name in ("awful", "superb"):
        (tmp_path / f"{name}.txt").write_text(f"the {name} ship\n")
    flags = command, f"--model={network}", f"--input={tmp_path}"
    rows = map(json.loads, call_lm(*flags, "--json").stdout.splitlines())
    shown = [line.split("\t")[0] for line in call_lm(*flags).stdout.splitlines()]
    assert [row["file"] for row in rows] == shown == list(map(str, sorted(tmp_path.iterdir())))


def test_predict_answers_a_pipe_line_by_line(plain):
    command = [*LM, "predict", f"--model={plain}", "--input=-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lm_:
        watchdog = threading.Timer(120, lm_.kill)
        watchdog.start()
        for text, label in [("a superb ship", "good"), ("an awful one", "bad")]:
            print(text, file=lm_.stdin, flush=True)
            assert lm_.stdout.readline().startswith(label)
        watchdog.cancel()
    assert lm_.returncode == 0


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("svm", {}, "Unknown variant"),
        ("linear", {"model__loss": "huber"}, "Unknown loss"),
        ("linear", {"model__words": 0, "model__characters": 0}, "model.characters"),
        ("linear", {"vectors": "a.vec"}, "new network"),
        ("rules", {"model__lists": "missing.txt"}, "Cannot read"),
        ("cbow", {"head__pooling": "median"}, "Unknown pooling"),
        ("cbow", {"data__context": 2}, "at least 3"),
        ("", {"data__label_field": "opinion"}, "label_field names the labels"),
    ],
)
def test_a_bad_setting_writes_nothing(home, tmp_path, name, overrides, message):
    assert message in train(home, name, tmp_path / "run", status=2, **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.data
@pytest.mark.parametrize(("name", "least"), [("", 0.67), ("perceptron", 0.60)])
def test_sst3(tmp_path, name, least):
    run = train(tmp_path, name, data__train=data_file("sst3/train.txt"))
    assert lm.load(run).evaluate(data_file("sst3/test.txt")).accuracy >= least
