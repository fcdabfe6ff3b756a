import jax
import numpy as np
import pytest

from lm.data import Corpus, TrainingWindows, ValidationWindows, tokenize_corpus
from lm.data.batches.word2vec import WordBatch, WordWindows, count_words
from lm.tasks import Word2Vec
from lm.text.plain import WordTokenizer

TOKENIZER = WordTokenizer(["a", "b", "c"])  # Their ids are 3, 4 and 5.


def stored(text):
    store = tokenize_corpus(Corpus.from_text(text, "lines"), TOKENIZER)
    return store, count_words(store, TOKENIZER)


def by_loops(params, batch, method, negatives):
    """The loss as the paper writes it, a word at a time."""
    inputs, outputs = params["embedding"], params["output_embedding"]
    losses = []
    for words, documents, reach, noise in zip(*batch, strict=True):
        for i in np.flatnonzero(documents >= 0):
            window = range(max(i - reach[i], 0), min(i + reach[i] + 1, len(words)))
            near = [words[j] for j in window if j != i and documents[j] == documents[i]]
            cases = [(inputs[words[i]], word) for word in near]
            if method == "cbow" and near:
                cases = [(inputs[near].mean(0), words[i])]
            for given, word in cases:
                false = np.mean([np.logaddexp(0, given @ outputs[other]) for other in noise])
                losses.append(np.logaddexp(0, -given @ outputs[word]) + negatives * false)
    return sum(losses), len(losses)


@pytest.mark.parametrize("method", ["skipgram", "cbow"])
def test_the_loss_is_that_of_the_paper(method):
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal((9, 4), "f") for name in ("embedding", "output_embedding")}
    documents = np.array([[0, 0, 0, 1, 2, 2, 2, -1], [0] * 8, [-1] * 8])
    words, reach, noise = rng.integers(9, size=(3, 8)), rng.integers(1, 4, (3, 8)), [[1, 2]] * 3
    batch = WordBatch(words, documents, reach, np.array(noise))
    metrics, _ = jax.jit(Word2Vec(9, method, 4, negatives=3).loss)(params, None, batch, None)
    np.testing.assert_allclose(metrics["loss"], by_loops(params, batch, method, 3), rtol=1e-5)


def test_unknown_words_close_up_and_lines_stay_apart():
    store, counts = stored("a x b\nc y y a\n")
    windows = WordWindows(ValidationWindows(store, 1, 1, 10), counts, 2, subsample=0, noise=1)
    words, documents, *_ = (x[0] for x in windows.batch(0, 0, np.arange(1)))
    assert words[:4].tolist() == [3, 4, 5, 3]
    assert documents.tolist() == [1, 1, 2, 2] + [-1] * 6


def test_the_draws_follow_the_distributions_of_word2vec():
    store, counts = stored(("a " * 90 + "b " * 9 + "c ") * 400)
    windows = WordWindows(TrainingWindows(store, 1, 400, 100), counts, 4, subsample=0.01, noise=100)
    batch = windows.batch(0, 0, np.arange(400))
    shares = np.array([0.9, 0.09, 0.01])
    kept = np.bincount(batch.words[batch.documents >= 0])[3:] / counts[3:]
    expected = np.minimum((np.sqrt(shares / 0.01) + 1) * 0.01 / shares, 1)
    np.testing.assert_allclose(kept, expected, rtol=0.06)
    noise = np.bincount(batch.noise.ravel()) / batch.noise.size
    np.testing.assert_allclose(noise, [0, 0, 0, *shares**0.75 / sum(shares**0.75)], atol=0.006)
    reach = np.bincount(batch.reach.ravel()) / batch.reach.size
    np.testing.assert_allclose(reach, [0, 0.25, 0.25, 0.25, 0.25], atol=0.01)

    rows = np.array([7, 300])
    for part, whole in zip(windows.batch(0, 0, rows), batch, strict=True):
        np.testing.assert_array_equal(part, whole[rows])
    assert not np.array_equal(windows.batch(1, 0, rows).noise, batch.noise[rows])
