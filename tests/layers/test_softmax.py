import jax
import numpy as np
import pytest

from lm.layers.device import softmax


@pytest.mark.parametrize("keys", [8, 256])
def test_a_softmax_and_its_gradient_are_jaxs(keys):
    scores, cotangent = np.random.default_rng(0).standard_normal((2, 3, keys), np.float32)

    def both(function):
        weights, back = jax.vjp(function, scores)
        return weights, *back(cotangent)

    ours, theirs = jax.jit(lambda: (both(softmax), both(jax.nn.softmax)))()
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
