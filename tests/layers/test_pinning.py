"""The derivatives that are spelled out for speed equal those that jax derives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.harness import assert_close, layout, normal

from lm.inference.decoding import device
from lm.layers import recurrent
from lm.layers.device import pinned, product
from lm.xla import compiler_options

POSITIONS = (layout("aaabb.", "..aaaa", "aaaaaa") + np.array([[0], [0], [3]])).T[..., None]
MARKS = POSITIONS == 0, POSITIONS >= 0


def lstm(recur):
    def run(drive, kernel, h, c):
        (h, c), outputs = recur(recurrent.lstm_cell, drive, kernel, (h, c), MARKS)
        return outputs * h + c

    return run


@pytest.mark.parametrize(
    ("ours", "derived", "shapes"),
    [
        (product, jnp.matmul, [(5, 3), (3, 4)]),
        (lstm(recurrent._recur), lstm(recurrent._steps), [(6, 3, 8), (2, 8), (3, 2), (3, 2)]),
    ],
    ids=["product", "lstm"],
)
def test_in_reverse_and_forward_mode_and_to_the_second_order(ours, derived, shapes):
    inputs = [normal(*shape) for shape in shapes]

    def derivatives(function):
        gradient = jax.grad(lambda inputs: jnp.sum(jnp.sin(function(*inputs))))
        frozen = jax.grad(lambda x: jnp.sum(jnp.sin(function(x, *inputs[1:]))))
        return jax.jit(lambda: (jax.jvp(gradient, [inputs], [inputs]), frozen(inputs[0])))()

    jax.tree.map(assert_close, derivatives(ours), derivatives(derived))


def test_a_pin_outlives_the_compiler_only_with_the_trainers_options():
    lowered = jax.jit(lambda x: pinned(jnp.cos(x))[:, None] * x).lower(normal(8))
    assert "opt-barrier" in lowered.compile(compiler_options()).as_text()
    assert "opt-barrier" not in lowered.compile().as_text()


def test_a_pin_outlives_the_compiler_in_a_decoding_loop():
    def step(x, backend):
        return pinned(backend.xp.cos(x))[:, None] * x

    assert "opt-barrier" in device.compiled(step).lower(normal(8), device).compile().as_text()
