"""muP: the coordinate check, and each rule by itself."""

import runpy

import jax
import numpy as np
import pytest

import lm
from lm.errors import UserError
from lm.experiment.assembly import abstract_stepper, optimizer_for
from lm.layers import Attention
from lm.models import Decoder
from support import ROOT

changes = runpy.run_path(str(ROOT / "scripts" / "coordinate_check.py"))["changes"]


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_few_steps_move_the_activations_as_far_at_any_width(name):
    keys = {"optimizer.name": name, "model.layers": 1}
    narrow = changes(keys | {"model.width": 64, "model.base_width": 64})
    wide, plain = (changes(keys | {"model.width": 256, "model.base_width": n}) for n in (64, 0))
    for part, size in narrow.items():
        assert 0.6 < wide[part] / size < 1.4 < plain[part] / size


@pytest.mark.parametrize(("name", "factor"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_only_projections_learn_more_slowly_and_all_decay_alike(name, factor):
    rng = np.random.default_rng(0)
    params = {key: rng.standard_normal((4, 4), np.float32) for key in ("kernel", "embedding")}

    def update(base_width):
        keys = {"optimizer.name": name, "model.width": 64, "model.base_width": base_width}
        rule = optimizer_for(lm.load_config("scaling", keys), 1).rule
        return jax.jit(lambda: rule.update(params, rule.init(params), params)[0])()

    plain, scaled, decay = update(0), update(16), 0.1 * params["kernel"]
    np.testing.assert_allclose(scaled["embedding"], plain["embedding"], atol=1e-6)
    np.testing.assert_allclose(
        scaled["kernel"] + decay, factor * (plain["kernel"] + decay), atol=1e-5
    )


def test_scores_fall_as_a_heads_width_and_logits_as_the_models():
    inputs = np.arange(6)[None], np.arange(6)[None]
    plain = Decoder(6, 6, width=8, layers=1, mixer=Attention(heads=1), mlp=None)
    params = jax.jit(plain.init)(jax.random.key(0), *inputs)
    found = jax.jit(plain.clone(base_width=2).apply)(params, *inputs)[0]
    params["params"]["stack"]["layer_0"]["mixer"]["query"]["kernel"] *= (32 / 8) ** 0.5
    np.testing.assert_allclose(found, jax.jit(plain.apply)(params, *inputs)[0] / 4, atol=1e-6)


def test_sgd_is_refused():
    with pytest.raises(UserError, match="base_width"):
        optimizer_for(lm.load_config("scaling", {"optimizer.name": "sgd"}), 1)


def test_one_program_serves_every_learning_rate():
    def program(rate):
        keys = {"model.layers": 0, "optimizer.name": "adam", "optimizer.learning_rate": rate}
        stepper = abstract_stepper(lm.load_config("scaling", keys), 16, 10)
        with jax.set_mesh(stepper.mesh):
            return str(stepper.traced(stepper.batch).jaxpr)

    assert program(0.1) == program(0.2)
