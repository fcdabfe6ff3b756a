import numpy as np
import pytest
from scipy import stats

from lm.metrics import bootstrap_interval
from lm.metrics.intervals import resample_ratios


@pytest.mark.parametrize("units", [10, 100])
def test_intervals_cover_the_truth_95_times_in_100(units):
    rng, covered = np.random.default_rng(0), []
    for seed in range(500):
        sizes = rng.integers(5, 60, units).astype(float)
        hardness = rng.gamma(9, 0.5, units)  # Shared by the two systems, with a mean of 4.5.
        totals = sizes * (hardness + rng.normal([[0], [0.05]], 0.1, (2, units)))
        first, second = resample_ratios(totals, sizes, 500, seed)
        alone, paired = (bootstrap_interval(x, units) for x in (first, second - first))
        covered.append([alone.low <= 4.5 <= alone.high, paired.low <= 0.05 <= paired.high])
        assert paired.high - paired.low < alone.high - alone.low
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.035)


def test_the_interval_of_a_mean_is_near_students():
    values = np.random.default_rng(0).normal(size=15)
    [resampled] = resample_ratios(values[None], np.ones(15), 50_000)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    interval = bootstrap_interval(resampled, 15)
    assert interval.high - interval.low == pytest.approx(high - low, rel=0.03)


def test_it_is_a_ratio_of_sums_and_not_a_mean_of_ratios():
    [resampled] = resample_ratios(np.array([[1.0, 27]]), np.array([1.0, 9]))
    values, counts = np.unique(resampled, return_counts=True)
    np.testing.assert_allclose(values, [1, 2.8, 3])
    np.testing.assert_allclose(counts / counts.sum(), [0.25, 0.5, 0.25], atol=0.02)
