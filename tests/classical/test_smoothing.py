import collections
import functools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm.classical import counts, fit_ngram, smoothing
from lm.classical.smoothing import SMOOTHINGS
from lm.data import Corpus, tokenize_corpus
from lm.errors import UserError
from lm.text import fit_tokenizer
from lm.text.fit import KINDS
from lm.text.plain import WordTokenizer
from support import data_file, made_up_prose

WORDS = st.sampled_from(["a", "b", "c", "d", "<unk>", "</s>"])
TEXTS = st.lists(st.lists(WORDS, min_size=1, max_size=7).map(" ".join), min_size=1, max_size=8)


def distributions(model, row):
    """`[T, V]`: the probabilities after each token of `row`."""
    rows = np.tile(row, (len(row), 1))
    return np.exp(model.start(rows, np.tri(len(row), dtype=bool), len(row))[0])


def zipfian(lines, seed):
    rng = random.Random(seed)
    words, odds = [f"w{i}" for i in range(300)], [1 / (i + 1) ** 1.5 for i in range(300)]
    return "\n".join(" ".join(rng.choices(words, odds, k=rng.randint(1, 9))) for _ in range(lines))


def documents(text, tokenizer, split):
    if split == "file":
        return [[tokenizer.bos_id, *tokenizer.encode(text).tolist()]]
    return [[*documents(line, tokenizer, "file")[0], tokenizer.eos_id] for line in text.split("\n")]


def ngrams(rows, order):
    """Every n-gram up to `order` that predicts a token."""
    return collections.Counter(
        tuple(row[start:end])
        for row in rows
        for end in range(2, len(row) + 1)
        for start in range(max(end - order, 0), end)
    )


def textbook(rows, order, method, size, setting=0.0):
    """`p(history, token)`, transcribed from Chen and Goodman with dictionaries."""
    seen = ngrams(rows, order)
    if method == "kneser_ney":
        before = collections.Counter(ngram[1:] for ngram in seen)
        bos = rows[0][0]
        seen = {g: c if len(g) == order or g[0] == bos else before[g] for g, c in seen.items()}
    after = collections.defaultdict(dict)
    for ngram, count in seen.items():
        after[ngram[:-1]][ngram[-1]] = count

    @functools.cache
    def discount(length, count):
        if setting or not count:
            return min(setting, count)
        n = collections.Counter(c for g, c in seen.items() if len(g) == length)
        y, k = n[1] / (n[1] + 2 * n[2]), min(count, 3)
        return y if method == "absolute" else k - (k + 1) * y * n[k + 1] / n[k]

    def p(history, token):
        followers = after[history]
        count, total = followers.get(token, 0), sum(followers.values())
        if method == "additive":
            return (count + setting) / (total + setting * size)
        lower = p(history[1:], token) if history else 1 / size
        if not total:
            return lower
        if method in ("mle", "interpolated"):
            weight = setting[len(history)] if method == "interpolated" else 1
            return weight * count / total + (1 - weight) * lower
        freed = sum(discount(len(history) + 1, c) for c in followers.values())
        return (count - discount(len(history) + 1, count) + freed * lower) / total

    return lambda row, end: p(tuple(row[max(end - order + 1, 0) : end]), row[end])


@pytest.mark.parametrize("method", SMOOTHINGS)
@settings(max_examples=25)
@given(
    lines=TEXTS,
    order=st.integers(1, 6),
    split=st.sampled_from(["lines", "file"]),
    history=st.lists(st.integers(0, 99), max_size=5),
)
def test_every_distribution_sums_to_one(fit, method, lines, order, split, history):
    text = "\n".join([*lines, "a"])
    model, tokenizer = fit(text, split, order=order, smoothing=method)
    seen = documents(text, tokenizer, split)[0]
    for row in (seen, seen[1:], [token % model.vocab_size for token in history] + seen[1:]):
        probs = distributions(model, row)
        np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-6)
        assert not probs[:, tokenizer.bos_id].any()
        assert method == "mle" or np.delete(probs, tokenizer.bos_id, axis=1).all()


@pytest.mark.parametrize("split", ["lines", "file"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_tokenizer_will_do(fit, kind, split):
    model, tokenizer = fit(made_up_prose(100), split, kind)
    (row,) = documents(made_up_prose(1, seed=1).strip(), tokenizer, "file")
    probs = distributions(model, row)
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-6)
    assert probs[np.arange(len(row) - 1), row[1:]].mean() > 2 / tokenizer.vocab_size
    assert (probs[-1].argmax() == tokenizer.eos_id) == (split == "lines")


@pytest.mark.parametrize("split", ["lines", "file"])
@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize(
    ("method", "setting"),
    [
        ("mle", {}),
        ("additive", {"pseudocount": 0.3}),
        ("absolute", {}),
        ("absolute", {"discount": 0.6}),
        ("kneser_ney", {}),
        ("kneser_ney", {"discount": 0.6}),
    ],
)
def test_against_the_textbook(fit, method, setting, order, split):
    text = zipfian(600, seed=0)
    model, tokenizer = fit(text, split, order=order, smoothing=method, **setting)
    rows = documents(text, tokenizer, split)
    p = textbook(rows, order, method, tokenizer.vocab_size - 1, *setting.values())
    for row in documents(zipfian(40, seed=1), tokenizer, "lines"):
        found = np.exp(model.score([row], np.ones((1, len(row)), bool))[0])
        np.testing.assert_allclose(found, [p(row, end) for end in range(1, len(row))], rtol=1e-5)


def test_interpolation_weights_are_the_best_for_the_held_out_text(fit, score):
    text, valid = made_up_prose(40), made_up_prose(150, seed=1) + zipfian(20, seed=0)
    model, tokenizer = fit(text, valid=valid, order=3, smoothing="interpolated")
    rows, held_out = (documents(t.strip(), tokenizer, "lines") for t in (text, valid))
    levels = counts.count_ngrams(np.concatenate(rows), 3, tokenizer.vocab_size, tokenizer.bos_id)
    weights = smoothing.fit_weights(levels, np.concatenate(held_out), tokenizer.bos_id)

    def likelihood(weights):
        p = textbook(rows, 3, "interpolated", tokenizer.vocab_size - 1, weights)
        return sum(math.log(p(row, end)) for row in held_out for end in range(1, len(row)))

    def with_prior(weights):
        return likelihood(weights) + np.log(weights * (1 - weights)).sum()

    found = sum(score(model, tokenizer, line).sum() for line in valid.split("\n"))
    assert found == pytest.approx(likelihood(weights), rel=1e-6)
    for nudge in np.concatenate([np.eye(3), -np.eye(3)]):
        assert with_prior(weights + 0.002 * nudge) < with_prior(weights)


@given(
    rows=st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=20), min_size=1, max_size=5),
    block=st.integers(1, 9),
)
def test_counts_do_not_depend_on_where_the_blocks_fall(rows, block):
    rows = [[0, *row] for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counts, "BLOCK", block)
        levels = counts.count_ngrams(np.concatenate(rows), 4, vocab_size=5, bos_id=0)
    found, shorter = {}, [()]
    for level in levels:
        spelt = [(*shorter[key // 5], key % 5) for key in level.keys.tolist()]
        assert [shorter[suffix] for suffix in level.suffixes] == [ngram[1:] for ngram in spelt]
        found |= {ngram: count for ngram, count in zip(spelt, level.counts, strict=True) if count}
        shorter = spelt
    assert found == ngrams(rows, 4)


def test_keys_too_wide_to_pack_are_still_sorted():
    assert counts.sorting_order(np.array([2**62, 0, 2**61, 0])).tolist() == [1, 3, 2, 0]


@pytest.mark.parametrize("text", ["a b", "a b c\n" * 500])
def test_a_small_or_repetitive_corpus_falls_back_and_says_so(fit, caplog, text):
    fit(text, order=3)
    (message,) = caplog.messages
    assert "too small or too repetitive" in message
    assert "order 1, 2, 3" in message


def test_a_varied_corpus_does_not_fall_back(fit, caplog):
    fit(zipfian(600, seed=0), order=3)
    assert not caplog.messages


def test_literal_special_tokens_are_the_unknown_word(fit, score):
    typed, plain = fit("a <s> b </s> c <unk>"), fit("a <unk> b <unk> c <unk>")
    np.testing.assert_array_equal(score(*typed, "a </s> b new"), score(*plain, "a <unk> b <unk>"))


def test_maximum_likelihood_gives_zero_to_just_the_unseen_token(fit, score):
    model, tokenizer = fit("a b\na c", order=2, smoothing="mle")
    np.testing.assert_allclose(np.exp(score(model, tokenizer, "a b c")), [1, 0.5, 0, 1])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"order": 0}, "order must be from 1"),
        ({"order": 10**9}, "order must be from 1"),
        ({"smoothing": "kneser-ney"}, "Did you mean kneser_ney"),
        ({"pseudocount": 0.0}, "above 0"),
        ({"pseudocount": math.nan}, "above 0"),
        ({"discount": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_settings(fit, setting, message):
    with pytest.raises(UserError, match=message):
        fit("a b", **setting)


@pytest.mark.parametrize("setting", ["pseudocount", "discount"])
def test_a_setting_with_no_effect_is_pointed_out(fit, caplog, setting):
    fit("a b", smoothing="mle", **{setting: 0.5})
    assert f"The {setting} has no effect" in caplog.text


def test_interpolation_needs_held_out_text():
    tokenizer = WordTokenizer(["a"])
    store = tokenize_corpus(Corpus.from_text("a a"), tokenizer)
    with pytest.raises(UserError, match="held-out"):
        fit_ngram(store, None, tokenizer, smoothing="interpolated")


@pytest.mark.data
def test_penn_treebank_perplexities_are_kenlms():
    train, test = (
        Corpus(str(data_file(f"ptb/{n}")), "lines") for n in ("train.txt.gz", "test.txt")
    )
    tokenizer = fit_tokenizer((c.text for c in train.chunks()), train.summary.bytes, "words")
    row = counts.read_documents(tokenize_corpus(test, tokenizer), tokenizer.bos_id)[None]
    for order, expected in [(2, 185.70), (3, 148.28), (5, 141.19)]:
        model = fit_ngram(tokenize_corpus(train, tokenizer), None, tokenizer, order)
        scores = model.score(row, np.ones(row.shape, bool))[row[:, 1:] != tokenizer.bos_id]
        assert len(scores) == 82_430
        assert math.exp(-scores.mean()) == pytest.approx(expected, abs=0.01)
