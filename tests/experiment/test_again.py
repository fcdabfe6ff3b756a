"""`lm train --config=RUN`, and what a run records of where it came from."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

import lm
from lm.errors import UserError
from lm.storage import read_rows
from lm.training.manifest import CheckpointFiles
from pages import Page
from support import ROOT, call_lm, made_up_prose, train_flags

MIXER = """
import pathlib
import lm.layers
pathlib.Path("ran").touch()
class Mine(lm.layers.Attention):
    pass
"""


def stored(run):
    return json.loads(Path(run, "config.json").read_text())["config"]


def sums(run):
    """The checksum of each array at the last step."""
    files = CheckpointFiles(run)
    return files.manifest(files.steps()[-1])["arrays"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("project", "far/away"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    for seed, name in enumerate(("a.txt", "b.txt")):
        Path(name).write_text(made_up_prose(200, seed))
    return tmp_path / "project"


def test_the_same_bits_from_elsewhere_with_the_stored_code_and_a_mixture(project, monkeypatch):
    Path("mine.py").write_text(MIXER)
    keys = {"data__mix": "a.txt=3,b.txt=1", "model__mixer": "mine.py:Mine", "train__steps": 3}
    call_lm("train", *train_flags("runs/first", "", **keys))
    Path("mine.py").write_text("raise SystemExit")
    monkeypatch.chdir(project.parent / "far/away")
    first = project / "runs/first"
    assert "--trust_code" in call_lm("train", f"--config={first}", status=2).stderr
    assert not list(Path().iterdir())
    assert "may differ" not in call_lm("train", f"--config={first}", "--trust_code").stderr
    assert sums("runs/first-again") == sums(first)
    assert Path("runs/first-again/code/mine.py").read_text() == MIXER


@pytest.fixture
def counted(project):
    keys = {"data.train": "a.txt", "tokenizer.kind": "words", "model.order": 2}
    lm.train(lm.load_config("text:ngram", keys), "runs/counted")
    return project / "runs/counted"


def test_flags_go_on_top_and_changed_data_is_refused_unless_it_is_named(counted):
    lm.train(lm.load_config(counted), "same")
    assert stored("same") == stored(counted)
    call_lm("train", "--config=same", "--workdir=other", "--config.model.order=3")
    assert stored("other") == stored(counted) | {"model": stored(counted)["model"] | {"order": 3}}
    Path("a.txt").write_text(made_up_prose(200, 9))
    with pytest.raises(UserError, match="train data is not what"):
        lm.train(lm.load_config(counted, {"model.order": 3}), "changed")
    assert not Path("changed").exists()
    lm.train(lm.load_config(counted, {"data.train": "a.txt"}), "changed")


def test_with_a_flag_what_the_data_settled_is_open_again(counted):
    Path("rows.jsonl").write_text("".join(f'{{"text": "row {n} here"}}\n' for n in range(99)))
    lm.train(lm.load_config(counted, {"data.train": "rows.jsonl"}), "rows")
    assert (stored(counted)["data"]["split"], stored("rows")["data"]["split"]) == ("file", "lines")


@pytest.mark.parametrize("moved", ["nothing", "project", "run"])
def test_a_report_finds_the_data_from_anywhere(project, counted, monkeypatch, moved):
    monkeypatch.chdir(project.parent / "far/away")
    Path("a.txt").write_text("another file of that name\n" * 99)
    if moved == "project":
        counted = project.rename(project.with_name("renamed")) / "runs/counted"
    elif moved == "run":
        counted = Path(shutil.move(counted, project.parent / "far"))
    shown = Page(Path("page.html"), counted)
    assert "bits per byte" in shown.headline and not shown.texts("note")


def test_a_run_records_the_version_and_the_commit(counted):
    [start] = read_rows(counted / "provenance.jsonl")
    assert start["versions"]["lm"] == lm.__version__
    if (ROOT / ".git").exists() and Path(lm.__file__).is_relative_to(ROOT / "lm"):
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert start["commit"].removesuffix("-dirty") == head.strip()


def test_a_run_of_the_release_trains_again_from_elsewhere(project):
    with tarfile.open(ROOT / "tests/frozen/artefacts/0.1.0.tar.xz") as archive:
        archive.extractall(release := project.parent / "release", filter="data")
    for name in ("ngram-words", "linear"):
        lm.train(lm.load_config(release / name), name)
        [then], [now] = (read_rows(run / name / "metrics.jsonl") for run in (release, project))
        assert now["valid_loss"] == pytest.approx(then["valid_loss"], rel=1e-5)


def test_what_is_no_run_is_refused(counted):
    lm.save(lm.load(counted), "saved")
    for name, cause in {
        "runs": "not a run",
        "no/such": "not a run",
        "saved": "saved model",
    }.items():
        assert cause in call_lm("train", f"--config={name}", status=2).stderr
