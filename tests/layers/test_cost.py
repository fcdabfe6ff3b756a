"""Sparse attention is cheaper in fact, by the compiler's own account. Nothing here is timed."""

import math

import jax
import numpy as np
import pytest
from layers.harness import WIDTH, count, shapes

from lm.layers import Attention, Context, LocalAttention, StridedAttention, TopKBlockAttention


def cost(mixer, length):
    """Operations and bytes of temporary memory for a forward and backward pass."""
    state = mixer.init_state(1, WIDTH, 0, np.float32)
    x, ctx = np.zeros((1, length, WIDTH), np.float32), Context(count(1, length))

    def loss(params, x, ctx):
        return mixer.apply({"params": params}, x, state, ctx)[0].sum()

    program = jax.jit(jax.grad(loss)).lower(shapes(mixer, x, state, ctx), x, ctx).compile()
    return np.array(
        [program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes]
    )


@pytest.mark.parametrize(
    ("mixer_for", "low", "high"),
    [
        (lambda length: Attention(), 1.9, 2.1),
        (lambda length: LocalAttention(), 0.9, 1.1),
        (lambda length: StridedAttention(stride=math.isqrt(length)), 1.0, 1.6),
        (lambda length: TopKBlockAttention(block=math.isqrt(length) // 4), 1.0, 1.6),
    ],
    ids=["full", "local", "strided", "top-k"],
)
def test_cost_grows_with_this_power_of_the_length(mixer_for, low, high, monkeypatch):
    monkeypatch.setattr("lm.layers.attention.LONGEST_AT_ONCE", 4096)  # A loop is counted once.
    short, long = (cost(mixer_for(length), length) for length in (1024, 4096))
    for exponent in np.log(long / short) / np.log(4):
        assert low < exponent < high
