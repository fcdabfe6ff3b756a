import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from lm.models.crf import Chain

LENGTH, TAGS = 6, 3
# Padding, other pieces, two sentences in one row, and a row with no word.
WORDS = np.array([[1] * 6, [0, 1, 0, 1, 1, 0], [1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0], [0] * 6]) > 0
FIRSTS = WORDS & (WORDS.cumsum(1) == 1)
FIRSTS[2, 3] = True


@jax.jit
def answers(chain, tags):
    return chain.log_partition(), chain.log_likelihood(tags), chain.marginals(), chain.viterbi()


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1), (2, 3), (3, 10)])
def test_it_equals_brute_force(seed, scale):
    rng = np.random.default_rng(seed)
    emissions = rng.normal(0, scale, (*WORDS.shape, TAGS))
    transitions, tags = rng.normal(0, scale, (TAGS, TAGS)), rng.integers(-1, TAGS, WORDS.shape)
    found = jax.device_get(answers(Chain(emissions, transitions, WORDS, FIRSTS), tags))
    for row, (partition, likelihood, marginals, best) in enumerate(zip(*found, strict=True)):
        places = np.flatnonzero(WORDS[row])
        paths = np.array(list(itertools.product(range(TAGS), repeat=len(places))), int)
        steps = transitions[paths[:, :-1], paths[:, 1:]] * ~FIRSTS[row, places[1:]]
        scores = emissions[row, places, paths].sum(1) + steps.sum(1)
        fits = ((paths == tags[row, places]) | (tags[row, places] < 0)).all(1)
        chances = np.exp(scores - logsumexp(scores))
        assert partition == pytest.approx(logsumexp(scores), abs=1e-4)
        assert likelihood == pytest.approx(logsumexp(scores[fits]) - logsumexp(scores), abs=1e-4)
        assert best[places].tolist() == paths[scores.argmax()].tolist()
        expected = np.tensordot(chances, np.eye(TAGS)[paths], 1)
        np.testing.assert_allclose(marginals[places], expected, atol=1e-4)
