"""The figures that `lm compare` resamples: against their peers, and their intervals' coverage."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from lm.metrics import score_labels, score_translations
from lm.metrics.bleu import chrf_per_sentence
from lm.metrics.classification import label_parts, score_label_sets
from lm.metrics.intervals import bootstrap_interval, bootstrap_p_value
from lm.metrics.regression import score_numbers


def labels(rng, size):
    true = rng.choice(3, size, p=[0.6, 0.3, 0.1])
    guess = np.where(rng.random(size) < 0.6, true, rng.choice(3, size))
    return list(map(str, true)), list(map(str, guess)), rng.uniform(0.8, 1, size)


def marks(rng, size):
    true = rng.random((size, 3)) < [0.5, 0.3, 0.1]
    return true, true ^ (rng.random((size, 3)) < 0.15)


def sets(both):
    return [[list(map(str, np.flatnonzero(row))) for row in side] for side in both]


def numbers(rng, size):
    true = rng.normal(size=size)
    return true.round(1), true + rng.normal(size=size)


PARTS = {
    "labels": lambda *how: label_parts(*labels(*how)),
    "sets": lambda *how: score_label_sets(*sets(marks(*how)), "012").per_example,
    "numbers": lambda *how: score_numbers(*numbers(*how)).per_example,
}


@pytest.mark.peer
def test_figures_are_scikit_learns():
    metrics, rng = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0)
    true, guess, _ = drawn = labels(rng, 200)
    scores = score_labels(*drawn, "0123")
    assert {name: part.value for name, part in label_parts(*drawn).items()} == pytest.approx(
        {
            "f1": metrics.f1_score(true, guess, average="macro"),
            "accuracy": metrics.accuracy_score(true, guess),
            "ece": scores.ece,
        }
    )
    assert (scores.majority_f1, scores.majority_accuracy) == pytest.approx(
        (metrics.f1_score(true, ["0"] * 200, average="macro"), true.count("0") / 200)
    )
    true, guess = both = marks(rng, 200)
    scores, first = score_label_sets(*sets(both), "0123"), np.tile([True, False, False], (200, 1))
    ours = scores.f1, scores.micro_f1, scores.majority_f1, scores.majority_micro_f1
    assert ours == pytest.approx(
        [metrics.f1_score(true, x, average=a) for x in (guess, first) for a in ("macro", "micro")]
    )
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(true, guess))


def test_a_numbers_figures_are_scipys():
    true, guess = numbers(np.random.default_rng(0), 100)
    scores = score_numbers(true + 1e9, guess + 1e9)
    assert (scores.rmse, scores.pearson, scores.spearman) == pytest.approx(
        (
            np.linalg.norm(true - guess) / 10,
            stats.pearsonr(true, guess)[0],
            stats.spearmanr(true, guess)[0],
        )
    )
    assert np.isnan(score_numbers(true, np.full(100, 0.1)).pearson)


def test_chrf_follows_from_its_parts():
    both = ["a small cat", "the dog ran"], ["a big cat", "a dog runs"]
    assert chrf_per_sentence(*both).value == pytest.approx(score_translations(*both).chrf)


def coverage(name, trials, size=200):
    rng = np.random.default_rng(0)
    truth = {metric: part.value for metric, part in PARTS[name](rng, 40_000).items()}
    covered = dict.fromkeys(truth, 0.0)
    for trial in range(trials):
        for metric, part in PARTS[name](rng, size).items():
            resampled = dataclasses.replace(part, resamples=200).resample(trial)
            low, high = bootstrap_interval(resampled, size)
            covered[metric] += (low <= truth[metric] <= high) / trials
    return covered


@pytest.mark.parametrize("name", PARTS)
def test_intervals_cover_the_truth(name):
    assert min(coverage(name, 100).values()) > 0.87


def test_the_p_value_is_near_students_and_agrees_with_the_interval():
    rng = np.random.default_rng(0)
    for mean in (0, 0.2, 0.3, -0.4):
        sample = rng.normal(mean, 1, 50)
        resampled = rng.choice(sample, (10_000, 50)).mean(1)
        p = bootstrap_p_value(resampled, 50)
        assert p == pytest.approx(stats.ttest_1samp(sample, 0).pvalue, abs=0.03)
        assert (p < 0.05) == (np.prod(bootstrap_interval(resampled, 50)) > 0)
    assert bootstrap_p_value(np.zeros(100), 50) == 1
