import jax
import jax.numpy as jnp
import numpy as np

from lm.layers.device import product, to_float32


def test_the_result_is_not_rounded_and_the_gradients_are_right():
    rng = np.random.default_rng(0)
    x, table = (rng.normal(size=(n, 16)).astype(jnp.bfloat16).astype(np.float32) for n in (5, 7))
    cotangent = rng.normal(size=(5, 7)).astype(np.float32)
    found, back = jax.vjp(lambda x, y: to_float32("nd,vd->nv", x.astype("bfloat16"), y), x, table)
    np.testing.assert_allclose(found, x @ table.T, atol=1e-5)
    d_x, d_table = back(cotangent)
    np.testing.assert_allclose(d_x, cotangent @ table, atol=0.05)
    np.testing.assert_allclose(d_table, cotangent.T @ x, atol=0.05)


def test_a_cpu_is_asked_for_float32_results_of_bfloat16_operands_in_both_passes():
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (rng.normal(size=(8, 8)).astype(jnp.bfloat16) for _ in range(3))

    @jax.jit
    def both(x, kernel, cotangent):
        y, back = jax.vjp(product, x, kernel)
        return y, *back(cotangent)

    lines = both.lower(x, kernel, cotangent).as_text().splitlines()
    types = [line.rpartition(" : ")[2] for line in lines if "stablehlo.dot_general" in line]
    assert types == ["(tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>"] * 3
    a, b, c = (np.float32(each) for each in (x, kernel, cotangent))
    for found, expected in zip(both(x, kernel, cotangent), (a @ b, c @ b.T, a.T @ c), strict=True):
        np.testing.assert_allclose(np.float32(found), expected, rtol=0.01)
