"""Mamba-2 and Gated DeltaNet, against their papers' recurrences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid, silu, softplus
from layers.harness import WIDTH, assert_close, count, layout, normal, random_params

from lm.errors import UserError
from lm.layers import Context, GatedDeltaNet, Mamba2, Role
from lm.layers.weights import LowRank, takes_weights, unpacked
from lm.models.quantization import quantized
from lm.roles import declarations, role_of
from lm.testing import check_mixer
from lm.training import MeshShape
from lm.training.sharding import make_mesh, weight_shardings
from lm.training.trees import named

MAMBA = Mamba2(head_width=8, state_size=6, groups=2, chunk=4, bias=True)
DELTA = GatedDeltaNet(heads=4, key_heads=2, head_width=5, key_width=6, convolution=3, chunk=4)
both = pytest.mark.parametrize("mixer", [MAMBA, DELTA], ids=["mamba", "delta"])

# Documents start at a chunk's first token, at its last and in between.
POSITIONS = layout("aaaaaaaaaaaaaa", "aaabbbbbcdd.dd", "..aa....aabbb.", "..............")


def rms_norm(x, epsilon):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def one_token(mixer, p, window, memory):
    """`window` is the inputs that the convolutions read, and whether each is in the document."""

    def linear(name, x):
        return x @ p[name]["kernel"] + p[name].get("bias", 0)

    def convolved(name, groups):
        taps = p[f"{name}_convolution"]
        inputs, inside = window
        y = (linear(f"{name}_projection", inputs) * inside[:, None] * taps["kernel"][:, 0]).sum(0)
        return silu(y + taps.get("bias", 0)).reshape(groups, -1)

    x = window[0][-1]
    q, k = (convolved(name, 2).repeat(2, 0) for name in ("query", "key"))
    v, gate = convolved("value", 4), silu(linear("output_gate", x))
    step = softplus(linear("step", x) + p["step_bias"])
    memory *= jnp.exp(-jnp.exp(p["log_rate"]) * step)[:, None, None]
    if mixer is MAMBA:
        memory += jnp.einsum("h,hk,hv->hkv", step, k, v)
        y = jnp.einsum("hk,hkv->hv", q, memory) + p["skip"][:, None] * v
        y = rms_norm((y.ravel() * gate).reshape(2, -1), 1e-5).ravel() * p["scale"]
    else:
        q, k = (a / jnp.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
        beta = sigmoid(linear("strength", x))[:, None, None]
        memory = (jnp.eye(6) - beta * k[:, :, None] * k[:, None]) @ memory
        memory += beta * k[:, :, None] * v[:, None]
        y = jnp.einsum("hk,hkv->hv", q, memory) / 6**0.5
        y = (rms_norm(y, 1e-5) * p["norm"]["scale"]).ravel() * gate
    return linear("readout", y), memory


def recurrence(mixer, params, x, positions):
    """One row, a token at a time."""

    def step(old, inputs):
        token, position = inputs
        window, memory = jax.tree.map(lambda a: jnp.where(position == 0, 0, a), old)
        window = jax.tree.map(lambda a, b: jnp.roll(a, -1, 0).at[-1].set(b), window, (token, 1))
        y, memory = one_token(mixer, params, window, memory)
        return jax.tree.map(lambda *a: jnp.where(position >= 0, *a), (window, memory), old), y

    window = jnp.zeros((mixer.convolution, WIDTH)), jnp.zeros(mixer.convolution)
    return jax.lax.scan(step, (window, jnp.zeros((4, 6, mixer.head_width))), (x, positions))[1]


def inputs_of(mixer, x, positions):
    return x, mixer.init_state(len(x), WIDTH, 0, x.dtype), Context(positions)


def chunked(mixer, params, x, positions):
    return mixer.apply({"params": params}, *inputs_of(mixer, x, positions))[0]


@both
def test_values_and_gradients_are_those_of_the_recurrence_on_a_mesh_too(mixer):
    x, weights = normal(2, *POSITIONS.shape, WIDTH)
    params = random_params(mixer, *inputs_of(mixer, x, POSITIONS))

    def results(layer, params):
        def loss(params, x):
            y = layer(mixer, params, x, POSITIONS) * (POSITIONS >= 0)[..., None]
            return (y * weights).sum(), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)

    expected = results(jax.vmap(recurrence, (None, None, 0, 0)), params)
    found = [results(chunked, params)]
    with jax.set_mesh(mesh := make_mesh(MeshShape(data=1, fsdp=2, tensor=2), len(x))):
        found.append(results(chunked, jax.device_put(params, weight_shardings(params, mesh))))
    jax.tree.map(lambda *pair: assert_close(*pair, 2e-4), found, [expected, expected])


@both
def test_the_projections_alone_are_for_muon_lora_and_quantization(mixer):
    inputs = inputs_of(mixer, normal(1, 1, WIDTH), count(1, 1))
    with declarations() as declared:
        params = random_params(mixer, *inputs)
    assert declared == {name: role_of(name, x.shape) for name, x in named(params).items()}
    projections = {name for name, role in declared.items() if role.is_projection}
    assert projections == {name for name, x in named(params).items() if x.ndim == 2}
    assert declared["readout/kernel"] is Role.OUTPUT

    compact = quantized(params, 8)
    for name in (name.removesuffix("/kernel") for name in projections):
        rows, columns = params[name]["kernel"].shape
        factors = normal(rows, 2) / 4, normal(2, columns) / 4
        compact[name]["kernel"] = LowRank(compact[name]["kernel"], *factors)
    run = jax.jit(lambda params: mixer.apply({"params": params}, *inputs)[0])
    assert takes_weights(mixer)
    assert_close(run(compact), run(jax.jit(unpacked)(compact)))


@both
def test_they_keep_the_laws(mixer):
    check_mixer(mixer)


@both
def test_bfloat16_stays_near_float32_over_a_long_row_at_any_decay(mixer):
    """The heads range from forgetting nothing to forgetting all at once, and one key recurs."""
    mixer, x, positions = mixer.clone(chunk=64), normal(1, 4096, WIDTH), count(1, 4096)
    x[:, 1000:3000] = x[:, 999]
    params = random_params(mixer, *inputs_of(mixer, x, positions))
    params["log_rate"] = np.array([-30, -5, 3, 12], np.float32)

    def loss(params, x):
        y = chunked(mixer, params, x, positions)
        return jnp.sin(y.astype(jnp.float32)).mean(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(params, x.astype(jnp.bfloat16))
    exact = jax.jit(loss)(params, x)[1]
    assert y.dtype == jnp.bfloat16
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(np.float32(y) - exact).mean() < 0.03 * np.abs(exact).mean()


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        (Mamba2(), "head_width=64 does not divide"),
        (Mamba2(state_size=0), "state_size must be at least 1"),
        (GatedDeltaNet(chunk=0), "chunk must be at least 1"),
        (GatedDeltaNet(heads=3), "3 heads do not divide"),
        (GatedDeltaNet(key_heads=3), "key_heads=3 does not divide"),
        (GatedDeltaNet(key_width=-1), "negative width"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(mixer, message):
    with pytest.raises(UserError, match=message):
        mixer.init_state(1, WIDTH, 0, jnp.float32)
