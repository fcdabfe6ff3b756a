import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import toy
from lm.training import Checkpoints
from support import LM, ROOT


@pytest.fixture(scope="module")
def steps(full):
    return 300 if full else 120  # Each step waits for the other process several times.


def assert_close(workdir, expected):
    found, wanted = toy.metrics(workdir), toy.metrics(expected)
    assert [row["step"] for row in found] == [row["step"] for row in wanted]
    for key in ("loss", "valid_loss"):
        pair = [[row[key] for row in rows if key in row] for rows in (found, wanted)]
        np.testing.assert_allclose(*pair, rtol=1e-5)


def test_sigterm_to_one_of_two_stops_both_and_the_run_moves_to_one_and_back(
    runs, unbroken, tmp_path
):
    pair = runs.start_pair(tmp_path, mesh__data=1, mesh__fsdp=2)
    runs.wait_for_step(pair[0], tmp_path, 20)
    pair[1].terminate()
    runs.finish(*pair, status=75)
    stopped = Checkpoints(tmp_path).steps()[-1]
    assert stopped == toy.metrics(tmp_path)[-1]["step"] < runs.steps

    alone = runs.start(tmp_path)
    runs.wait_for_step(alone, tmp_path, stopped + 20)
    alone.terminate()
    assert f"Resuming from step {stopped} " in runs.finish(alone, status=75)

    # Both processes must notice the damage, though it may lie in the shards of one.
    toy.array_file(tmp_path / f"checkpoints/{Checkpoints(tmp_path).steps()[-1]}").unlink()
    assert "damaged" in runs.finish(*runs.start_pair(tmp_path))
    assert_close(tmp_path, unbroken)


PAIR = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/training"]
from lm.training import MeshShape, processes
processes.join(sys.argv[2], 2, int(sys.argv[3]))
import test_rollout, toy
for stop_at in (12, None):
    toy.fit(sys.argv[4] + "/frozen", stop_at=stop_at, trainable="bias".__eq__, mesh=MeshShape(1, 2))
    test_rollout.fit(sys.argv[4] + "/rollout", stop_at=stop_at)
processes.leave()
"""


def test_two_processes_share_frozen_weights_and_a_rollout(runs, tmp_path):
    command = sys.executable, "-c", PAIR, ROOT / "tests", f"127.0.0.1:{runs.free_port()}"
    runs.finish(*(runs.spawn([*command, process, tmp_path]) for process in range(2)))
    alone = toy.fit(tmp_path / "alone", trainable="bias".__eq__).state.params
    for name, x in Checkpoints(tmp_path / "frozen").params(40).items():
        np.testing.assert_allclose(x, alone[name], atol=1e-5)
    assert len(list(tmp_path.glob("frozen/checkpoints/frozen-*"))) == 1
    rewards = [row["reward"] for row in toy.metrics(tmp_path / "rollout")]
    assert len(rewards) == 40 and rewards[0] < 0.4 and rewards[-1] > 0.9


def test_the_launcher_finishes_a_run_whose_worker_is_killed(runs, unbroken, tmp_path):
    launcher = runs.spawn([*LM, "launch", "local", "--processes=2", *runs.flags(tmp_path)])
    runs.wait_for_step(launcher, tmp_path, runs.steps // 2)
    tasks = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    os.kill(max(int(pid) for task in tasks for pid in task.read_text().split()), signal.SIGKILL)
    assert launcher.wait(300) == 0, launcher.log.read_text()
    assert len((tmp_path / "provenance.jsonl").read_text().splitlines()) == 2
    assert_close(tmp_path, unbroken)


def test_one_death_ends_the_other_within_seconds(runs, tmp_path):
    pair = runs.start_pair(tmp_path, flags=["--heartbeat_timeout=10"])
    runs.wait_for_step(pair[0], tmp_path, 5)
    pair[1].send_signal(signal.SIGSTOP)  # Worse than a crash: its sockets stay open.
    assert pair[0].wait(60) not in (0, 2, 75)  # The default would take 100 seconds.


def test_hosts_with_caches_of_their_own_tokenize_once_and_compile_alike(runs, tmp_path):
    workdir = tmp_path / "run"

    def start(steps, tokens):
        hosts = [
            {
                "LM_CACHE_DIR": tmp_path / f"{tokens}{host}",
                "JAX_COMPILATION_CACHE_DIR": tmp_path / f"compiled{host}",
                "JAX_LOG_COMPILES": "1",  # Then jax logs each hit of its cache.
            }
            for host in range(2)
        ]
        return runs.finish(*runs.start_pair(workdir, environments=hosts, train__steps=steps))

    start(2, "first")
    assert any((tmp_path / "compiled0").iterdir())
    assert not any(tmp_path.glob("compiled1/*"))
    assert "cache hit" not in start(3, "fresh")
    assert {path.parts[-4] for path in tmp_path.glob("*/tokens/*/store.json")} == {"first0", "run"}


def test_processes_that_differ_refuse_to_start(runs, tmp_path):
    (tmp_path / "other.txt").write_text(runs.corpus.read_text() + "more")
    second = {"seed": 1, "data__train": tmp_path / "other.txt"}
    printed = runs.finish(*runs.start_pair(tmp_path / "run", second), status=2)
    assert printed.count("seed: 0 there, 1 here") == printed.count("content of data.train") == 2
    assert not (tmp_path / "run").exists()


def test_two_processes_score_a_benchmark_unless_they_split_the_weights(runs, tmp_path):
    (file := tmp_path / "other.txt").write_text("the old owl sees the ship .\n")
    keys = {"benchmarks": file, "train__steps": 4, "train__eval_every": 2}
    runs.finish(*runs.start_pair(tmp_path / "run", **keys))
    found = [row.get("benchmark_bits_per_byte/other") for row in toy.metrics(tmp_path / "run")]
    assert found[3] < found[1]
    split = runs.start_pair(tmp_path / "split", **keys, mesh__data=1, mesh__fsdp=2)
    assert "need the whole model in one process" in runs.finish(*split, status=2)
