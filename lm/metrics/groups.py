"""Accuracy within each group of examples, and the gaps between groups, with intervals."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lm.metrics.intervals import CONFIDENCE, Interval

MOST_PAIRED = 10  # With more groups, the best alone is set against each of the others.
_Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Group(NamedTuple):
    examples: int
    accuracy: float
    interval: Interval


class Gap(NamedTuple):
    first: str
    second: str
    difference: float  # The first's accuracy less the second's.
    interval: Interval


class Groups(NamedTuple):
    groups: dict[str, Group]  # The best first.
    gaps: list[Gap]


def score_groups(
    credits: Sequence[float], groups: Sequence[str], clusters: Sequence[Hashable]
) -> Groups:
    """For each example: its credit from 0 to 1, its group, and the item that it is a version of.

    Intervals are Wilson's, and Newcombe's for the gaps. Versions of one item are not independent:
    within a group they count for fewer examples, and across groups they pair the gap.
    """
    values, names = np.asarray(credits, float), np.array(groups, object)
    numbers = {cluster: index for index, cluster in enumerate(dict.fromkeys(clusters))}
    owners = np.array([numbers[cluster] for cluster in clusters])

    def pulls(name: str) -> np.ndarray:
        """How far each cluster moves the group's accuracy. Their squares sum to its variance."""
        own = values[names == name]
        return np.bincount(owners[names == name], (own - own.mean()) / len(own), len(numbers))

    def group(name: str) -> Group:
        own, variance = values[names == name], pulls(name) @ pulls(name)
        mean, size = float(own.mean()), len(set(owners[names == name]))
        size = min(mean * (1 - mean) / variance, len(own)) if variance > 1e-12 else size
        return Group(len(own), mean, _wilson(mean, size))

    def gap(first: str, second: str) -> Gap:
        (m, a, (a_low, a_high)), (n, b, (b_low, b_high)) = found[first], found[second]
        x, y = pulls(first), pulls(second)
        covariance = x @ y - np.clip(x @ y, 0, 0.5 / (m * n))  # Corrected for continuity.
        correlation = covariance / max(math.sqrt((x @ x) * (y @ y)), 1e-12)
        below, above = (
            math.sqrt(max(u * u + v * v - 2 * correlation * u * v, 0))
            for u, v in ((a - a_low, b_high - b), (a_high - a, b - b_low))
        )
        return Gap(first, second, a - b, Interval(a - b - below, a - b + above))

    found = {name: group(name) for name in sorted(set(groups))}
    found = dict(sorted(found.items(), key=lambda item: -item[1].accuracy))
    count = len(found) - 1 if len(found) > MOST_PAIRED else None
    pairs = itertools.islice(itertools.combinations(found, 2), count)
    return Groups(found, [gap(*pair) for pair in pairs])


def _wilson(share: float, size: float) -> Interval:
    middle = (share * size + _Z**2 / 2) / (size + _Z**2)
    reach = _Z * math.sqrt(share * (1 - share) * size + _Z**2 / 4) / (size + _Z**2)
    return Interval(max(float(middle - reach), 0.0), min(float(middle + reach), 1.0))
