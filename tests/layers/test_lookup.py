import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm import xla
from lm.layers.device import look_up, look_up_in_rows
from lm.training import MeshShape
from lm.training.sharding import make_mesh

RNG = np.random.default_rng(0)


def on_a_gpu(function, table, ids, cotangent):
    def both(table):
        found, back = jax.vjp(lambda table: function(table, ids), table)
        return found, *back(cotangent)

    with xla.targeting(xla.Device("gpu")):
        traced = jax.jit(both).trace(table)
    assert "scatter-add" not in str(traced.jaxpr)
    return traced.lower().compile()(table)


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [(MeshShape(), (8, 7)), (MeshShape(1, 2, 2), (8, 7)), (MeshShape(), (3,))],
    ids=["split", "split two ways", "too few to split"],
)
def test_the_ordered_gradient_is_the_sum_over_each_id(mesh, shape):
    table, ids = RNG.normal(size=(12, 4)).astype(np.float32), RNG.integers(-2, 6, shape)
    cotangent = RNG.normal(size=(*shape, 4)).astype(np.float32)
    expected = np.zeros_like(table)
    np.add.at(expected, ids, cotangent)
    with jax.set_mesh(make_mesh(mesh, 8)):
        found, gradient = on_a_gpu(look_up, table, ids, cotangent)
    np.testing.assert_array_equal(found, table[ids])
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_each_row_of_a_batch_may_be_its_own_table():
    x, ids = RNG.normal(size=(3, 5, 4)).astype(jnp.bfloat16), RNG.integers(5, size=(3, 6))
    cotangent = RNG.integers(9, size=(3, 6, 4)).astype(jnp.bfloat16)
    expected, index = np.zeros(x.shape), (np.arange(3)[:, None], ids)
    np.add.at(expected, index, cotangent.astype(float))
    found, gradient = on_a_gpu(look_up_in_rows, x, ids, cotangent)
    np.testing.assert_array_equal(found, x[index])
    np.testing.assert_array_equal(gradient, expected.astype(jnp.bfloat16), strict=True)
