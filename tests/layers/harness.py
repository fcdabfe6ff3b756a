"""Runs modules on random weights, with as little compilation as possible."""

import jax
import numpy as np
import pytest

from lm.layers import Block, Context, Positions, Stack

WIDTH = 16


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These programs are tiny and run once, so optimising them is most of the tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def count(rows, length):
    return np.tile(np.arange(length, dtype=np.int32), (rows, 1))


def layout(*rows):
    """Positions from pictures such as "aaa..bb": a letter for each document, and dots to pad."""
    return np.array(
        [[-1 if c == "." else row[:i].count(c) for i, c in enumerate(row)] for row in rows],
        np.int32,
    )


def shapes(module, *inputs):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs)).get("params", {})


def random_params(module, *inputs):
    """Weights that all matter: real initial values hold zeros, ones and tiny tables."""
    rng = np.random.default_rng(1)

    def draw(leaf):
        scale = leaf.shape[0] ** -0.5 if leaf.ndim > 1 else 0.7
        return scale * rng.standard_normal(leaf.shape, np.float32)

    return jax.tree.map(draw, shapes(module, *inputs))


def run_stack(stack, x, positions, causal=True, capacity=0):
    """The output of one pass, and the random weights that gave it."""
    state = stack.init_state(len(x), x.shape[-1], capacity, x.dtype)
    inputs = x, state, Context(positions, causal=causal)
    params = random_params(stack, *inputs)
    return np.asarray(jax.jit(stack.apply)({"params": params}, *inputs).layers[-1]), params


def bare(mixer, encoding=None, length=0):
    """A stack that is nothing but `mixer` under `encoding`."""
    return Stack([Block(mixer, norm="none", residual=False)], encoding or Positions(), length)


def assert_close(actual, expected, tolerance=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)
