import numpy as np
import pytest

from lm.errors import UserError
from lm.inference import WordVectors
from lm.inference.vectors import token_words
from lm.saved.vectors import table_from_vectors
from lm.text import fit_tokenizer
from lm.text.plain import WordTokenizer
from support import made_up_prose

WORDS = [*"abcdefghijkl", "A", "Zed"]
VECTORS = WordVectors(WORDS, np.random.default_rng(0).standard_normal((len(WORDS), 3), "f"))


@pytest.fixture(scope="module")
def gensim():
    keyed = pytest.importorskip("gensim.models").KeyedVectors(3)
    keyed.add_vectors(WORDS, VECTORS.vectors)
    return keyed


def assert_same(ours, theirs):
    assert [word for word, _ in ours] == [word for word, _ in theirs]
    np.testing.assert_allclose([c for _, c in ours], [c for _, c in theirs], atol=1e-6)


@pytest.mark.peer
def test_queries_equal_gensims(gensim):
    assert_same(VECTORS.neighbours("A", top=99), gensim.most_similar("A", topn=99))
    assert_same(VECTORS.analogy("b", "c", "d", 5), gensim.most_similar(["c", "d"], ["b"], topn=5))
    assert VECTORS.similarity("a", "zed") == pytest.approx(gensim.similarity("a", "Zed"), abs=1e-6)


@pytest.mark.peer
def test_benchmarks_equal_gensims(gensim, tmp_path):
    rng = np.random.default_rng(0)
    words = [*"abcdefghijkL", "zed", "unknown"]
    pairs, questions = tmp_path / "pairs.txt", tmp_path / "questions.txt"
    rows = [[*rng.choice(words, 2, replace=False), str(rng.integers(5))] for _ in range(40)]
    # gensim's cosine is not exactly symmetric, so no pair may come in both orders.
    pairs.write_text("".join("\t".join([*sorted(row[:2]), row[2]]) + "\n" for row in rows))
    lines = [" ".join(rng.choice(words, 4, replace=False)) for _ in range(300)]
    questions.write_text("\n".join([": one", *lines[:100], ": two", *lines[100:]]))

    ours, (pearson, spearman, unknown) = VECTORS.evaluate(pairs), gensim.evaluate_word_pairs(pairs)
    assert (ours.pearson, ours.spearman) == pytest.approx((pearson[0], spearman[0]), abs=1e-5)
    assert 100 * ours.skipped / 40 == pytest.approx(unknown) and ours.skipped
    ours, (accuracy, sections) = (
        VECTORS.evaluate(questions),
        gensim.evaluate_word_analogies(questions),
    )
    assert ours.accuracy == pytest.approx(accuracy) and accuracy > 0
    right, wrong = (len(sections[0][key]) for key in ("correct", "incorrect"))
    assert ours.sections["one"] == pytest.approx(right / (right + wrong))
    assert ours.examples + ours.skipped == 300


def test_a_text_is_the_mean_of_its_known_words():
    expected = [VECTORS.vectors[[1, 2]].mean(0), np.zeros(3), np.zeros(3)]
    np.testing.assert_allclose(VECTORS.embed(["B, what (c)?", "what", ""]), expected)


def test_an_unknown_word_gets_a_suggestion():
    with pytest.raises(UserError, match=r"no vector for 'Zedd'\. Did you mean 'Zed'"):
        VECTORS.neighbours("Zedd")


def test_a_subword_table_is_searched_by_whole_words():
    text = made_up_prose(200)
    tokenizer = fit_tokenizer([text], len(text), "bpe")
    names = token_words(tokenizer)
    assert len(set(names.values())) == len(names) == tokenizer.vocab_size - 2
    assert all(len(name.split()) == 1 for name in names.values())
    ids = {name: id for id, name in names.items()}
    assert [ids["the"]] == tokenizer.encode(" the").tolist()
    assert [ids["##the"]] == tokenizer.encode("the").tolist()


def test_a_table_starts_from_the_vectors_that_there_are():
    tokenizer, noise = WordTokenizer(["b", "new", "zed"]), np.random.default_rng(0).random((6, 3))
    table = table_from_vectors(VECTORS, tokenizer, noise)
    np.testing.assert_allclose(table[[3, 5]], VECTORS.vectors[[1, -1]])
    np.testing.assert_allclose(table[4], noise[4] * table[[3, 5]].std() / noise.std(), rtol=1e-5)
    with pytest.raises(UserError, match=r"Set model\.width=3"):
        table_from_vectors(VECTORS, tokenizer, np.ones((6, 4)))
    with pytest.raises(UserError, match="none of the model's tokens"):
        table_from_vectors(VECTORS, WordTokenizer(["x", "y", "z"]), noise)
