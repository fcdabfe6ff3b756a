import functools

import jax
import numpy as np
import optax
import pytest

from lm.errors import UserError
from lm.training import make_optimizer
from lm.training.muon import muon

RNG = np.random.default_rng(0)
START = {
    "kernel": RNG.standard_normal((4, 3), np.float32),
    "bias": RNG.standard_normal(3, np.float32),
}
GRADS = [
    {name: np.float32(RNG.normal(size=x.shape)) for name, x in START.items()} for _ in range(6)
]


def descend(optimizer):
    params, state = START, optimizer.rule.init(START)
    for step, grads in enumerate(GRADS):
        updates, state = optimizer.rule.update(grads, state, params)
        params = optax.apply_updates(params, optax.tree.scale(optimizer.schedule(step), updates))
    return params


@pytest.mark.parametrize(("name", "decay"), [("adamw", 0.3), ("adam", 0.0)])
def test_adam_follows_its_formula_and_decays_matrices_alone(name, decay):
    b1, b2, clip = 0.8, 0.95, 2.0
    settings = {"warmup": 1 / 3, "weight_decay": 0.3, "b1": b1, "b2": b2, "clip": clip}
    found = descend(make_optimizer(6, name, 0.1, **settings))
    for key, x in START.items():
        m = v = 0
        for t, (grads, rate) in enumerate(zip(GRADS, [5, 10, 10, 7.5, 5, 2.5], strict=True), 1):
            norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
            g = grads[key] * min(1, clip / norm)
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
            x = x - rate / 100 * (direction + decay * x * (key == "kernel"))
        np.testing.assert_allclose(found[key], x, atol=1e-5)


def test_sgd_follows_its_formula():
    found = descend(make_optimizer(6, "sgd", 0.1, warmup=0, decay="constant", b1=0.5, clip=0))
    x, velocity = START["kernel"], 0
    for grads in GRADS:
        velocity = 0.5 * velocity + grads["kernel"]
        x = x - 0.1 * velocity
    np.testing.assert_allclose(found["kernel"], x, atol=1e-5)


def test_muon_evens_out_a_matrix_and_leaves_an_embedding_to_adam():
    grad = np.float32(RNG.normal(size=(8, 8)) * np.logspace(0, 1, 8))
    grads = {"kernel": grad, "embedding": grad}
    rule = make_optimizer(1, "muon", weight_decay=0).rule
    updates, _ = rule.update(grads, rule.init(grads), grads)
    assert np.linalg.cond(updates["kernel"]) < 2 < 10 < np.linalg.cond(grad)
    np.testing.assert_allclose(updates["embedding"], -np.sign(grad), atol=1e-3)


@pytest.mark.parametrize("shape", [(8, 8), (6, 20), (20, 6), (3, 12, 5)])
def test_muon_gives_optaxs_updates_and_state(shape):
    matrices = optax.contrib.MuonDimensionNumbers(-2, -1)
    theirs = optax.contrib.muon(
        1.0, weight_decay=0.3, muon_weight_dimension_numbers=matrices, consistent_rms=0.2
    )
    params, *grads = ({"kernel": np.float32(RNG.normal(size=shape))} for _ in range(3))

    def run(rule):
        return rule.update(grads[1], rule.update(grads[0], rule.init(params), params)[1], params)

    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, run(muon(0.3, 0.95, 0)), run(theirs))


def test_muons_momentum_warms_up():
    def kept(warmup):
        """The momentum after each step."""
        rule = make_optimizer(6, "muon", clip=0, momentum=0.9, momentum_warmup=warmup).rule
        state, update = rule.init(START), jax.jit(rule.update)
        for grads in GRADS:
            _, state = update(grads, state, START)
            yield next(x for x in jax.tree.leaves(state) if x.shape == (4, 3))

    for warmup, betas in [(0, [0.9] * 6), (4, [0.7, 0.75, 0.8, 0.85, 0.9, 0.9])]:
        mean = 0
        for found, grads, beta in zip(kept(warmup), GRADS, betas, strict=True):
            mean = beta * mean + (1 - beta) * grads["kernel"]
            np.testing.assert_allclose(found, mean, atol=1e-6)


def test_warmup_stable_decay_holds_its_rate_until_the_cooldown():
    optimizer = make_optimizer(10, learning_rate=2.0, warmup=0.2, decay="wsd", cooldown=0.4)
    rates = [float(optimizer.schedule(step)) for step in range(10)]
    assert rates == pytest.approx([1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5])
    assert optimizer.schedule.cools_from == 6


def test_cosine_decay_ends_on_its_final_share():
    schedule = make_optimizer(110, learning_rate=2.0, warmup=1 / 11, decay="cosine", final=0.1)[1]
    rates = [float(schedule(step)) for step in (0, 9, 60, 110)]
    assert rates == pytest.approx([0.2, 2.0, 1.1, 0.2])


@pytest.mark.parametrize(
    "setting",
    [{"name": "adamx"}, {"learning_rate": 0}, {"warmup": 100}, {"b2": 1}, {"clip": -1}],
    ids=str,
)
def test_a_value_out_of_range_is_refused(setting):
    with pytest.raises(UserError, match=str(*setting.values())):
        make_optimizer(10, **setting)
