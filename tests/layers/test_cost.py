"""Sparse attention is cheaper in fact, by the compiler's own account. Nothing here is timed."""

import math

import jax
import numpy as np
import pytest
from layers.harness import WIDTH, count, shapes

from lm import xla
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
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (8192, 32))  # A loop is counted once.
    short, long = (cost(mixer_for(length), length) for length in (1024, 4096))
    for exponent in np.log(long / short) / np.log(4):
        assert low < exponent < high


def temporary_bytes(mixer, length, train, width=128):
    state = mixer.init_state(1, width, 0, np.float32)
    x, ctx = np.zeros((1, length, width), np.float32), Context(count(1, length), train=train)

    def loss(params, x, ctx):
        y, _ = mixer.apply({"params": params}, x, state, ctx, rngs={"dropout": jax.random.key(0)})
        return (y**2).sum()

    step = jax.jit(jax.grad(loss) if train else loss, compiler_options=xla.compiler_options())
    params = shapes(mixer, x, state, ctx.replace(train=False))
    return step.lower(params, x, ctx).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("mixer", "length", "train"),
    [
        (Attention(heads=2), 256, True),
        (Attention(heads=2), 512, False),
        (LocalAttention(heads=2, window=900, dropout=0.1), 256, True),
    ],
)
def test_eight_times_the_length_takes_at_most_ten_times_the_memory(mixer, length, train):
    assert temporary_bytes(mixer, 8 * length, train) <= 10 * temporary_bytes(mixer, length, train)


def test_a_step_of_decoding_makes_no_copy_of_a_window():
    mixer = LocalAttention(heads=2, head_width=64, window=1024)
    state = mixer.init_state(2, WIDTH, 4096, np.float32)
    inputs = np.zeros((2, 1, WIDTH), np.float32), state, Context(count(2, 1))
    step = jax.jit(mixer.apply, donate_argnums=2, compiler_options=xla.compiler_options())
    memory = step.lower({"params": shapes(mixer, *inputs)}, *inputs).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * state.keys.nbytes
    assert memory.temp_size_in_bytes < state.keys.nbytes / 4
