"""The harness of `make bench`. CI runs the benchmarks themselves, in their tiny mode."""

import importlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from support import ROOT, user_environment


@pytest.fixture
def sides(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("sides")


def test_a_row_has_each_sides_own_memory_and_the_median_ratio(sides):
    program = importlib.import_module("commands").program
    large = sides.Side(program, sys.executable, "-c", "b'x' * 300_000_000")
    small = sides.Side(program, sys.executable, "-c", "print(7)", warm_up=False)
    with large, small:
        sides.take_turns([large, small], 1)
    assert small.result.stdout == "7\n"
    large.seconds, small.seconds = [1.0, 2.0, 1.0], [3.0, 2.0, 9.0]
    row = sides.compare("work", "peer", 1.0, large, small)
    assert (row.ratio, row.ratio_range, row.rounds) == (3.0, (1.0, 9.0), 3)
    assert row.ours.peak_megabytes > 300 > 100 > row.theirs.peak_megabytes
    assert row.theirs.compile_seconds is None


def test_a_missing_peer_is_named():
    command = [sys.executable, ROOT / "benchmarks/run.py", "ngram", "--json"]
    done = subprocess.run(command, capture_output=True, env=user_environment(PATH=""))
    result = json.loads(done.stdout)
    assert done.returncode == 1 and result["rows"] == []
    assert "lmplz is not on PATH" in result["failures"]["ngram"]


def test_the_acceptance_run_needs_a_gpu():
    command = [sys.executable, ROOT / "benchmarks/gpu.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=user_environment())
    assert done.returncode == 2
    assert "jax finds no GPU" in done.stderr


def test_the_acceptance_run_fails_if_a_part_does_and_reports_the_others(sides, monkeypatch, capsys):
    gpu = importlib.import_module("gpu")

    def kernels(arguments):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(gpu, "kernels", kernels)
    monkeypatch.setattr(gpu, "speed", lambda arguments: {"met": {"ratio": True}})
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny", "kernels", "speed"])
    with mock.patch.dict(os.environ):
        assert gpu.main() == 1
    result = json.loads(capsys.readouterr().out)
    assert result["met"] == {"kernels": False, "speed": True}
    assert "no such instruction" in result["kernels"]["error"]
