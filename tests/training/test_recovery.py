import math

import numpy as np
import pytest

import toy
from lm.errors import Diverged
from lm.training import Checkpoints, RecoveryPolicy, make_optimizer
from lm.training.recovery import SpikeDetector

POLICY = RecoveryPolicy()


def first_alarm(losses, norms=None):
    watch = SpikeDetector()
    for step, loss in enumerate(losses, 1):
        watch = watch.after(step, loss, 1.0 if norms is None else norms[step - 1], POLICY)
        if watch.excess >= POLICY.patience:
            return watch
    return None


def learning_curve(noise=0.05, seed=0):
    return (
        2 + 6 * np.exp(-np.arange(2000) / 50) + np.random.default_rng(seed).normal(0, noise, 2000)
    )


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_noise_and_short_spikes_raise_no_alarm(noise):
    for seed in range(5):
        losses = learning_curve(noise, seed)
        losses[500:505], losses[900] = 20, math.nan
        assert first_alarm(losses) is None


def test_a_sustained_spike_is_dated_from_its_first_step():
    losses = learning_curve()
    losses[700:] += 2
    losses[703] -= 2  # One good step does not end it.
    assert first_alarm(losses).onset == 701


def test_a_slow_climb_is_noticed():
    assert first_alarm(learning_curve() + np.maximum(np.arange(2000) - 1000, 0) / 500).onset > 1000


def test_a_small_rise_counts_if_the_gradient_explodes_too():
    losses, norms = learning_curve(0.01), np.ones(2000)
    losses[700:] += 0.3
    assert first_alarm(losses, norms) is None
    norms[700:] = 50
    assert "gradient norm" in first_alarm(losses, norms).symptom


def test_a_step_that_is_not_finite_changes_nothing(tmp_path):
    constant = make_optimizer(11, learning_rate=0.02, warmup=0, decay="constant")
    before = toy.fit(tmp_path / "before", steps=10, optimizer=constant)
    after = toy.fit(tmp_path, steps=11, optimizer=constant, data=toy.Points(poison={10: np.inf}))
    assert toy.bits(after.state) == toy.bits(before.state)
    assert [event["step"] for event in toy.events(tmp_path, "skipped")] == [11]
    assert toy.metrics(tmp_path)[-1]["loss"] is None


def test_a_poisoned_run_rolls_back_to_before_the_spike_and_ends_well(tmp_path):
    def final_loss(name, **settings):
        optimizer = make_optimizer(150, "sgd", 1.0, b1=0, clip=0)
        toy.fit(tmp_path / name, steps=150, optimizer=optimizer, keep=1, **settings)
        return toy.metrics(tmp_path / name)[-1]["valid_loss"]

    poisoned = toy.Points(poison={58: 1e4})
    clean = final_loss("clean")
    assert final_loss("off", data=poisoned, recovery=RecoveryPolicy(enabled=False)) > 100 * clean
    assert final_loss("on", data=poisoned) == pytest.approx(clean, rel=0.02)
    (event,) = toy.events(tmp_path / "on", "rollback")
    assert (event["onset"], event["to"]) == (59, 40)
    assert [row["step"] for row in toy.metrics(tmp_path / "on")] == list(range(1, 151))
    assert Checkpoints(tmp_path / "on").manifest(150)["progress"]["recovery"]["events"] == [event]
    assert not toy.events(tmp_path / "clean", "rollback")


def test_repeated_rollbacks_lower_the_rate_until_it_is_stable(tmp_path):
    too_fast = make_optimizer(60, "sgd", 30.0, warmup=0, decay="constant", b1=0, clip=0)
    toy.fit(tmp_path, steps=60, optimizer=too_fast)
    factors = [event["rate_factor"] for event in toy.events(tmp_path, "rollback")]
    assert factors[:4] == [1, 1, 0.5, 0.25]
    assert toy.metrics(tmp_path)[-1]["learning_rate"] == 30 * factors[-1]
    assert toy.metrics(tmp_path)[-1]["valid_loss"] < 1


def test_a_hopeless_run_stops_with_a_diagnosis(tmp_path):
    data = toy.Points(poison=dict.fromkeys(range(25, 1000), np.nan))
    with pytest.raises(Diverged, match=r"loss was nan.* after 2 rollback.*learning_rate"):
        toy.fit(tmp_path, data=data, recovery=RecoveryPolicy(max_rollbacks=2))


def test_a_lasting_fault_after_a_resume_does_not_eat_the_checkpoints(tmp_path):
    toy.fit(tmp_path, steps=90, checkpoint_every=20, eval_every=20, stop_at=57)
    faulty = toy.Points(poison=dict.fromkeys(range(1000), np.nan))
    with pytest.raises(Diverged):
        toy.fit(tmp_path, steps=90, data=faulty, recovery=RecoveryPolicy(max_rollbacks=3))
    assert [event["to"] for event in toy.events(tmp_path, "rollback")] == [40, 40, 40]
    assert Checkpoints(tmp_path).best_params()[0] == 40
    assert (tmp_path / "checkpoints/60.rolled-back/manifest.json").exists()


def test_a_longer_run_never_rolls_back_past_the_end_that_it_had(tmp_path):
    toy.fit(tmp_path, steps=20)
    faulty = toy.Points(poison=dict.fromkeys(range(1000), np.nan))
    with pytest.raises(Diverged):
        toy.fit(tmp_path, steps=90, data=faulty, recovery=RecoveryPolicy(max_rollbacks=2))
    assert [event["to"] for event in toy.events(tmp_path, "rollback")] == [20, 20]
    assert Checkpoints(tmp_path).best_params()[0] == 20
