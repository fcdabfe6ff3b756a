"""REINFORCE on a contextual bandit: the right action for prompt `i` is `i`."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lm
import toy
from lm import training
from lm.config import spec
from lm.errors import UserError
from lm.experiment import base_config
from lm.metrics.mean import Mean
from lm.problem import Plan, Problem, Splits
from lm.saved.record import read_record
from lm.text import ByteTokenizer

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
    digest: str = "prompts"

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
        return batch, {"reward": -1.0} if 27 <= next(calls) < 39 else metrics

    assert fit(tmp_path, collapsing).step == 40
    (event,) = toy.events(tmp_path, "rollback")
    assert event["cause"].startswith("the reward fell from 0.") and event["to"] == 10


class Bandit(Problem):
    def read(self, setup):
        return Splits(Prompts(), Prompts())

    def plan(self, setup, data, start):
        return Plan(Reinforce(), data.train, data.valid, 1, ByteTokenizer(), rollout=sample)

    def load(self, stored):
        return stored.params["logits"]


def test_a_problems_plan_carries_a_rollout(tmp_path):
    config = base_config()
    config.problem, config.optimizer.learning_rate = spec(Bandit), 0.3
    config.train.update(steps=30, batch_size=8, eval_every=10, best_by="regret")
    with pytest.raises(UserError, match=r"train\.best_by.*loss, reward"):
        lm.train(config, tmp_path)
    config.train.best_by = "auto"
    lm.train(config, tmp_path)
    rows = toy.metrics(tmp_path)
    assert read_record(tmp_path).best_row["valid_reward"] == max(r["valid_reward"] for r in rows)
    logits = training.Checkpoints(tmp_path).best_params()[1]["logits"]
    assert logits.argmax(1).tolist() == list(range(ACTIONS))


def test_rows_that_the_mesh_cannot_split_are_refused(tmp_path):
    with pytest.raises(UserError, match="rollout gave 3 rows"):
        fit(tmp_path, lambda *_: (np.zeros(3), {}), microbatches=2)
