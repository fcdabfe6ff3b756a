import os
import signal
from unittest import mock

import numpy as np
import pytest
from etils import epath

import toy
from lm import xla
from lm.errors import UserError
from lm.training import Checkpoints, MeshShape, Optimizer, make_optimizer, manifest
from lm.training.loop import feed
from lm.training.sharding import make_mesh


def test_stopping_and_resuming_equals_an_unbroken_run_bit_for_bit(tmp_path):
    whole = toy.fit(tmp_path / "whole", log_every=4)
    for stop_at in (4, 24):
        stopped = toy.fit(tmp_path / "broken", stop_at=stop_at, log_every=4)
        assert stopped.signal == signal.SIGTERM
        assert stopped.step % 4, "the stop should fall between two rows of metrics"
    resumed = toy.fit(tmp_path / "broken", log_every=4)
    assert (resumed.step, resumed.signal) == (40, 0)
    assert toy.bits(resumed.state) == toy.bits(whole.state)
    assert toy.metrics(tmp_path / "broken") == toy.metrics(tmp_path / "whole")


def test_a_run_saved_on_one_mesh_goes_on_on_another(tmp_path):
    toy.fit(tmp_path / "whole")
    toy.fit(tmp_path / "moved", stop_at=12, mesh=MeshShape(1, 2, 2))
    toy.fit(tmp_path / "moved", mesh=MeshShape(2, 2, 1))
    whole, moved = ([r["loss"] for r in toy.metrics(tmp_path / n)] for n in ("whole", "moved"))
    np.testing.assert_allclose(moved, whole, rtol=1e-5)


def test_a_row_holds_the_mean_loss_since_the_last_row(tmp_path):
    toy.fit(tmp_path / "each", steps=10)
    toy.fit(tmp_path / "some", steps=10, log_every=4)
    each, some = ([r["loss"] for r in toy.metrics(tmp_path / n)] for n in ("each", "some"))
    assert some == pytest.approx([np.mean(each[:4]), np.mean(each[4:8]), np.mean(each[8:])])


def test_the_best_checkpoint_is_kept_and_is_the_one_that_loads(tmp_path):
    rule, schedule = make_optimizer(40, "sgd", 2.0, decay="constant", warmup=0, b1=0)
    uphill_later = Optimizer(rule, lambda step: schedule(step) * (1 - 1.1 * (step >= 20)))
    toy.fit(tmp_path, steps=60, optimizer=uphill_later, checkpoint_every=25, keep=1)
    scores = {r["step"]: r["valid_loss"] for r in toy.metrics(tmp_path) if "valid_loss" in r}
    assert min(scores, key=scores.get) == Checkpoints(tmp_path).best_params()[0] == 20
    assert Checkpoints(tmp_path).steps() == [20, 50, 60]  # 50 is old enough to roll back to.


def test_a_metric_that_validation_lacks_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r"train\.best_by.*loss"):
        toy.fit(tmp_path / "run", best_by="valid_loss")
    assert not (tmp_path / "run").exists()


def test_neither_a_rerun_nor_a_longer_run_deletes_a_finished_runs_checkpoints(tmp_path):
    toy.fit(tmp_path, keep=10)
    toy.fit(tmp_path, keep=1)
    assert Checkpoints(tmp_path).steps() == [10, 20, 30, 40]
    toy.fit(tmp_path, steps=90, keep=1, stop_at=62)
    toy.fit(tmp_path, steps=90, keep=1)
    steps = Checkpoints(tmp_path).steps()
    assert steps[:4] == [10, 20, 30, 40] and steps[-1] == 90 and 50 not in steps


@pytest.mark.parametrize("released", [False, True])
def test_with_no_best_by_a_longer_run_is_the_model_only_once_it_ends_better(tmp_path, released):
    def fit(steps, rate, **more):
        rule, _ = make_optimizer(steps, "sgd", b1=0)
        toy.fit(tmp_path, steps, optimizer=Optimizer(rule, lambda _: rate), best_by="", **more)
        return Checkpoints(tmp_path).ranked()[0]

    assert fit(20, 1.0) == 20
    mean, saved = Checkpoints(tmp_path).mean_params(2), Checkpoints(tmp_path).manifest(20)
    if released:  # It noted no loss.
        (tmp_path / "checkpoints/20/manifest.json").unlink()
        manifest.write(epath.Path(tmp_path / "checkpoints/20"), saved | {"valid_loss": None})
    assert fit(50, -0.02) == 20
    assert toy.bits(Checkpoints(tmp_path).mean_params(2)) == toy.bits(mean)
    assert fit(80, 1.0, stop_at=65) == 20
    assert fit(80, 1.0) == 80
    assert {20, 50, 80} <= set(Checkpoints(tmp_path).steps())


def test_a_cut_line_and_rows_after_the_checkpoint_are_dropped(tmp_path):
    toy.fit(tmp_path, steps=10)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "loss": 9.0}\n{"step": 12, "lo')
    toy.fit(tmp_path, steps=20)
    assert [row["step"] for row in toy.metrics(tmp_path)] == list(range(1, 21))
    with pytest.raises(UserError, match="already reached step 20"):
        toy.fit(tmp_path, steps=15)


@pytest.mark.peer
def test_tensorboard_reads_each_step_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    toy.fit(tmp_path, stop_at=13)
    toy.fit(tmp_path)
    points = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    rows = toy.metrics(tmp_path)
    assert [point.step for point in points] == list(range(1, 41))
    assert [point.value for point in points] == pytest.approx([row["loss"] for row in rows])


def test_the_devices_get_the_global_batch():
    data = toy.Points()
    batches = feed(data, range(3, 9), 1, make_mesh(MeshShape(1, 2, 2), data.batch_size))
    for cursor, batch in zip(range(3, 9), batches, strict=True):
        np.testing.assert_array_equal(batch["x"], data.batch(cursor, 1, np.arange(16))["x"])


@pytest.mark.parametrize(("deterministic", "algorithms"), [(True, "^NVLS"), (False, None)])
def test_gpus_sum_over_each_other_in_a_fixed_order(deterministic, algorithms, tmp_path):
    with mock.patch.dict(os.environ), xla.targeting(xla.Device("gpu")):
        os.environ.pop("NCCL_ALGO", None)
        toy.fit(tmp_path, steps=1, deterministic=deterministic)
        assert os.environ.get("NCCL_ALGO") == algorithms
