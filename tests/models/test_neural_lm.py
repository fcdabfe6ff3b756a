"""A decoder as a `LanguageModel`."""

import threading

import jax
import numpy as np
import pytest
from layers.harness import WIDTH, assert_close, count, random_params
from scipy.special import log_softmax

from lm import xla
from lm.errors import UserError
from lm.layers import (
    LSTM,
    RNN,
    Attention,
    Convolution,
    LocalAttention,
    StridedAttention,
    TopKBlockAttention,
    Window,
)
from lm.models import Decoder, NeuralLM, neural_lm

VOCAB, CONTEXT = 11, 12
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(3, CONTEXT + 1))


def language_model(streams=False, context=CONTEXT, layers=1, **settings):
    decoder = Decoder(VOCAB, context, WIDTH, layers, mlp=None, **settings)
    return NeuralLM(decoder, random_params(decoder, TOKENS, count(*TOKENS.shape)), streams)


def first(*lengths, of=CONTEXT + 1):
    return np.arange(of) < np.array(lengths)[:, None]


@pytest.mark.parametrize("streams", [False, True])
def test_score_equals_one_pass_and_equals_start_and_step(streams, monkeypatch):
    monkeypatch.setattr(neural_lm, "_STREAM_CHUNK", 4)
    monkeypatch.setattr(neural_lm, "_OUTPUT_ROWS", 16)
    if streams:
        mixers = {"rnn": RNN(), "local": LocalAttention(window=6)}
        model = language_model(True, 3, 2, mixer=mixers, pattern="rnn,local")
    else:
        model = language_model(positions="learned")
    assert model.context == (None if streams else CONTEXT)
    apply = jax.jit(model.decoder.apply)
    expected = log_softmax(
        apply({"params": model.params}, TOKENS[:, :-1], count(3, CONTEXT))[0], -1
    )

    mask = first(13, 6, 1)
    scores = model.score(np.where(mask, TOKENS, -100), mask)
    targets = np.take_along_axis(expected, TOKENS[:, 1:, None], -1)[..., 0]
    assert_close(scores, targets * mask[:, 1:])

    tokens, chosen = TOKENS.copy(), np.arange(CONTEXT + 1) % 3 == 0
    tokens[0, -1] = expected[0, -1].argmax()
    scores, likeliest = model.score_at(tokens, mask, np.tile(chosen, (3, 1)))
    targets = np.take_along_axis(expected, tokens[:, 1:, None], -1)[..., 0]
    assert_close(scores, targets * (mask & chosen)[:, 1:])
    assert (likeliest == (mask & chosen)[:, 1:] & (tokens[:, 1:] == expected.argmax(-1))).all()

    rows, lengths = np.arange(3), np.array([7, 4, 1])  # After, at and before a chunk's end.
    logprobs, state = model.start(TOKENS[:, :8], first(*lengths, of=8), CONTEXT)
    for _ in range(5):
        assert_close(logprobs, expected[rows, lengths - 1])
        rows, lengths, state = jax.tree.map(
            lambda x: np.asarray(x)[[1, 2, 0]], (rows, lengths, state)
        )
        logprobs, state = model.step(state, TOKENS[rows, lengths])
        lengths += 1
    assert_close(logprobs, expected[rows, lengths - 1])


@pytest.mark.parametrize("length", [1, 5])
def test_rows_with_nothing_to_predict_score_zero(length):
    scores = language_model().score(TOKENS[:, :length], first(1, 1, 0, of=length))
    np.testing.assert_array_equal(scores, np.zeros((3, length - 1), np.float32), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.start(TOKENS, first(13, 1, 1), 20), "13 tokens exceed the context of 12"),
        (lambda m: m.start(TOKENS, first(5, 1, 1), 4), "capacity of 4"),
        (lambda m: m.start(TOKENS, first(0, 0, 0), 4), "prompt is empty"),
        (lambda m: m.score([[0, VOCAB]], [[True, True]]), "from 0 to 10"),
        (lambda m: m.start([[-1]], [[True]], 4), "from 0 to 10"),
        (lambda m: NeuralLM(m.decoder, m.params, streams=True), "cannot stream"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(UserError, match=message):
        call(language_model())


@pytest.mark.parametrize(
    ("mixer", "positions", "streams"),
    [
        (LSTM(), "none", True),
        (RNN(), "rotary", True),
        (Convolution(), "none", True),
        (Window(), "none", True),
        (LocalAttention(), "buckets", True),
        (LocalAttention(), "learned", False),
        (LSTM(), "sinusoidal", False),
        (Attention(), "rotary", False),
        (StridedAttention(), "rotary", False),
        (TopKBlockAttention(), "rotary", False),
    ],
)
def test_a_decoder_streams_if_every_state_is_bounded(mixer, positions, streams):
    mixers = {"lstm": LSTM(), "other": mixer}
    decoder = Decoder(VOCAB, CONTEXT, mixer=mixers, pattern="lstm,other", positions=positions)
    assert decoder.streams() is streams


def test_batches_taken_in_pairs_come_in_order_and_an_error_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    together = threading.Barrier(2, timeout=60)
    assert list(xla.in_pairs(lambda n: (together.wait(), n)[1], range(4))) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        list(xla.in_pairs(lambda n: 1 / n, [1, 0, 2]))
