"""`lm runs`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lm
from lm import locks
from pages import write_run, write_sweep
from support import call_lm, files_of, made_up_prose


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_states_ranks_and_the_settings_that_differ():
    write_run(Path("runs/done"), [3.0, 2.0], optimizer={"rate": 1e-5})
    write_run(Path("runs/older/killed"), [4.0], steps=2, optimizer={"rate": 0.1})
    write_run(Path("runs/live"), [1.0], steps=2, optimizer={"rate": 0.1}, seed=1)
    (write_run(Path("runs/hurt"), [1.0]) / "config.json").write_text('{"first_steps"')
    Path("runs/older/killed/.lock").touch()
    with locks.hold("runs/live/.lock"):
        before = files_of(Path("runs"))
        lines = [line.split() for line in call_lm("runs").stdout.splitlines()]
        assert files_of(Path("runs")) == before
    assert lines[:5] == [
        ["Language", "modelling"],
        ["run", "state", "step", "valid_loss", "optimizer.rate", "seed"],
        ["live", "going", "1/2", "1.0000", "0.1", "1"],
        ["done", "finished", "2/2", "2.0000", "1e-05", "0"],
        ["older/killed", "stopped", "1/2", "4.0000", "0.1", "0"],
    ]
    assert lines[-1][:2] == ["hurt", "damaged"]


def test_a_lease_that_has_fallen_silent_is_a_stopped_run():
    lease = write_run(Path("run"), [1.0], steps=2) / ".lock"
    lease.write_text("owner 1")
    assert lm.runs("run")[0].state == "going"
    os.utime(lease, (0, 0))
    assert lm.runs("run")[0].state == "stopped"


def test_runs_are_ranked_by_the_figure_that_training_ended_with():
    Path("a.txt").write_text(made_up_prose(200))
    flags = "--config=text:ngram", "--config.data.train=a.txt", "--config.tokenizer.kind=bytes"
    ended = {}
    for order in (1, 4):
        own = f"--workdir=runs/{order}", f"--config.model.order={order}", "--json"
        ended[order] = json.loads(call_lm("train", *flags, *own).stdout)["bits_per_byte"]
    found = [(run.metric, run.value, run.settings) for run in lm.runs("runs")]
    assert found == [("bits_per_byte", ended[n], {"model.order": n}) for n in (4, 1)]


def test_a_sweeps_runs_are_listed_by_its_metric_with_no_jax():
    write_sweep(Path("sweep"), {"a": [2.0, "waiting"], "b": [1.0, "failed"]})
    words = ["runs", "sweep", "--json"]
    script = f"import sys, lm.cli.main as m; m._exit_status({words}); print('jax' in sys.modules)"
    *rows, has_jax = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    assert [(row["state"], row["value"]) for row in map(json.loads, rows)] == [
        *(("finished", 1.0), ("finished", 2.0), ("waiting", None), ("failed", None))
    ]
    assert has_jax == b"False"
