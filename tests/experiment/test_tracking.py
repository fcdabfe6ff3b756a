"""Weights & Biases: the real client offline, and stand-ins that fail or hang."""

import json
import struct

import pytest

import toy
from lm.training import read_rows, tracking
from support import call_lm, made_up_prose, train_flags

CONFIG = {"wandb": {"project": "test", "name": ""}, "train": {"steps": 10}}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(tracking, "LAST_WAIT", 300.0)  # The machine may be busy.


def records(file):
    """Those of a `.wandb` file, which is a LevelDB log: frames in blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_a_resumed_run_continues_its_record_and_only_when_asked(tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "book.txt").write_text(made_up_prose(200))
    run = tmp_path / "run"
    for steps, project in [(4, "test"), (7, "test"), (9, None)]:
        asked = {"wandb__project": project} if project else {}
        call_lm("train", *train_flags(run, tmp_path / "book.txt", train__steps=steps, **asked))
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    found = [record for file in files for record in records(file)]
    starts = {(r.run.run_id, r.run.project) for r in found if r.HasField("run")}
    assert len(files) == 2 and starts == {
        (json.loads((run / "wandb.json").read_text())["id"], "test")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in found
        if r.HasField("history")
    ]
    logged = [(row["step"], row["loss"]) for row in read_rows(run / "metrics.jsonl")[:7]]
    assert [(row["_step"], row["loss"]) for row in rows] == logged


@pytest.mark.parametrize(
    ("client", "message"),
    [("raise OSError('no network')", "no network"), ("import time; time.sleep(600)", "not finish")],
)
def test_a_client_that_fails_or_hangs_stops_nothing(
    tmp_path, monkeypatch, capfd, caplog, client, message
):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "sleep" in client:
        monkeypatch.setattr(tracking, "LAST_WAIT", 0.1)
    with tracking.tracked(CONFIG, tmp_path / "run") as hook:
        hook({"step": 0, "more than a pipe holds": "x" * 2**20})
        assert toy.fit(tmp_path / "run", 10, hooks=[hook]).step == 10
    assert message in capfd.readouterr().err + caplog.text
