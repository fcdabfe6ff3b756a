import jax
import numpy as np
import pytest
from layers.harness import normal
from scipy.special import expit, softmax

from lm.errors import UserError
from lm.layers import AttentiveLSTM, Context

WIDTH, HIDDEN = 6, 5


def by_the_formula(params, attention, x, memory):
    h, c, glimpse, outputs = np.zeros(HIDDEN), np.zeros(HIDDEN), memory.mean(0), []
    for x_t in x:
        total = x_t @ params["input"]["kernel"] + params["input"]["bias"]
        i, f, g, o = np.split(total + np.concatenate([h, glimpse]) @ params["recurrent"], 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(c)
        if attention != "none":
            query = h @ params["query"]
            keys = memory @ params["key"]["kernel"] + params["key"]["bias"]
            is_dot = attention == "dot"
            scores = (
                keys @ query / WIDTH**0.5 if is_dot else np.tanh(keys + query) @ params["energy"]
            )
            glimpse = softmax(scores) @ memory
        outputs.append(np.concatenate([h, glimpse]))
    return np.array(outputs)


@pytest.mark.parametrize("attention", ["additive", "dot", "none"])
def test_it_follows_the_formula_through_padding_and_in_chunks(attention):
    mixer = AttentiveLSTM(HIDDEN, attention)
    x, memory, mask = normal(1, 5, WIDTH), normal(1, 4, WIDTH, seed=1), np.array([[1, 1, 1, 0]]) > 0
    positions, empty = np.array([[0, 1, -1, 2, 3]]), mixer.init_state(1, WIDTH, 0, np.float32)
    first = x[:, :3], empty, Context(positions[:, :3], memory, mask)
    shapes = jax.eval_shape(mixer.init, jax.random.key(0), *first)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=leaf.size), shapes)

    @jax.jit
    def in_two_chunks(variables):
        head, state = mixer.apply(variables, *first)
        # With no memory: the state holds the source and its keys.
        return head, mixer.apply(variables, x[:, 3:], state, Context(positions[:, 3:]))[0]

    real = positions[0] >= 0
    expected = by_the_formula(variables["params"], attention, x[0, real], memory[0, :3])
    np.testing.assert_allclose(
        np.concatenate(in_two_chunks(variables), 1)[0, real], expected, 0, 2e-5
    )


def test_it_needs_a_source_and_a_known_attention():
    mixer = AttentiveLSTM()
    given = normal(1, 2, WIDTH), mixer.init_state(1, WIDTH, 0, np.float32), Context(np.eye(1, 2))
    with pytest.raises(UserError, match="EncoderDecoder"):
        mixer.apply({}, *given)
    with pytest.raises(UserError, match="Did you mean additive"):
        AttentiveLSTM(attention="aditive").init_state(1, WIDTH, 0, np.float32)
