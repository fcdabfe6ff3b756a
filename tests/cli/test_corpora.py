"""What the commands make of repeated lines, of markers, and of their own outputs in a folder."""

import json
import random

import pytest

import lm
from lm.data import Corpus
from support import call_lm

_rng = random.Random(0)
LINES = [" ".join(f"w{_rng.randrange(60)}" for _ in range(8)) for _ in range(205)]


def write(path, lines, form="{}\n"):
    path.write_text("".join(map(form.format, lines)))
    return path


def train(data, workdir, **keys):
    keys = {"data.train": data, "data.split": "lines", "tokenizer.kind": "words"} | keys
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    done = call_lm("train", "--config=text:ngram", f"--workdir={workdir}", "--json", *flags)
    return json.loads(done.stdout)


def test_lines_that_are_given_twice_do_not_flatter(tmp_path):
    once = train(write(tmp_path / "once.txt", LINES), tmp_path / "once")
    twice = train(write(tmp_path / "twice.txt", LINES * 2), tmp_path / "twice")
    assert twice["perplexity"] > 0.9 * once["perplexity"] and twice["valid_overlap"] == 0


def test_a_run_from_before_keeps_its_rows_and_its_reading(tmp_path):
    data, run = write(tmp_path / "a.txt", LINES * 2, "<s> {} </s>\n"), tmp_path / "run"
    first = train(data, run, **{"data.group_copies": False, "data.markers": "text"})
    record = json.loads((run / "config.json").read_text())
    del record["config"]["data"]["group_copies"], record["config"]["data"]["markers"]
    del record["valid_overlap"]
    (run / "config.json").write_text(json.dumps(record))
    assert lm.evaluate(lm.load(run), data).tokens == len(LINES) * 2 * 11
    again = train(data, run)
    assert (again["perplexity"], again["valid_overlap"]) == (first["perplexity"], 1)


@pytest.mark.parametrize("kind", ["words", "bpe", "bytes"])
@pytest.mark.parametrize("form", ["<s> {} </s>\n", "{}\n<|endoftext|>\n"])
def test_markers_change_no_figure(tmp_path, kind, form):
    files = write(tmp_path / "plain.txt", LINES), write(tmp_path / "marked.txt", LINES, form)
    plain, marked = (train(f, tmp_path / f.stem, **{"tokenizer.kind": kind}) for f in files)
    assert marked["bits_per_byte"] == plain["bits_per_byte"]
    model = lm.load(tmp_path / "plain")
    assert lm.evaluate(model, files[1]).nll == lm.evaluate(model, files[0]).nll


def test_an_overlap_is_shown_with_the_figures(tmp_path):
    data = write(tmp_path / "train.txt", LINES[:165])
    valid = write(tmp_path / "valid.txt", LINES[155:195])
    assert train(data, tmp_path / "run", **{"data.valid": valid})["valid_overlap"] == 0.25
    data.chmod(0o600)
    lm.report(tmp_path / "run", page := tmp_path / "page.html")
    assert "25% overlaps the training data" in page.read_text()
    assert not page.stat().st_mode & 0o077  # It quotes the text.
    keys = {"train": data, "valid": valid, "split": "lines"}
    flags = [f"--config.data.{key}={value}" for key, value in keys.items()]
    flags += ["--vary=model.order=1,2", "--seeds=1", f"--workdir={tmp_path / 'sweep'}"]
    done = call_lm("sweep", "--config=text:ngram", "--json", *flags)
    assert "25% overlaps the training data" in " ".join(json.loads(done.stdout)["warnings"])


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_run_is_as_private_as_its_data(tmp_path, mode):
    (data := write(tmp_path / "train.txt", LINES)).chmod(mode)
    (run := tmp_path / "run").mkdir()
    run.chmod(0o755)
    train(data, run)
    assert run.stat().st_mode & 0o777 == mode | (mode & 0o444) >> 2


def test_a_folder_of_texts_leaves_out_what_lm_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LM_CACHE_DIR", "cache")
    (tmp_path / "runs").mkdir()
    mine = [write(tmp_path / "a.txt", LINES), write(tmp_path / "runs/notes.txt", LINES[:5])]
    first = train(".", "runs/one")
    lm.export("runs/one", "model.txt")
    lm.export("runs/one", "model.arpa.gz")
    lm.report("runs", "report.html", models=0)
    lm.load("runs/one").tokenizer.save("tokenizer")
    flags = "--config=text:ngram", "--config.data.train=.", "--vary=model.order=1", "--seeds=1"
    call_lm("sweep", *flags, "--workdir=sweep")
    (tmp_path / "words.txt").write_text("2 3\ncat 0.1 -0.2 3e-05\ndog 0 1 0.5\n")
    write(tmp_path / ".texts", ["cat", "dog"]).chmod(0o600)
    call_lm("search", "--model=words.txt", "--corpus=.texts", "--index=index")
    assert not (tmp_path / "index/1.documents.npy").stat().st_mode & 0o077
    assert Corpus(".").files == Corpus("**/*.txt").files == mine
    assert train(".", "runs/one")["perplexity"] == first["perplexity"]
    assert lm.evaluate(lm.load("runs/one"), ".").words == 210 * 9
