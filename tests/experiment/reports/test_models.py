"""What a page shows of each kind of model. The networks are the stored artefacts."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
import made_up
from lm.data import read_labelled
from lm.experiment.attention import attention_maps
from lm.training import Checkpoints
from lm.training.processes import run_lock
from pages import HOSTILE, Page, text_of
from support import ROOT, files_of


@pytest.fixture(scope="module")
def artefacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artefacts")
    shutil.unpack_archive(max((ROOT / "tests/frozen/artefacts").glob("*.tar.xz")), folder)
    return folder


@pytest.fixture
def page(artefacts, tmp_path, monkeypatch):
    monkeypatch.chdir(artefacts)
    return lambda *directories, **settings: Page(tmp_path / "page.html", directories, **settings)


def figures(shown):
    return {text_of(name): text_of(value) for name, value in shown.all("tiles")[0]}


def hints(element, tag):
    return [float(e.get("title").split()[0]) for e in element.iter(tag) if e.get("title")]


def train(workdir, config, data, **keys):
    overrides = {"data.train": str(data)} | {k.replace("__", "."): v for k, v in keys.items()}
    return lm.train(lm.load_config(config, overrides), workdir)


def test_a_counted_model_has_no_curves_and_its_surprisal_adds_up(tmp_path, page):
    text = "猫 sees <b>the</b> אור.\n" * 3
    (tmp_path / "valid.txt").write_text(text * 5, "utf-8")
    keys = {"data__valid": str(tmp_path / "valid.txt"), "tokenizer__kind": "bytes"}
    train(tmp_path / "run", "text:ngram", "book.txt", model__order=2, **keys)
    shown, model = page(tmp_path / "run"), lm.load(tmp_path / "run")
    assert (shown.titles, shown.texts("note")) == (["Samples", "Surprisal", "Reliability"], [])
    scores = lm.evaluate(model, tmp_path / "valid.txt")
    assert shown.headline == f"Fitted. In validation: bits per byte {scores.bits_per_byte:#.4g}."
    [passage] = shown.all("text", shown.panel("Surprisal"))
    assert "".join(passage.itertext()).strip() == (text * 5).strip()
    assert sum(hints(passage, "span")) == pytest.approx(scores.nll / math.log(2), rel=0.01)
    assert text_of(shown.panel("Samples").find(".//blockquote")) == " ".join(
        lm.generate(model, temperature=0.8, max_tokens=100).split()
    )


def test_a_classifier_that_was_refitted_is_judged_from_before(tmp_path, page):
    from sklearn.metrics import confusion_matrix

    rng, labels = np.random.default_rng(0), HOSTILE[:2]
    texts = [f"{text} {HOSTILE[2]} w{n}" for n, text in enumerate(made_up.sentences(120, 0))]
    rows = [json.dumps({"text": text, "label": str(rng.choice(labels))}) for text in texts]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    train(tmp_path / "refit", "classify:perceptron", data, problem__refit=True)
    train(tmp_path / "plain", "classify:perceptron", data)
    valid, honest = read_labelled(data).hold_out()[1], lm.load(tmp_path / "plain")
    answers = honest.predict(valid.texts)
    expected = confusion_matrix(valid.labels, [a.label for a in answers], labels=honest.labels)
    assert lm.load(tmp_path / "refit").evaluate(valid).confusion != expected.tolist()
    shown = page(tmp_path / "refit")
    counts = [[int(cell or 0) for cell in row[1:]] for row in shown.table("Confusion matrix")[1:]]
    assert counts == expected.tolist()
    wrong = [
        (-answer.probabilities[answer.label], [text, label, answer.label])
        for text, label, answer in zip(valid.texts, valid.labels, answers, strict=True)
        if answer.label != label
    ]
    worst = [row for _, row in sorted(wrong, key=lambda pair: pair[0])]
    assert [row[:3] for row in shown.table("Worst errors")[1:]] == worst != []


@pytest.mark.parametrize("fate", ["cannot be read", "has changed", "is in a bucket"])
def test_without_its_data_a_run_shows_the_rest(artefacts, tmp_path, page, monkeypatch, fate):
    run = shutil.copytree(artefacts / "ngram-words", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    if fate == "has changed":
        Path("book.txt").write_text("a private line\n" * 50)
    elif fate == "is in a bucket":
        record = json.loads((run / "config.json").read_text())
        record["config"]["data"]["train"] = "nowhere://bucket/book.txt"
        (run / "config.json").write_text(json.dumps(record))
    shown = page(run)
    [note] = shown.texts("note")
    assert fate in note and "private" not in shown.text
    assert shown.titles == ["Samples"]


def test_a_sweep_loads_its_best_and_its_baseline_and_names_what_is_left_out(page):
    shown = page("sweep", "rules", models=2)
    headings = [text_of(look.find("h2")) for look in shown.all("look")]
    assert [re.search(r"\d, seed 0", heading)[0][0] for heading in headings] == ["2", "1"]
    assert shown.texts("note")[-1].startswith("Not loaded: rules.")


def test_a_transformer(page):
    shown = page("llama")
    assert shown.texts("note") == []
    looks = ["Samples", "Surprisal", "Reliability", "Embeddings", "Attention, layer 0"]
    assert shown.titles[-5:] == looks
    text = "".join(shown.table(looks[-1])[0][2:]).replace("\u2581", " ")
    expected = attention_maps("llama", text)[0].weights.mean(0)
    np.testing.assert_allclose(hints(shown.panel(looks[-1]), "td"), expected.ravel(), atol=0.0051)


@pytest.mark.parametrize(
    ("run", "titles"),
    [
        ("translator", ["Translations", "Cross-attention, layer 0"]),
        ("masked", ["Filled gaps", "Embeddings", "Attention, layer 0"]),
        ("contrast", ["Sentence vectors", "Attention, layer 0"]),
        ("lora", ["Responses", "Embeddings", "Attention, layer 0"]),
    ],
)
def test_other_networks_show_what_fits_them(page, run, titles):
    shown = page(run)
    assert (shown.titles[-len(titles) :], shown.texts("note")) == (titles, [])
    if run == "translator":
        assert all(made_up.german(row[2]) == row[0] for row in shown.table("Translations")[1:])


def test_a_tagger_confuses_words_as_often_as_it_is_wrong(page):
    shown = page("tagger")
    counts = np.array([[int(c or 0) for c in r[1:]] for r in shown.table("Confusion matrix")[1:]])
    assert f"{counts.trace() / counts.sum():.4f}" == figures(shown)["accuracy"]
    for text, tag, predicted, _ in shown.table("Worst errors")[1:]:
        assert predicted != tag == made_up.TAGS[len(text.partition("[")[0].split())]


def test_a_run_that_is_going_may_prune_the_checkpoint_being_read(
    tmp_path, page, monkeypatch, caplog
):
    run, read = shutil.copytree("word2vec", tmp_path / "run"), Checkpoints.params
    [step] = Checkpoints(run).steps()

    def pruned_meanwhile(self, asked):
        if asked == step:
            (self.directory / str(step)).rename(self.directory / str(step + 1))
        return read(self, asked)

    monkeypatch.setattr(Checkpoints, "params", pruned_meanwhile)
    with run_lock(run):
        monkeypatch.setattr("filelock.FileLock.acquire", None)
        shown = page(run)
        assert (shown.titles[-2:], shown.texts("note")) == (["Nearest words", "Embeddings"], [])
        assert "damaged" not in caplog.text
        (run / f"checkpoints/{step + 1}.pending").touch()
        before, shown = files_of(run), page(run)
        assert "no checkpoint yet" in shown.texts("note")[0] and "Training loss" in shown.titles
        assert files_of(run) == before


@pytest.mark.parametrize("part", ["model", "problem"])
def test_a_runs_own_code_is_run_only_if_it_is_trusted(tmp_path, page, part):
    run, proof = shutil.copytree("word2vec", tmp_path / "run"), tmp_path / "ran"
    record = json.loads((run / "config.json").read_text())
    package, _, name = record["config"][part]["call"].rpartition(".")
    record["config"][part]["call"] = f"own.py:{name}"
    (run / "config.json").write_text(json.dumps(record))
    (run / "code").mkdir(exist_ok=True)
    (run / "code/own.py").write_text(
        f"from {package} import {name}\nopen({str(proof)!r}, 'w').close()"
    )
    shown = page(run)
    assert "--trust_code" in shown.texts("note")[0] and "Training loss" in shown.titles
    assert not proof.exists()
    shown = page(run, trust_code=True)
    assert proof.exists() and "Nearest words" in shown.titles and not shown.texts("note")


def test_a_teacher_is_never_opened(tmp_path, page):
    run = shutil.copytree("linear", tmp_path / "run")
    record = json.loads((run / "config.json").read_text())
    record["config"]["distil"] |= {"teacher": "a-teacher-that-is-gone", "trust_code": True}
    (run / "config.json").write_text(json.dumps(record))
    shown = page(run)
    assert "Confusion matrix" in shown.titles and not shown.texts("note")
