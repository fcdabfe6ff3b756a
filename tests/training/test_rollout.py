"""REINFORCE on a contextual bandit: the right action for prompt `i` is `i`."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toy
from lm import training
from lm.errors import UserError
from lm.metrics.mean import Mean

ACTIONS, GROUP = 4, 8


class Reinforce:
    def __init__(self):
        self.better = {"reward": "higher"}

    def init(self, key, prompts):
        return {"logits": jnp.zeros((ACTIONS, ACTIONS))}, None

    def loss(self, params, carry, batch, key):
        prompts, actions, advantages = batch
        taken = jax.nn.log_softmax(params["logits"])[prompts, actions]
        return {"loss": Mean(-(advantages * taken).sum(), len(taken))}, None


@dataclasses.dataclass(frozen=True)
class Prompts:
    batch_size: int = 8

    def __len__(self):
        return 2

    def rows_in(self, cursor, shuffle):
        return self.batch_size

    def batch(self, cursor, shuffle, rows):
        return np.random.default_rng([shuffle, cursor]).integers(ACTIONS, size=8, dtype="i4")[rows]


def sample(params, prompts, key):
    prompts = np.repeat(prompts, GROUP)
    actions = jax.random.categorical(key, np.asarray(params["logits"])[prompts])
    rewards = (np.asarray(actions) == prompts).astype(np.float32).reshape(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdims=True)).ravel()
    return (prompts, actions, advantages), {"reward": Mean(rewards.sum(), rewards.size)}


def fit(workdir, rollout=sample, stop_at=None, **options):
    def stop(row):
        if row["step"] == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    return training.train(
        Reinforce(),
        Prompts(),
        training.make_optimizer(40, "adam", 0.3),
        training.Options(40, log_every=1, eval_every=10, checkpoint_every=10, **options),
        workdir=workdir,
        valid=Prompts(),
        rollout=rollout,
        hooks=[stop],
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    return workdir, fit(workdir).state


def test_the_reward_rises_and_the_highest_marks_the_best_checkpoint(whole):
    rows = toy.metrics(whole[0])
    assert rows[0]["reward"] < 0.4 and rows[-1]["reward"] > 0.9
    rewards = {row["step"]: row["valid_reward"] for row in rows if "valid_reward" in row}
    assert rewards[training.Checkpoints(whole[0]).ranked()[0]] == max(rewards.values())
    assert rewards[10] < max(rewards.values())


def test_a_resume_is_exact(whole, tmp_path):
    assert fit(tmp_path, stop_at=13).step == 14
    assert toy.bits(fit(tmp_path).state) == toy.bits(whole[1])
    assert toy.metrics(tmp_path) == toy.metrics(whole[0])


def test_microbatches_and_devices_may_split_a_group(whole, tmp_path):
    split = fit(tmp_path, microbatches=2, mesh=training.MeshShape(1, 2, 2))
    np.testing.assert_allclose(split.state.params["logits"], whole[1].params["logits"], atol=1e-3)


def test_a_reward_that_collapses_is_rolled_back(tmp_path):
    calls = iter(range(1000))

    def collapsing(params, prompts, key):
        batch, metrics = sample(params, prompts, key)
        return batch, {"reward": Mean(-1, 1)} if 27 <= next(calls) < 39 else metrics

    assert fit(tmp_path, collapsing).step == 40
    (event,) = toy.events(tmp_path, "rollback")
    assert event["cause"].startswith("the reward fell from 0.") and event["to"] == 10


def test_rows_that_the_mesh_cannot_split_are_refused(tmp_path):
    with pytest.raises(UserError, match="rollout gave 3 rows"):
        fit(tmp_path, lambda *_: (np.zeros(3), {}), microbatches=2)
