import jax
import numpy as np
import pytest
from flax import linen as nn

import lm
from lm.data import TokenBatch
from lm.errors import UserError
from lm.experiment.assembly import abstract_stepper, adapted
from lm.layers.weights import takes_weights
from lm.models import Decoder
from lm.tasks import LoRA, NextToken
from lm.training.speed import matmul_flops
from lm.training.trees import count, named

TASK = NextToken(Decoder(11, 4, width=8, layers=1))
BATCH = TokenBatch(np.array([[1, 5, 5, 2]]), np.array([[5, 5, 2, 7]]), np.arange(4)[None])
UP = "stack/layer_0/mlp/up/kernel"
SHAPES = jax.eval_shape(TASK.init, jax.random.key(0), BATCH)[0]


def test_the_loss_and_the_gradients_are_those_of_the_summed_matrices():
    lora, rng = LoRA(TASK, ["embedding", UP], rank=2, scale=3.0), np.random.default_rng(0)
    shapes = jax.eval_shape(lora.init, jax.random.key(0), BATCH)[0]
    params = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)
    factors = named(params["lora"])

    def summed(path, x):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return (
            x + 3 * factors[f"{name}/down"] @ factors[f"{name}/up"] if name in lora.targets else x
        )

    def measure(task, params):
        loss = jax.value_and_grad(lambda p: task.loss(p, None, BATCH, None)[0]["loss"].total)
        value, gradient = jax.jit(loss)(params)
        return float(value), named(gradient)

    loss, gradient = measure(lora, params)
    base = {name: x for name, x in params.items() if name != "lora"}
    expected, whole = measure(TASK, jax.tree.map_with_path(summed, base))
    assert loss == pytest.approx(expected, rel=1e-5)
    for name in lora.targets:
        down, up = factors[f"{name}/down"], factors[f"{name}/up"]
        np.testing.assert_allclose(gradient[f"lora/{name}/up"], 3 * down.T @ whole[name], atol=1e-4)
        np.testing.assert_allclose(gradient[f"lora/{name}/down"], 3 * whole[name] @ up.T, atol=1e-4)


class PlainLayer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1], name="up")(x)


def test_a_layer_that_knows_only_arrays_can_be_adapted():
    task = NextToken(TASK.model.clone(mlp=PlainLayer()))
    assert takes_weights(TASK) and not takes_weights(task) and not takes_weights([PlainLayer])
    lora = LoRA(task, [UP], rank=2, scale=1.0)
    shapes = jax.eval_shape(lora.init, jax.random.key(0), BATCH)[0]
    assert jax.eval_shape(lambda p: lora.loss(p, None, BATCH, None), shapes)[0]["loss"]


def test_frozen_weights_have_neither_a_gradient_nor_optimizer_state():
    def cost(overrides):
        small = {"model.width": 256, "model.layers": 1, "data.context": 4, "train.batch_size": 4}
        stepper = abstract_stepper(lm.load_config("shakespeare", small | overrides), 11, 1)
        with jax.set_mesh(stepper.mesh):
            return stepper.abstract_state, matmul_flops(stepper.traced(stepper.batch).jaxpr.jaxpr)

    state, flops = cost({"lora.rank": 1})
    assert count(state.optimizer) == 2 * count(state.params["lora"]) + 1  # Adam's, and its step.
    assert flops < 0.68 * cost({})[1]  # A third of the products are the weights' gradients.


def learners(overrides):
    task, learns = adapted(lm.load_config("text", overrides), TASK, BATCH)
    return set(filter(learns, named(jax.eval_shape(task.init, jax.random.key(0), BATCH)[0])))


def test_patterns_match_whole_parts_of_names():
    assert set(named(SHAPES)) - learners({"freeze": "embedding, mlp/up"}) == {"embedding", UP}
    assert learners({"freeze": "layer_[0-5],*_norm"}) == {"embedding"}
    chosen = {"lora.rank": 2, "lora.targets": "mlp", "freeze": "out"}
    assert learners(chosen) == {f"lora/{UP}/down", f"lora/{UP}/up"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"freeze": "embedding,layer_1"}, "freeze has the pattern 'layer_1', .* layer_0"),
        ({"freeze": "embed"}, "matches no parameter"),
        ({"freeze": "*"}, "nothing to learn"),
        ({"lora.rank": 2, "lora.targets": "q_proj"}, "lora.targets has the pattern .* query"),
        ({"lora.rank": 2, "freeze": "stack"}, "no matrix to adapt"),
        ({"lora.rank": -1}, "lora.rank must be"),
        ({"lora.rank": 2, "lora.alpha": 0.0}, "lora.alpha must be"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        learners(overrides)
