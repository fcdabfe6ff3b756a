"""The compiled loop, against the same network read afresh for every token."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest
from layers.harness import WIDTH, count, normal, random_params
from scipy import stats
from toy_models import Rule

from lm.inference import Decoding, beam_search, sample
from lm.inference.decoding.sampling import sample_gradually
from lm.inference.decoding.search import last
from lm.inference.mixture import Mixture
from lm.layers import LSTM, Attention, CrossAttention
from lm.models import Decoder, NeuralLM

VOCAB, CONTEXT, END = 11, 24, 0
PROMPTS = [np.array([1]), np.array([2, 3, 4, 5, 6, 7, 8]), np.array([9, 3, 1])]
GREEDY, BEAMS = Decoding(22, temperature=0), Decoding(22, beams=3)  # Both outgrow the context.


@pytest.fixture(scope="module")
def model():
    mixers = {"attention": Attention(heads=2, kv_heads=1), "lstm": LSTM(WIDTH)}
    decoder = Decoder(VOCAB, CONTEXT, WIDTH, 2, mixers, "attention,lstm", None, tied=False)
    return NeuralLM(decoder, random_params(decoder, count(1, 4), count(1, 4)))


@jax.jit
def one_pass(model, tokens):
    bound = model.decoder.bind({"params": model.params})
    memory = {"memory": model.memory, "memory_mask": model.memory_mask}
    return bound.logits(bound.read(tokens, count(1, model.context), **memory).final)


def uncached(model):
    def predict(history):
        logits = one_pass(model, np.resize(history, (1, model.context)))
        return np.asarray(logits, float)[0, len(history) - 1]

    return Rule(predict, VOCAB, model.context)


@pytest.fixture(scope="module")
def oracle(model):
    return uncached(model)


def assert_same(found, expected):
    assert [row.tokens.tolist() for row in found] == [row.tokens.tolist() for row in expected]
    assert [row.score for row in found] == pytest.approx([row.score for row in expected], rel=1e-4)


def test_cached_greedy_decoding_of_a_batch_equals_uncached(model, oracle):
    assert_same(sample(model, PROMPTS, GREEDY), [sample(oracle, [p], GREEDY)[0] for p in PROMPTS])


@pytest.mark.parametrize("tokens", [22, 80])  # In a cache shorter than the context, and beyond it.
def test_a_long_context_that_is_read_in_buckets_equals_uncached(tokens):
    decoder = Decoder(VOCAB, 72, WIDTH, 1, Attention(heads=2), mlp=None, tied=False)
    model = NeuralLM(decoder, random_params(decoder, count(1, 4), count(1, 4)))
    decoding = Decoding(tokens, beams=2)
    for beams, prompt in zip(beam_search(model, PROMPTS, decoding), PROMPTS, strict=True):
        assert_same(beams, beam_search(uncached(model), [prompt], decoding)[0])


@pytest.mark.parametrize("mixed", [False, True])
def test_cached_beams_equal_uncached(model, oracle, mixed):
    reader = Mixture([model], [1.0]) if mixed else model  # A mixture steps it from the host.
    decoding = dataclasses.replace(BEAMS, repetition_penalty=1.2, no_repeat_ngram_size=2)
    found = beam_search(reader, PROMPTS, decoding)
    for beams, prompt in zip(found, PROMPTS, strict=True):
        assert_same(beams, beam_search(oracle, [prompt], decoding)[0])


def test_a_sampled_row_does_not_depend_on_its_batch(model):
    decoding = Decoding(30, seed=5)
    alone = [sample(model, [p, p[:0], p[:0]], decoding)[0] for p in PROMPTS]
    assert_same(sample(model, PROMPTS, decoding), alone)
    assert len({tuple(row.tokens) for row in alone}) == 3


class Unigram(NamedTuple):
    """The least that the compiled loop needs: a pytree whose step can be traced."""

    logprobs: np.ndarray
    traceable, vocab_size, context = True, 5, None

    def start(self, prompt, mask, capacity):
        return self.step((), prompt)

    def step(self, state, token):
        return self.logprobs + np.zeros((len(token), 1)), state


def test_frequencies_fit_the_truncated_distribution():
    # Squared, the shares are 1, 25, 4, 9 and 4. Of the equal two, the nucleus needs the first.
    model = Unigram(np.log(np.array([1, 5, 2, 3, 2]) / 13))
    decoding = Decoding(100, temperature=0.5, top_k=4, top_p=0.85)
    rows = sample(model, PROMPTS[:1] * 30, decoding, draws=range(30))
    counts = np.bincount(np.concatenate([row.tokens for row in rows]), minlength=5)
    assert counts[0] == counts[4] == 0
    assert stats.chisquare(counts[1:4], 3000 * np.array([25, 4, 9]) / 38).pvalue > 0.01


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_other_lengths_seeds_temperatures_and_weights_compile_nothing(model, compilations):
    sample(model, PROMPTS, GREEDY)
    compilations.clear()
    other = NeuralLM(model.decoder.clone(), jax.tree.map(np.negative, model.params))
    for length in range(1, 17):
        decoding = Decoding(20 + length // 2, temperature=length / 8, seed=length)
        sample(other, [np.ones(length, int)] * 3, decoding)
    assert not compilations
    jax.jit(lambda x: x + 1)(1)
    assert compilations


def test_sliding_a_short_context_compiles_nothing(compilations):
    decoder = Decoder(VOCAB, 64, WIDTH, 1, Attention(heads=2), mlp=None)
    model = NeuralLM(decoder, random_params(decoder, count(1, 4), count(1, 4)))
    stages = sample_gradually(model, PROMPTS[:1], Decoding(100))
    next(rows for rows in stages if len(rows[0].tokens) > 30)
    compilations.clear()
    assert len(last(stages)[0].tokens) == 100
    assert not compilations


def test_beams_read_their_own_source_and_a_new_one_compiles_nothing(compilations):
    decoder = Decoder(VOCAB, CONTEXT, WIDTH, 1, mlp=None, cross=CrossAttention(), tied=False)
    mask, tokens = np.arange(5) < np.array([[5], [2]]), count(2, 4)

    class Whole:
        def init(self, key):
            def run(bound):
                return bound.logits(bound.read(tokens, tokens, memory=memory, memory_mask=mask)[0])

            return decoder.init(key, method=run)

    memory, decoding = normal(2, 5, WIDTH), Decoding(10, beams=3)
    model = NeuralLM(decoder, random_params(Whole()), memory=-memory, memory_mask=mask)
    beam_search(model, PROMPTS[:1] * 2, decoding, [END])
    compilations.clear()
    found = beam_search(dataclasses.replace(model, memory=memory), PROMPTS[:1] * 2, decoding, [END])
    assert not compilations
    for row, beams in enumerate(found):
        oracle = uncached(dataclasses.replace(model, memory=memory[[row]], memory_mask=mask[[row]]))
        assert_same(beams, beam_search(oracle, PROMPTS[:1], decoding, [END])[0])


def test_weights_that_are_not_finite_are_reported(model):
    broken = NeuralLM(model.decoder, jax.tree.map(lambda x: x * np.nan, model.params))
    with pytest.raises(ValueError, match="weights are finite"):
        sample(broken, PROMPTS, GREEDY)
