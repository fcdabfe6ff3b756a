"""The Pallas kernels, interpreted, against the plain form: outputs and gradients."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.harness import assert_close, bare, layout, normal, random_params

from lm.layers import Attention, Buckets, Context, LocalAttention, Rotary, fused
from lm.training.sharding import MeshShape, make_mesh

# Longer than two blocks and a multiple of none, with a document across an edge, and a gap.
ROWS = ["a" * 40 + "b" * 60 + "..." + "b" * 20 + "c" * 9 + "." * 8, "a" * 140]
POSITIONS = layout(*ROWS)
X = normal(2, 140, 32)


def output_and_gradients(mixer, causal=True, encoding=None):
    stack = bare(mixer, encoding or Rotary())
    state, ctx = stack.init_state(2, 32, 0, X.dtype), Context(POSITIONS, causal=causal)
    real = (POSITIONS >= 0)[..., None]

    def both(params, x):
        y, back = jax.vjp(
            lambda params, x: stack.apply({"params": params}, x, state, ctx).layers[-1] * real,
            params,
            x,
        )
        return y, back(jnp.asarray(normal(*X.shape, seed=1)))

    return jax.tree.leaves(jax.jit(both)(random_params(stack, X, state, ctx), X))


@pytest.mark.parametrize(
    ("kernel", "causal", "window"),
    [
        ("flash", True, 0),
        ("flash", False, 0),
        ("flash", False, 30),
        ("splash", True, 30),
        ("splash", False, 0),
    ],
)
def test_a_kernel_equals_the_plain_form(kernel, causal, window, caplog):
    def mixer(kernel):
        settings = {"heads": 4, "kv_heads": 2, "kernel": kernel}
        return LocalAttention(window=window, **settings) if window else Attention(**settings)

    fused._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "lm"):
        found = output_and_gradients(mixer(kernel), causal)
    assert caplog.messages == [f"Attention is fused, with the {kernel} kernel."]
    for ours, plain in zip(found, output_and_gradients(mixer("plain"), causal), strict=True):
        assert_close(ours, plain, 2e-4)


def test_each_device_runs_the_kernel_on_its_own_rows_and_heads():
    query, keys, values = (
        normal(2, 140, heads, 8, seed=heads + i) for i, heads in enumerate((4, 2, 2))
    )

    def attend():
        return fused.attend("flash", query, keys, values, Context(POSITIONS), window=50)

    alone = jax.jit(attend)()
    with jax.set_mesh(make_mesh(MeshShape(2, 1, 2), batch_size=2)):
        spread = jax.jit(attend)()
    assert spread.addressable_shards[0].data.shape == (1, 140, 2, 8)
    assert_close(spread, alone)


@pytest.mark.parametrize(
    ("kernel", "encoding", "width", "obstacle"),
    [
        ("flash", Buckets(), 16, "positions that bias the scores"),
        ("flash", Rotary(), 12, "heads of width 12"),
        ("cudnn", Rotary(), 16, "a CPU"),
    ],
)
def test_an_obstacle_means_the_plain_form_and_one_line(kernel, encoding, width, obstacle, caplog):
    fused._log_once.cache_clear()
    query, ctx = np.zeros((2, 140, 4, width)), Context(POSITIONS, encoding=encoding)
    with caplog.at_level(logging.INFO, "lm"):
        assert [fused.choose(kernel, query, ctx, "") for _ in range(2)] == ["plain"] * 2
    assert caplog.messages == [
        f"Attention is not fused: the {kernel} kernel cannot take {obstacle}."
    ]
