import collections
import gzip
import json
import random

import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from lm.classical import classifiers
from lm.classical.classifiers import newton
from lm.classical.classifiers.features import fit_features
from lm.data import Labelled
from lm.errors import UserError
from lm.kinds.classifier.model import Classifier
from lm.metrics.calibration import temper
from lm.text import fit_tokenizer
from lm.text.plain import split_terms
from support import data_file


def examples(size, seed=0, noise=0.2, shares=(1, 1, 1)):
    rng = random.Random(seed)
    labels = rng.choices("abc", shares, k=size)
    words = [f"{label}w{i}" for label in "abc" for i in range(8)]
    own = {label: words[8 * i : 8 * i + 8] for i, label in enumerate("abc")}
    texts = [
        " ".join(rng.choice(words if rng.random() < noise else own[y]) for _ in range(4))
        for y in labels
    ]
    return Labelled(texts, labels)


@pytest.fixture
def precise(monkeypatch):
    monkeypatch.setattr(newton, "TOLERANCE", 1e-6)


def dense(matrix):
    return matrix.times(np.eye(matrix.shape[1], dtype=np.float32))


def test_terms():
    assert split_terms("Don\u2019t, \uff21b-c 电影ok नमस्ते!") == (
        ["don't", ",", "ab", "-", "c", "电", "影", "ok", "नमस्ते", "!"]
    )


@given(*[st.lists(st.text("ab. 电", max_size=12), min_size=1, max_size=5)] * 2)
def test_counts_are_those_of_brute_force(train, test):
    def ngrams(items, sizes):
        return [tuple(items[i : i + n]) for n in sizes for i in range(len(items) - n + 1)]

    def bag(text):
        words = split_terms(text)
        spelt = (gram for word in set(words) for gram in ngrams(f" {word} ", (2, 3)))
        return collections.Counter([*set(ngrams(words, (1, 2, 3))), *map("".join, spelt)])

    train = [*train, "a"]
    features, x = fit_features(train, 3, 3, tfidf=False, limit=1000)
    # Inner products do not depend on the order of the columns.
    expected = [[sum(n * bag(b)[g] for g, n in bag(a).items()) for b in train] for a in test]
    assert (dense(features.matrix(test)[0]) @ dense(x).T).tolist() == expected


def test_the_limit_keeps_the_commonest_ngrams():
    features, x = fit_features(["a b", "a b c", "a d"], 2, 0, tfidf=False, limit=3)
    kept = [[features.vocabulary[i] for i in ids] for ids in features.words.symbols(np.arange(3))]
    assert kept == [["a"], ["b"], ["a", "b"]] and x.shape == (3, 3)


@pytest.mark.peer
@pytest.mark.usefixtures("precise")
def test_the_svm_is_that_of_scikit_learn():
    text = pytest.importorskip("sklearn.feature_extraction.text")
    svm = pytest.importorskip("sklearn.svm")
    train, test = examples(200, noise=0.7), examples(50, 1)
    vectorizer = text.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    peer = svm.LinearSVC(C=0.5).fit(vectorizer.fit_transform(train.texts), train.labels)
    ours = classifiers.fit_linear(train, characters=0, cost=0.5, bayes=0, balance=0)
    theirs = peer.decision_function(vectorizer.transform(test.texts))
    np.testing.assert_allclose(ours.logits(test.texts), theirs, atol=2e-3)


@pytest.mark.parametrize("name", newton.LOSSES)
@pytest.mark.usefixtures("precise")
def test_newton_reaches_the_minimum(name):
    from scipy import optimize

    data, rng = examples(40, noise=0.7), np.random.default_rng(0)
    x = fit_features(data.texts, 1, 2, True, 10)[1]
    truth = np.eye(3, dtype=np.float32)[data.targets("abc")]
    costs, variances = rng.uniform(1, 3, (40, 1)), rng.uniform(0.5, 2, (x.shape[1] + 1, 3))
    inputs, signs = np.hstack([dense(x), np.ones((40, 1))]), 2 * truth - 1

    def objective(flat):
        weights = flat.reshape(variances.shape)
        short = 1 - signs * (inputs @ weights)
        losses = {
            "logistic": -truth * temper(inputs @ weights, 1),
            "squared_hinge": short.clip(0) ** 2,
            "hinge": np.where(abs(short) < 0.25, (short + 0.25) ** 2, short.clip(0)),
        }
        return (weights**2 / variances).sum() / 2 + (costs * losses[name]).sum()

    start = np.zeros_like(variances)
    found = newton.minimise(x, truth, newton.LOSSES[name], costs, variances, start, 100)
    best = optimize.minimize(objective, start.ravel(), method="L-BFGS-B").fun
    assert objective(found) == pytest.approx(best, rel=1e-3)


def test_tuning_regularises_noisy_data_more():
    def pairs(size, seed, noise):
        rng = np.random.default_rng(seed)
        first, second, tail = rng.integers([6, 6, 50], size=(size, 3)).T
        labels = (first < second) ^ (rng.random(size) < noise)
        texts = [f"a{a} b{b} c{c}" for a, b, c in zip(first, second, tail, strict=True)]
        return Labelled(texts, list(map(str, labels)))

    clean, noisy = (
        classifiers.fit_linear(pairs(500, 0, noise), pairs(300, 1, noise)).chosen["cost"]
        for noise in (0, 0.3)
    )
    assert noisy < clean


def test_balance_finds_more_of_a_rare_class():
    train, test = examples(400, 0, 0.6, (30, 30, 1)), examples(100, 1, 0.6, (0, 0, 1))
    plain, balanced = (
        Classifier(classifiers.fit_linear(train, cost=0.1, balance=b)).evaluate(test).accuracy
        for b in (0, 1)
    )
    assert balanced > plain + 0.1


@pytest.mark.parametrize("averaged", [True, False])
def test_the_perceptron_is_the_textbook_one(averaged):
    data = examples(30, noise=0.8)
    model = classifiers.fit_perceptron(data, seed=3, epochs=2, averaged=averaged)
    x = np.hstack([dense(model.features.matrix(data.texts)[0]), np.ones((30, 1))])
    rng, weights, history = np.random.default_rng(3), np.zeros((x.shape[1], 3)), []
    for row in [*rng.permutation(30), *rng.permutation(30)]:
        true, guess = np.eye(3)[["abc".index(data.labels[row]), (x[row] @ weights).argmax()]]
        weights = weights + np.outer(x[row], true - guess)
        history.append(weights)
    np.testing.assert_allclose(
        model.weights, np.mean(history, 0) if averaged else weights, atol=1e-6
    )


def test_the_evidence_adds_up_to_the_margin_and_survives_saving(tmp_path):
    fitted = classifiers.fit_linear(examples(60), cost=1.0)
    fitted.save(epath.Path(tmp_path))
    model, texts = classifiers.Linear.load(epath.Path(tmp_path)), ["aw1 aw2 aw2 bw9 zzz", ""]
    np.testing.assert_array_equal(model.logits(texts), fitted.logits(texts))
    evidence = model.evidence(texts, np.array([[0, 1], [0, 1]]))
    margins = (model.logits(texts) - model.weights[-1]) @ [1, -1, 0]
    assert [sum(own.values()) for own in evidence] == pytest.approx(margins, abs=1e-5)
    assert evidence[0]["aw2"] > 0 > evidence[0]["bw9"]  # Known by its characters alone.


def test_the_generative_model_is_bayes_rule():
    data = Labelled(["x x y", "x", "y z"], ["a", "a", "b"])
    tokenizer = fit_tokenizer(data.texts, 0, "terms")
    model = classifiers.fit_generative(data, None, tokenizer)
    # Add-one counts of x, y and the end, over 5 tokens that can follow. An unknown word is skipped.
    joint = [2 / 3 * (4 * 2 * 3) / (6 + 5) ** 3, 1 / 3 * (1 * 2 * 2) / (3 + 5) ** 3]
    np.testing.assert_allclose(np.exp(model.logits(["x y never"])), [joint], rtol=1e-5)


def test_the_textbook_word_lists():
    rules = Classifier(classifiers.fit_rules(Labelled("xyz", ["1", "0", "-1"])))
    texts = [f"I {verb} this movie." for verb in ("love", "hate", "saw", "LOVE and hate", "glove")]
    assert [answer.label for answer in rules.predict(texts)] == ["1", "-1", "0", "0", "0"]


def test_lists_from_a_file_hold_phrases(tmp_path):
    path, data = tmp_path / "lists.txt", Labelled("xyz", ["a", "a:b", "c"])
    path.write_text("# Mine\na: not bad\uff0c好看\n\na:b: 3:1, dull\n")
    answers = Classifier(classifiers.fit_rules(data, lists=str(path))).predict(
        ["Not bad!", "很好看", "won 3:1", "bad"]
    )
    assert [answer.label for answer in answers] == ["a", "a", "a:b", "c"]
    assert list(answers[0].words) == ["not bad"]
    path.write_text("a: good\nd: bad\n")
    with pytest.raises(UserError, match=r"lists.txt, line 2: .*labels"):
        classifiers.fit_rules(data, lists=str(path))


def test_lists_are_learned_for_other_labels():
    lists = classifiers.fit_rules(examples(200), size=5).lists
    assert {label: [word[0] for (word,) in own] for label, own in lists.items()} == {
        label: [label] * 5 for label in "abc"
    }


def test_products_by_columns_in_threads_give_the_same_bits(monkeypatch):
    whole = classifiers.fit_linear(examples(60), cost=1.0)
    monkeypatch.setattr("lm.classical.classifiers.features._MANY_ENTRIES", 1)
    by_columns = classifiers.fit_linear(examples(60), cost=1.0)
    np.testing.assert_array_equal(by_columns.weights, whole.weights)


def test_each_newton_step_comes_nearer_to_the_converged_model():
    *early, last = (
        classifiers.fit_linear(examples(60), cost=4.0, max_steps=steps).weights
        for steps in (1, 2, 100)
    )
    one, two = (np.linalg.norm(weights - last) for weights in early)
    assert one > two > 0
    with pytest.raises(UserError, match="max_steps must be at least 1"):
        classifiers.fit_linear(examples(60), cost=1.0, max_steps=0)


def many_labels(count, seed, each=2):
    """A label has three words of its own. A text has two of them, and three that all labels use."""
    rng = random.Random(seed)
    labels = [f"{i:04}" for i in range(count)] * each
    own = (rng.sample([f"{c}{y}{c}" for c in "xyz"], 2) for y in labels)
    shared = [f"w{i}" for i in range(20)]
    return Labelled([" ".join(words + rng.sample(shared, 3)) for words in own], labels)


@pytest.mark.parametrize("loss", newton.LOSSES)
def test_many_labels_have_weights_only_for_their_own_ngrams(tmp_path, loss):
    train, test = many_labels(120, 0), many_labels(120, 1)
    fitted = classifiers.fit_linear(train, cost=1.0, loss=loss)
    x, targets = dense(fitted.features.matrix(train.texts)[0]), train.targets(fitted.labels)
    together = np.eye(120)[targets].T @ x > 0
    assert fitted.parameters == together.sum() + 120
    assert not fitted.weights[:-1].toarray().T[~together].any()
    fitted.save(epath.Path(tmp_path))
    assert (tmp_path / "linear.npz").stat().st_size < 4 * together.size / 5
    model = classifiers.Linear.load(epath.Path(tmp_path))
    np.testing.assert_array_equal(model.logits(test.texts), fitted.logits(test.texts))
    assert Classifier(model).evaluate(test).accuracy > 0.97
    texts = [test.texts[0], ""]
    margins = (model.logits(texts) - model.weights[-1:].toarray())[:, :2] @ [1, -1]
    evidence = model.evidence(texts, np.array([[0, 1], [0, 1]]))
    assert [sum(own.values()) for own in evidence] == pytest.approx(margins, abs=1e-5)
    assert Classifier(model).predict("")[0].words == {}


@pytest.mark.usefixtures("precise")
def test_with_every_label_as_a_rival_it_is_the_svm_on_those_weights():
    from scipy import optimize

    data = examples(30, noise=0.7)
    model = classifiers.fit_linear(data, words=1, characters=0, cost=1.0, balance=0, rivals=9)
    x = np.hstack([dense(model.features.matrix(data.texts)[0]), np.ones((30, 1))])
    truth = np.eye(3)[data.targets("abc")]
    allowed = x.T @ truth > 0

    def scores(flat):
        return x @ (flat[1:].reshape(-1, 3) * allowed) + flat[0]

    def objective(flat):
        return flat @ flat / 2 + ((1 - (2 * truth - 1) * scores(flat)).clip(0) ** 2).sum()

    best = optimize.minimize(objective, np.zeros(allowed.size + 1), method="L-BFGS-B").x
    np.testing.assert_allclose(model.logits(data.texts), scores(best), atol=5e-3)


@pytest.mark.peer
@pytest.mark.data
def test_with_many_labels_it_is_level_with_the_svm_of_scikit_learn():
    """Which of 150 paragraphs a question of SQuAD is about, from two questions about each."""
    text = pytest.importorskip("sklearn.feature_extraction.text")
    svm, pipeline = pytest.importorskip("sklearn.svm"), pytest.importorskip("sklearn.pipeline")
    articles = json.loads(gzip.decompress(data_file("squad/dev-v1.1.json.gz").read_bytes()))["data"]
    paragraphs = [p["qas"] for article in articles for p in article["paragraphs"]][-150:]
    train, test = (
        Labelled(*zip(*rows, strict=True))
        for part in (slice(2), slice(2, None))
        for rows in [[(q["question"], str(y)) for y, qs in enumerate(paragraphs) for q in qs[part]]]
    )
    words = text.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = text.TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    peer = pipeline.make_pipeline(pipeline.make_union(words, characters), svm.LinearSVC())
    theirs = peer.fit(train.texts, train.labels).score(test.texts, test.labels)
    cost = classifiers.fit_linear(*train.hold_out()).chosen["cost"]
    ours = Classifier(classifiers.fit_linear(train, cost=cost)).evaluate(test).accuracy
    assert ours >= theirs - 0.005
