import jax
import numpy as np
import pytest
from layers.harness import assert_close, layout, random_params

from lm.data import TokenBatch
from lm.models import Decoder, likelihood, token_logprobs
from lm.tasks import NextToken


@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_in_chunks_equals_the_whole_and_holds_less(tied, monkeypatch):
    vocab_size, positions = 500, layout("aaaaaaabbbbbbbbbbbbbb", "aaaaaaaaaaaaaaaaa....")
    inputs, targets = np.random.default_rng(0).integers(vocab_size, size=(2, *positions.shape))
    model = Decoder(vocab_size, 21, width=4, layers=0, tied=tied, output_bias=True)
    params, batch = random_params(model, inputs, positions), TokenBatch(inputs, targets, positions)

    def run():
        def mean(params):
            total, weight = NextToken(model).loss(params, None, batch, None)[0]["loss"]
            return total / weight

        program = jax.jit(jax.value_and_grad(mean)).lower(params).compile()
        results = jax.jit(mean)(params), program(params)
        return jax.tree.leaves(results), program.memory_analysis().temp_size_in_bytes

    whole, whole_bytes = run()
    monkeypatch.setitem(likelihood.MOST_LOGITS, "cpu", 6 * vocab_size)
    chunked, chunked_bytes = run()
    for found, expected in zip(chunked, whole, strict=True):
        assert_close(found, expected)
    assert chunked_bytes < 4 * positions.size * vocab_size <= whole_bytes


def test_token_logprobs_and_their_gradient_equal_a_log_softmax_and_hold_less(monkeypatch):
    vocab_size, positions = 500, layout("aaaaaaabbbbbbbbbbbbbb", "aaaaaaaaaaaaaaaaa....")
    inputs, targets = np.random.default_rng(0).integers(vocab_size, size=(2, *positions.shape))
    targets[:, :3] = -1
    model = Decoder(vocab_size, 21, width=4, layers=0)
    params = random_params(model, inputs, positions)

    def plain(params):
        every = jax.nn.log_softmax(model.apply({"params": params}, inputs, positions)[0])
        return (every * jax.nn.one_hot(targets, vocab_size)).sum(-1) * (positions >= 0)

    def run(logprobs):
        gradient = jax.grad(lambda p: (logprobs(p) ** 2).sum())
        program = jax.jit(lambda p: (logprobs(p), gradient(p))).lower(params).compile()
        return jax.tree.leaves(program(params)), program.memory_analysis().temp_size_in_bytes

    def ours(params):
        return token_logprobs(model, params, inputs, targets, positions)

    (expected, _), (whole, _) = run(plain), run(ours)
    monkeypatch.setitem(likelihood.MOST_LOGITS, "cpu", 6 * vocab_size)
    chunked, held = run(ours)
    for found, wanted in zip(whole + chunked, 2 * expected, strict=True):
        assert_close(found, wanted, 2e-4)
    assert held < 4 * positions.size * vocab_size
