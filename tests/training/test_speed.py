"""The count of FLOPs, the profiler and the compilation cache."""

import gzip
import json
from unittest import mock

import jax
import numpy as np
import pytest

import lm
import toy
from lm.experiment.assembly import abstract_stepper
from lm.training import loop, read_rows
from lm.training.recovery import Progress
from lm.training.speed import matmul_flops, total_peak_flops
from support import TINY, made_up_prose, run_lm, train_flags


@pytest.mark.parametrize("kernel", ["plain", "flash"])
def test_the_flops_of_a_step_are_those_of_the_textbook(kernel):
    settings = {"model.mixer.kernel": kernel, "model.mixer.kv_heads": 1, "data.context": 24}
    stepper = abstract_stepper(lm.load_config("text", TINY | settings), vocab_size=100, steps=1)
    with jax.set_mesh(stepper.mesh):
        found = matmul_flops(stepper.traced(stepper.batch).jaxpr.jaxpr)
    width, length, rows = 16, 24, 4
    matrices = width * (3 * width + 2 * 3 * width + 100)
    assert found == rows * length * (6 * matrices + 12 * width * length)


@pytest.mark.parametrize("target", ["4xH100", "v5e-4"])
@pytest.mark.parametrize("scan", [False, True])
def test_a_kernels_flops_are_counted_in_a_recomputed_block(target, scan):
    settings = {"data.context": 128, "model.remat": True, "model.scan": scan, "mesh.tensor": 2}
    plan = lm.dry_run(lm.load_config("text", TINY | settings | {"model.width": 32}), target)
    width, length, rows = 32, 128, 4
    block = 2 * width * (4 * width + 2 * 3 * width) + 4 * width * length
    again = block - 2 * 3 * width * width  # No gradient needs the block's last product.
    assert plan.flops_per_step == rows * length * (3 * block + again + 6 * width * plan.vocab_size)


def test_a_share_of_the_peak_is_flops_over_time_and_the_peak(tmp_path):
    (tmp_path / "text.txt").write_text(made_up_prose(200))
    config = lm.load_config("text", TINY | {"data.train": str(tmp_path / "text.txt")})
    lm.train(config, tmp_path / "run")
    per_token = lm.dry_run(config).flops_per_step / (4 * 16)
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    expected = [row["tokens_per_second"] * per_token / total_peak_flops() for row in rows]
    np.testing.assert_allclose([row["share_of_peak"] for row in rows], expected, rtol=1e-6)


def test_a_step_that_runs_as_it_is_launched_is_timed_in_its_own_row(tmp_path, monkeypatch):
    """Its report is read some steps later, and before a validation several come at once."""
    with mock.patch.object(
        Progress, "controls", autospec=True, side_effect=Progress.controls
    ) as launch:
        monkeypatch.setattr(loop, "time", mock.Mock(perf_counter=lambda: launch.call_count))
        toy.fit(tmp_path, steps=21, log_every=5)
    speeds = [row["tokens_per_second"] for row in read_rows(tmp_path / "metrics.jsonl")]
    assert speeds == [toy.Points.batch_size] * len(speeds)


def test_a_second_start_compiles_nothing_and_a_damaged_cache_heals(tmp_path):
    (tmp_path / "text.txt").write_text(made_up_prose(200))
    cache = tmp_path / "cache/compiled"

    def train(name, *flags):
        done = run_lm(
            "train",
            *train_flags(tmp_path / name, tmp_path / "text.txt", model__layers=0),
            *("--json", *flags),
            LM_CACHE_DIR=cache.parent,
            JAX_COMPILATION_CACHE_DIR=None,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=None,
        )
        return json.loads(done.stdout)["valid_loss"], done.stderr

    loss, _ = train("first", f"--profile={tmp_path / 'trace'}")
    (trace,) = (tmp_path / "trace").rglob("perfetto_trace.json.gz")
    assert b"_train" in gzip.decompress(trace.read_bytes())
    written = {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()}
    (step,) = cache.glob("jit__train-*")
    step.write_bytes(step.read_bytes()[:100])

    again, log = train("second")
    assert again == loss
    assert log.count("damaged or read-only") == 1
    now = {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()}
    assert [entry for entry in now if now[entry] != written.get(entry)] == [step]
    assert step.stat().st_size > 100
