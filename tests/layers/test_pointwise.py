"""The norms and the softmax, which are spelled out for the CPU, equal flax's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from layers.harness import assert_close, normal, random_params

from lm.layers.device import softmax
from lm.layers.pointwise import drop, normalize


class Normalized(nn.Module):
    kind: str
    bias: bool

    @nn.compact
    def __call__(self, x):
        return normalize(self.kind, x, "norm", self.bias, epsilon=1e-3)


def value_and_gradients(function, *inputs):
    output, pull_back = jax.vjp(function, *inputs)
    results = output, pull_back(jnp.asarray(normal(*output.shape, seed=3), output.dtype))
    return jax.tree.map(lambda x: np.asarray(x, np.float32), results)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2)])
@pytest.mark.parametrize(("kind", "bias"), [("layer", True), ("layer", False), ("rms", True)])
def test_a_norm_equals_that_of_flax(kind, bias, dtype, tolerance):
    x = jnp.asarray(normal(2, 5, 8) + np.array([0, 9])[:, None, None], dtype).at[0, 0].set(0)
    ours, theirs = Normalized(kind, bias), nn.RMSNorm(1e-3, dtype)
    if kind == "layer":
        theirs = nn.LayerNorm(1e-3, dtype, use_bias=bias, use_fast_variance=False)
    params = random_params(theirs, x)
    assert ours.apply({"params": {"norm": params}}, x).dtype == dtype
    jax.tree.map(
        lambda a, b: assert_close(a, b, tolerance),
        value_and_gradients(lambda p, x: ours.apply({"params": {"norm": p}}, x), params, x),
        value_and_gradients(lambda p, x: theirs.apply({"params": p}, x), params, x),
    )


def test_the_softmax_equals_that_of_flax():
    scores = normal(4, 6) * np.array([[1], [1], [300], [1]], np.float32)
    scores[0] = scores[1, 3:] = np.finfo(np.float32).min
    jax.tree.map(assert_close, *(value_and_gradients(f, scores) for f in (softmax, nn.softmax)))


@pytest.mark.parametrize(("rate", "shared_axes"), [(0.05, ()), (0.3, (1,)), (1e-9, ())])
def test_dropout_draws_the_masks_of_flax(rate, shared_axes):
    """A stored run goes on with the masks that it would have had."""

    def twice(layer):
        class Twice(nn.Module):
            @nn.compact
            def __call__(self, x):
                return layer(layer(x, False), True) + layer(x, True)

        return jax.jit(Twice().apply)({}, normal(7, 5, 333), rngs={"dropout": jax.random.key(1)})

    ours = twice(lambda x, train: drop(x, rate, train, shared_axes))
    theirs = twice(lambda x, train: nn.Dropout(rate, shared_axes, not train)(x))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
