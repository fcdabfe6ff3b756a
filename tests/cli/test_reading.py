"""`--encoding`, and runs that began before their encoding was recorded."""

import json
import random

import pytest

import lm
from lm.data import Corpus, encoded_as
from lm.errors import UserError
from support import call_lm

WORDS = ["děti", "čekají", "přijede", "vlak", "věří", "štěstí"]
LINES = [" ".join(random.Random(seed).choices(WORDS, k=5)) for seed in range(40)]
CZECH = "\n".join(LINES).encode("cp1250")
TRAIN = "train", "--config=text:ngram", "--config.tokenizer.kind=bytes", "--config.model.order=2"


def record(run):
    return json.loads((run / "config.json").read_text())


def test_a_named_encoding_serves_every_command_and_is_recorded(tmp_path):
    text = "\n".join(["plain words"] * 30 + ["ě"])
    (legacy := tmp_path / "legacy.txt").write_bytes(text.encode("cp1250"))
    (unicode := tmp_path / "unicode.txt").write_text(text)
    run = tmp_path / "run"
    train = *TRAIN, f"--config.data.train={legacy}", f"--workdir={run}"
    assert "--encoding" in call_lm(*train, status=2).stderr
    call_lm(*train, "--encoding=windows-1250")
    assert record(run)["config"]["data"]["encoding"] == "windows-1250"
    call_lm(*train)
    assert "has changed" in call_lm(*train, "--encoding=cp1252", status=2).stderr
    for command, flag in (("score", "--input"), ("eval", "--data")):
        use = command, f"--model={run}", "--json"
        named = call_lm(*use, f"{flag}={legacy}", "--encoding=cp1250").stdout
        assert named == call_lm(*use, f"{flag}={unicode}").stdout
    model = lm.load(run)
    with encoded_as("cp1250"):
        corpus = Corpus(legacy)
    scores = lm.evaluate(model, unicode)
    assert lm.evaluate(model, legacy, encoding="cp1250") == lm.evaluate(model, corpus) == scores


def test_a_detected_encoding_is_recorded(tmp_path):
    (tmp_path / "a.txt").write_bytes(CZECH)
    call_lm(*TRAIN, f"--config.data.train={tmp_path}/a.txt", f"--workdir={tmp_path}/run")
    assert record(tmp_path / "run")["config"]["data"]["encoding"] == "cp1250"


@pytest.mark.parametrize(
    ("name", "content", "as_it_was_read"),
    [
        ("a.txt", CZECH, CZECH.decode("cp1252")),
        ("a.csv", "\n".join(["Feedback", *LINES]).encode(), "\n".join(["text", *LINES])),
        (
            "a.csv",
            "\n".join(["Feedback", "Ok", "Text", *LINES]).encode(),
            "\n".join(["text", *LINES]),
        ),
    ],
    ids=["misread", "ambiguous", "rows lost"],
)
def test_a_run_of_the_first_release_keeps_its_rows(tmp_path, name, content, as_it_was_read):
    file, run = tmp_path / name, tmp_path / "run"
    settings = {"data.train": str(file), "tokenizer.kind": "bytes", "model.order": 2}
    file.write_text(as_it_was_read)
    lm.train(lm.load_config("text:ngram", settings), run)
    stored = record(run)
    del stored["config"]["data"]["encoding"], stored["config"]["data"]["former_reading"]
    (run / "config.json").write_text(json.dumps(stored))
    file.write_bytes(content + b"\nmore")
    with pytest.raises(UserError, match=r"has changed|header or the first row"):
        lm.train(lm.load_config("text:ngram", settings), run)
    file.write_bytes(content)
    for _ in range(2):  # The second start finds the reading recorded.
        assert lm.train(lm.load_config("text:ngram", settings), run).data.digests == stored["data"]


def test_a_sweep_records_a_named_encoding_and_an_old_one_keeps_its_own(tmp_path):
    (tmp_path / "a.txt").write_bytes(CZECH)
    sweep = "sweep", *TRAIN[1:3], f"--config.data.train={tmp_path}/a.txt", f"--workdir={tmp_path}/s"
    call_lm(*sweep, "--vary=model.order=1,2", "--seeds=1", "--encoding=cp1252")
    for file in [tmp_path / "s/sweep.json", *tmp_path.glob("s/runs/*/*/config.json")]:
        stored = json.loads(file.read_text())
        for entry in stored.get("variants", [stored]):  # As the first release stored it.
            assert entry["config"]["data"].pop("encoding") == "cp1252"
            del entry["config"]["data"]["former_reading"]
        file.write_text(json.dumps(stored))
    call_lm(*sweep, "--vary=model.order=1,2,3", "--seeds=2")
    runs = [record(run) for run in tmp_path.glob("s/runs/*/*")]
    assert len(runs) == 6 and len({run["data"]["train"] for run in runs}) == 1
