import dataclasses
import functools
import math

import numpy as np
import pytest
from toy_models import constant, counted

from lm.data import Corpus
from lm.errors import UserError
from lm.experiment.comparing import compare
from lm.inference import TextModel, evaluate
from lm.kinds.language_model.compare import information_lost, unit_sizes
from lm.metrics.intervals import resample_ratios
from lm.text import ByteTokenizer
from lm.text.plain import CharTokenizer, WordTokenizer
from support import made_up_prose

TRAIN, TEST = made_up_prose(300), made_up_prose(150, seed=1)


def lines(text=TEST):
    return Corpus.from_text(text, "lines")


def table(comparison):
    return [(row.model, row.group, row.rank, row.verdict) for row in comparison.models]


def test_one_vocabulary_is_ranked_by_perplexity():
    unigram, bigram = counted(TRAIN, 1, name="1"), counted(TRAIN, 2, name="2")
    result = compare([unigram, bigram, dataclasses.replace(bigram, name="twin")], lines())
    assert (result.measure, result.notes, result.units) == ("perplexity", (), 100)
    assert table(result) == [
        ("2", 1, 1, "best"),
        ("twin", 1, 1, "cannot tell"),
        ("1", 1, 3, "worse"),
    ]
    best, twin, worst = result.models
    assert worst.evaluation == evaluate(unigram, lines())
    assert worst.difference == worst.evaluation.perplexity - best.evaluation.perplexity
    assert worst.interval.low < worst.value < worst.interval.high
    assert twin.difference_interval == (0, 0)


@pytest.mark.parametrize("split", ["file", "lines"])
def test_other_tokenizers_are_ranked_by_bits_per_byte(split):
    # Characters have the lower perplexity per token, and yet are the worse model.
    chars = counted(TRAIN, 2, split, kind="chars", name="chars")
    bpe = counted(TRAIN, 2, split, kind="bpe", name="bpe")
    result = compare([chars, bpe], Corpus.from_text(TEST, split))
    assert table(result) == [("bpe", 1, 1, "best"), ("chars", 1, 2, "worse")]
    assert result.models[1].evaluation.perplexity < result.models[0].evaluation.perplexity
    assert result.measure == "bits_per_byte" and "not comparable" in result.notes[0]
    for row in result.models:
        assert np.mean(row.interval) == pytest.approx(row.evaluation.bits_per_byte, rel=0.003)


@pytest.mark.parametrize(
    ("settings", "text", "cause"),
    [
        ({"vocab_size": 5}, TEST, "unknown tokens"),
        ({"lowercase": True, "kind": "bytes"}, TEST.title(), "case of"),
        ({}, TEST.replace(" .", "\t."), "150 line breaks or other runs of white space"),
    ],
)
def test_a_model_that_pays_for_less_is_not_ranked_with_the_others(settings, text, cause):
    honest = [counted(TRAIN, n, kind="bytes", name=str(n)) for n in (1, 2)]
    result = compare([counted(TRAIN, 3, name="cheap", **settings), *honest], lines(text))
    assert table(result)[2] == ("cheap", 2, None, "not comparable")
    assert result.models[2].value < result.models[0].value
    assert any(note.startswith("cheap") and cause in note for note in result.notes)


def test_closed_vocabularies_are_ranked_together_only_if_they_are_one():
    sizes = {"a": 10, "b": 10, "c": 5}
    models = [counted(TRAIN, vocab_size=size, name=name) for name, size in sizes.items()]
    assert [row.group for row in compare(models, lines()).models] == [1, 1, 2]


def test_words_that_lose_nothing_are_ranked_with_bytes():
    text = "".join(f" {line} <unk> \n" for line in TEST.splitlines())  # As in the Penn Treebank.
    result = compare([counted(TRAIN), counted(TRAIN, kind="bytes")], lines(text))
    assert [row.rank for row in result.models] == [1, 2]


def test_one_stray_character_is_noted_and_bars_nothing():
    models = [counted(TRAIN, kind=kind) for kind in ("chars", "bytes")]
    result = compare(models, lines(3 * TEST + "é"))
    assert [row.rank for row in result.models] == [1, 2]
    assert "too little to matter" in result.notes[-1]


def test_information_lost_by_hand():
    found = information_lost(WordTokenizer(["a"], lowercase=True), lines("A  b <unk>\na <s>\n a\n"))
    assert (found.unknown, found.capitals, found.gaps) == (2, 1, 2)


def test_models_of_different_splits_are_scored_on_one_and_it_is_said(tmp_path):
    (tmp_path / "a.txt").write_text(TEST)
    models = [counted(TRAIN, split=split, name=f"by-{split}") for split in ("lines", "file")]
    for split, used, other in ((None, "file", "lines"), ("lines", "lines", "file")):
        result = compare(models, tmp_path / "a.txt", split)
        assert result.split == used and f"by-{other}" in result.notes[0]
        assert len({row.evaluation.tokens for row in result.models}) == 1


def test_an_infinite_perplexity_comes_last_with_its_cause():
    models = [counted(TRAIN, smoothing="mle", name="mle"), counted(TRAIN, name="kn")]
    result = compare(models, lines(TEST + "the the\n"))
    assert table(result) == [("kn", 1, 1, "best"), ("mle", 1, 2, "worse")]
    assert (result.models[1].value, result.models[1].interval) == (math.inf, None)
    assert result.models[0].interval and "probability zero" in result.notes[0]


def test_a_short_text_gives_no_verdict():
    result = compare([counted(TRAIN, 1), counted(TRAIN, 2)], lines("the cat sees the owl ."))
    assert (result.models[1].verdict, result.models[1].interval) == ("cannot tell", None)
    assert "too short" in result.notes[0]
    with pytest.raises(UserError, match="at least two"):
        compare([counted(TRAIN)], lines())


@pytest.mark.parametrize("kind", ["words", "bpe", "unigram"])
def test_blocks_hold_the_same_text_for_every_tokenizer(kind):
    text = made_up_prose(900)  # Several chunks.
    corpus, tokenizer = Corpus.from_text(text), counted(text, split="file", kind=kind).tokenizer
    counts = unit_sizes(corpus, lambda part: len(tokenizer.encode(part)), 0).astype(int)
    ends = unit_sizes(corpus, len, 0).cumsum().astype(int)
    units = np.split(tokenizer.encode(text), counts.cumsum()[:-1])
    assert len(units) == 100 and ends[-1] == len(text)
    for ids, start, end in zip(units, [0, *ends], ends, strict=False):
        assert tokenizer.decode(ids).split() == text[start:end].split()


@pytest.mark.parametrize("split", ["file", "lines"])
@pytest.mark.parametrize("text", ["猫が川を見る。" * 3000, "a\n" * 19, "a b\n" * 250, "a"])
def test_units_add_up_to_the_whole(text, split):
    corpus = Corpus.from_text(text, split)
    sizes = unit_sizes(corpus, lambda part: len(ByteTokenizer().encode(part)), split == "lines")
    assert sizes.sum() == corpus.summary.bytes and sizes.min() > 0


def test_intervals_cover_the_truth_in_a_text_whose_topics_last(monkeypatch):
    quick = functools.partial(resample_ratios, resamples=500)
    monkeypatch.setattr("lm.kinds.language_model.compare.resample_ratios", quick)
    shares = np.array([[0.6, 0.4], [0.3, 0.7]])
    models = [
        TextModel(constant([0, 0, 0, *share]), CharTokenizer("ab"), 0, name=str(n))
        for n, share in enumerate(shares)
    ]
    for model, share in zip(models, shares, strict=True):
        model.model.score = lambda tokens, mask, p=share: np.log(p)[tokens[:, 1:] % 3]
    first, second = np.exp(-np.log(shares).mean(1))
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        topics = rng.uniform(0.1, 0.9, 200).repeat(15)  # The chance of an `a`, a half on average.
        text = "".join(np.where(rng.random(3000) < topics, "a", "b"))
        best, other = compare(models, Corpus.from_text(text)).models
        low, high = other.difference_interval
        covered.append(low <= (second - first) * (1 if best.model == "0" else -1) <= high)
    assert 0.9 <= np.mean(covered) < 1
