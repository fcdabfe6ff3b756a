"""Stacked recurrent layers against PyTorch's, with the same weights."""

import jax
import numpy as np
import pytest
from layers.harness import WIDTH, assert_close, count, normal, random_params

from lm.layers import LSTM, RNN, Bidirectional, Block, Context, Stack

pytestmark = pytest.mark.peer


def under_torch_names(params):
    named = {}
    for index, layer in enumerate(params.values()):
        mixer = layer["mixer"]
        ways = {"": mixer.get("forward", mixer), "_reverse": mixer.get("backward")}
        for suffix, cell in ways.items():
            if cell:
                named[f"weight_ih_l{index}{suffix}"] = np.array(cell["input"]["kernel"].T)
                named[f"bias_ih_l{index}{suffix}"] = np.array(cell["input"]["bias"])
                named[f"weight_hh_l{index}{suffix}"] = np.array(cell["recurrent"].T)
    return named


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("kind", [RNN, LSTM])
def test_outputs_and_gradients_match_torch(kind, both_ways):
    torch = pytest.importorskip("torch")
    hidden, lengths = WIDTH // (1 + both_ways), np.array([7, 4, 1])
    real = count(3, 7) < lengths[:, None]
    x, cotangent = normal(3, 7, WIDTH), normal(3, 7, WIDTH, seed=1) * real[..., None]

    mixer = Bidirectional(kind(hidden)) if both_ways else kind(hidden)
    stack = Stack([Block(mixer, norm="none", residual=False)] * 2)
    state = stack.init_state(3, WIDTH, 0, x.dtype)
    ctx = Context(np.where(real, count(3, 7), -1), causal=not both_ways)
    params = random_params(stack, x, state, ctx)

    def loss(params, x):
        y = stack.apply({"params": params}, x, state, ctx).layers[-1]
        return (y * cotangent).sum(), y

    (by_params, by_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)

    peer = getattr(torch.nn, kind.__name__)(WIDTH, hidden, 2, bidirectional=both_ways)
    weights = {name: torch.zeros_like(value) for name, value in peer.state_dict().items()}
    peer.load_state_dict(weights | jax.tree.map(torch.tensor, under_torch_names(params)))
    rnn, inputs = torch.nn.utils.rnn, torch.tensor(x, requires_grad=True)
    outputs, _ = rnn.pad_packed_sequence(
        peer(rnn.pack_padded_sequence(inputs, lengths, True))[0], True
    )
    (outputs * torch.tensor(cotangent)).sum().backward()

    assert_close(np.asarray(y)[real], outputs.detach().numpy()[real])
    assert_close(by_x, inputs.grad.numpy())
    for name, gradient in under_torch_names(by_params).items():
        assert_close(gradient, getattr(peer, name).grad.numpy())
