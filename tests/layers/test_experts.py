"""A mixture of experts, against a loop in which every expert reads every token."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm.data import TokenBatch
from lm.errors import UserError
from lm.layers import Context, Experts, Window
from lm.layers.weights import LowRank, unpacked
from lm.models import Decoder
from lm.models.quantization import quantized
from lm.models.running import for_few_rows
from lm.tasks import NextToken
from lm.training import MeshShape
from lm.training.sharding import make_mesh

ROWS, LENGTH, WIDTH = 4, 40, 16
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, WIDTH)).astype(np.float32)
POSITIONS = np.where(np.arange(LENGTH) < np.array([[40], [0], [33], [40]]), np.arange(LENGTH), -1)
GATED = Experts(4, 2, shared=1, activation="silu", gated=True, balance=0.5)


def weights(layer):
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X, Context(POSITIONS))["params"]
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)


def ours(layer, params, x, positions=POSITIONS):
    y, sown = layer.apply({"params": params}, x, Context(positions), mutable=True)
    ((total, tokens),), (load,) = sown["losses"]["balance_loss"], sown["statistics"]["expert_load"]
    return y * (positions >= 0)[..., None], total / tokens, load.total / load.weight


def dense_loop(layer, params, x, positions=POSITIONS):
    def mlp(own, *index):
        kernels = {
            name: own[name]["kernel"][index] for name in ("up", "gate", "out") if name in own
        }
        hidden = x @ kernels["up"]
        hidden = jax.nn.silu(x @ kernels["gate"]) * hidden if layer.gated else jnp.tanh(hidden)
        return hidden @ kernels["out"]

    params, real = unpacked(params), (positions >= 0)[..., None]
    probabilities = jax.nn.softmax(x @ params["router"].T)
    chosen = (probabilities[..., None] < probabilities[..., None, :]).sum(-1) < layer.active
    gates = probabilities * chosen
    if layer.active > 1 and layer.gates != "probabilities":
        gates /= gates.sum(-1, keepdims=True)
    y = sum(gates[..., [e]] * mlp(params, e) for e in range(layer.experts))
    y += mlp(params["shared"]) if layer.shared else 0
    load = chosen.mean((0, 1), where=real) / layer.active
    balance = layer.balance * layer.experts * load @ probabilities.mean((0, 1), where=real)
    return y * real, balance, load


def with_gradients(run, layer, params=lambda own: own, dtype=jnp.float32):
    def objective(own, x):
        y, balance, _ = results = run(layer, params(own), x.astype(dtype))
        return jnp.sum(y * np.cos(X)) + 100 * balance, results

    return jax.jit(jax.grad(objective, (0, 1), has_aux=True))


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    ("layer", "mesh"),
    [
        (GATED, None),
        (Experts(4, 1, activation="tanh"), None),
        (Experts(3, 3, activation="tanh", gates="probabilities"), MeshShape(2, 2)),
        (GATED, MeshShape(data=2, expert=2)),
        (GATED, MeshShape(data=1, tensor=2, expert=2)),
    ],
)
def test_values_and_gradients_are_those_of_a_dense_loop(layer, mesh):
    usual, alike = (weights(layer), X), (weights(layer), X[:1, :1] + X / 100)
    expected = with_gradients(dense_loop, layer)
    expected, found = [expected(*usual), expected(*alike)], with_gradients(ours, layer)
    assert expected[1][1][2].max() == pytest.approx(1 / layer.active)  # All choose the same.
    with jax.set_mesh(make_mesh(mesh, ROWS)) if mesh else contextlib.nullcontext():
        assert_close([found(*usual), found(*alike)], expected, 1e-4)


def test_in_bfloat16_the_gradients_are_near_and_in_float32():
    layer = Experts(3, 3, activation="tanh")  # Rounding cannot change the choice.
    found = with_gradients(ours, layer, dtype=jnp.bfloat16)(weights(layer), X)
    assert_close(found, with_gradients(dense_loop, layer)(weights(layer), X), 0.03)
    assert found[1][0].dtype == jnp.bfloat16 and found[0][0]["up"]["kernel"].dtype == jnp.float32


def test_adapters_learn_on_quantized_experts_that_are_split_over_a_mesh():
    layer, rng = Experts(4, 2, activation="tanh"), np.random.default_rng(2)
    base = quantized(weights(layer), 4)
    factors = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(4, 16, 2), (4, 2, 32)]]

    def adapted(factors):
        return base | {"up": {"kernel": LowRank(base["up"]["kernel"], *factors)}}

    expected = with_gradients(dense_loop, layer, adapted)(factors, X)
    with jax.set_mesh(make_mesh(MeshShape(data=1, tensor=2, expert=2), ROWS)):
        assert_close(with_gradients(ours, layer, adapted)(factors, X), expected, 1e-4)


def test_scanned_and_recomputed_layers_give_the_same_gradients_and_loads():
    tokens, key = np.arange(ROWS * LENGTH).reshape(ROWS, -1) % 7, jax.random.key(0)
    model = Decoder(7, LENGTH, WIDTH, 2, Window(1), mlp=Experts(3, activation="tanh"))
    batch, rng = TokenBatch(tokens, tokens[::-1], POSITIONS), np.random.default_rng(0)
    shapes = jax.eval_shape(NextToken(model).init, key, batch)[0]
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)

    def gradient(model):
        def loss(params):
            metrics = NextToken(model).loss(params, None, batch, key)[0]
            return metrics["loss"].total, metrics

        return jax.jit(jax.grad(loss, has_aux=True))(params)

    found = gradient(model.clone(scan=True, remat=True))
    assert_close(found, gradient(model), 1e-4)
    assert found[1]["expert_load/stack/layer_1/mlp"].total.sum() == (POSITIONS >= 0).sum()


def test_a_lone_token_gets_what_it_gets_in_a_batch():
    run = jax.jit(ours, static_argnums=0)
    alone = run(GATED, for_few_rows(weights(GATED)), X[2:3, 5:6], POSITIONS[:1, :1])[0]
    assert_close(alone, run(GATED, weights(GATED), X)[0][2:3, 5:6])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Experts(2, 3), "cannot use 3 of 2 experts"),
        (Experts(active=0), "cannot use 0 of 8 experts"),
        (Experts(shared=-1), "shared experts must be 0 or more"),
        (Experts(balance=-1.0), "weight must be 0 or more"),
        (Experts(gates="sum"), "renormalized"),
        (Experts(6), "6 experts cannot be split over mesh.expert=4"),
    ],
)
def test_bad_settings_are_refused(layer, cause):
    with jax.set_mesh(make_mesh(MeshShape(expert=4), ROWS)), pytest.raises(UserError, match=cause):
        weights(layer)
