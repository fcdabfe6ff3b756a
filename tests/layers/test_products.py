import jax
import jax.numpy as jnp
import numpy as np

from lm.layers.device import to_float32


def test_the_result_is_not_rounded_and_the_gradients_are_right():
    rng = np.random.default_rng(0)
    x, table = (rng.normal(size=(n, 16)).astype(jnp.bfloat16).astype(np.float32) for n in (5, 7))
    cotangent = rng.normal(size=(5, 7)).astype(np.float32)
    found, back = jax.vjp(lambda x, y: to_float32("nd,vd->nv", x.astype("bfloat16"), y), x, table)
    np.testing.assert_allclose(found, x @ table.T, atol=1e-5)
    d_x, d_table = back(cotangent)
    np.testing.assert_allclose(d_x, cotangent @ table, atol=0.05)
    np.testing.assert_allclose(d_table, cotangent.T @ x, atol=0.05)
