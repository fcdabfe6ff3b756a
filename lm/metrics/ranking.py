"""What a comparison gives, whatever the kind of model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.metrics import Interval, bootstrap_interval

CONFIDENCE = 0.95
FEWEST_UNITS = 5


@dataclasses.dataclass(frozen=True)
class Ranked:
    """One model's place within its `group`: the models that pay for the same text as it does."""

    model: str
    group: int
    rank: int | None  # None if it is alone in its group.
    value: float  # Of the comparison's measure.
    interval: Interval | None
    difference: float | None  # From the best of its group.
    difference_interval: Interval | None  # Paired.
    verdict: str  # "best", "worse", "cannot tell" or "not comparable".
    evaluation: Any  # As `lm.evaluate` gives for its kind.
    parameters: int


@dataclasses.dataclass(frozen=True)
class Comparison:
    measure: str  # Such as "accuracy". "perplexity" needs a shared vocabulary.
    split: str
    confidence: float
    units: int
    unit: str
    models: tuple[Ranked, ...]  # By group, then best first.
    notes: tuple[str, ...]  # What a reader must know before quoting the figures.
    beside: tuple[str, ...] = ()  # The other figures that a table of it shows.


def rank(
    models: Sequence[Any],
    evaluations: Sequence[Any],
    measure: str,
    better: str,
    resampled: np.ndarray,
    units: int,
    group: int = 1,
) -> tuple[Ranked, ...]:
    """One group, best first, by a `measure` of their `evaluations` that was resampled, `[M, R]`."""
    sign = 1 if better == "lower" else -1
    values = [getattr(each, measure) for each in evaluations]
    order = sorted(range(len(values)), key=lambda index: sign * values[index])
    best, ordered = order[0], [values[index] for index in order]
    with np.errstate(invalid="ignore"):  # An infinite loss gets no interval.
        gaps = resampled - resampled[best]

    def ranked(index: int) -> Ranked:
        value = values[index]
        difference = None if index == best else value - values[best]
        paired = None if index == best else interval_of(gaps[index], units)
        if len(order) == 1:
            verdict = "not comparable"
        elif index == best and math.isfinite(value):
            verdict = "best"
        elif difference == math.inf or (paired and all(sign * end > 0 for end in paired)):
            verdict = "worse"
        else:
            verdict = "cannot tell"
        return Ranked(
            model=models[index].name,
            group=group,
            rank=ordered.index(value) + 1 if len(order) > 1 else None,
            value=value,
            interval=interval_of(resampled[index], units),
            difference=difference,
            difference_interval=paired,
            verdict=verdict,
            evaluation=evaluations[index],
            parameters=models[index].parameters,
        )

    return tuple(map(ranked, order))


def interval_of(resampled: np.ndarray, units: int) -> Interval | None:
    if units < FEWEST_UNITS or not np.isfinite(resampled).all():
        return None
    return bootstrap_interval(resampled, units, CONFIDENCE)
