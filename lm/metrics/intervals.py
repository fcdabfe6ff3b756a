"""Paired intervals, over seeds or by the bootstrap, and the ranking of models that they give."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.errors import require
from lm.readable import as_html

CONFIDENCE = 0.95
FEWEST_UNITS = 5


class Interval(NamedTuple):
    low: float
    high: float


def resample_ratios(
    totals: np.ndarray, weights: np.ndarray, resamples: int = 10_000, seed: int = 0
) -> np.ndarray:
    """`sum(totals) / sum(weights)` over units drawn with replacement: `[M, N]`, `[N]` -> `[M, R]`.

    All `M` systems get the same draws, so the difference of two rows is a paired one.
    """
    draws = bootstrap_draws(len(weights), resamples, seed)
    return totals @ draws.T / (draws @ weights)


def bootstrap_draws(units: int, resamples: int, seed: int) -> np.ndarray:
    """`[R, N]`: how often each unit is drawn in each resample."""
    require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
    return np.random.default_rng(seed).multinomial(units, np.full(units, 1 / units), resamples)


def bootstrap_interval(resampled: np.ndarray, units: int, confidence: float = 0.95) -> Interval:
    """The expanded percentile interval of a figure's `[R]` values, resampled from `units` units.

    Plain percentiles are too narrow for few units, just as a normal interval is beside Student's.
    These are moved outwards by as much.
    """
    from scipy import special  # Slow to import, and most commands need none of it.

    require(units >= 2, f"An interval needs at least 2 units, not {units}.")
    require(0 < confidence < 1, f"The confidence must be between 0 and 1, not {confidence}.")
    student = special.stdtrit(units - 1, (1 - confidence) / 2)
    tail = special.ndtr(student * math.sqrt(units / (units - 1)))
    return Interval(*np.quantile(resampled, [tail, 1 - tail]).tolist())


def bootstrap_p_value(differences: np.ndarray, units: int) -> float:
    """One less the confidence at which the `bootstrap_interval` of `[R]` differences reaches 0."""
    from scipy import special

    beyond = min(np.count_nonzero(differences <= 0), np.count_nonzero(differences >= 0))
    tail = min((beyond + 1) / (len(differences) + 1), 0.5)
    return float(2 * special.stdtr(units - 1, special.ndtri(tail) * math.sqrt(1 - 1 / units)))


def paired_interval(
    baseline: Sequence[float], other: Sequence[float], confidence: float = 0.95, least: float = 0.0
) -> Interval:
    """Student's interval for the mean of `other - baseline`, which hold a figure for each seed.

    The differences' standard deviation is taken to be no smaller than `least`.
    """
    from scipy import special

    differences = np.subtract(other, baseline)
    pairs = len(differences)
    require(pairs >= 2, f"An interval needs at least 2 seeds, not {pairs}.")
    error = max(differences.std(ddof=1), least) / math.sqrt(pairs)
    reach = special.stdtrit(pairs - 1, (1 + confidence) / 2) * error
    return Interval(float(differences.mean() - reach), float(differences.mean() + reach))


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
    parameters: int | None  # None for a file of predictions.
    p_value: float | None = None  # Two-sided, of the difference.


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

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """A table's header and rows."""
        rows = list(map(self._row, self.models))
        return list(rows[0]), [list(row.values()) for row in rows]

    @property
    def captions(self) -> list[str]:
        how = f"{self.confidence:.0%} intervals from a paired bootstrap over {self.units}"
        return [f"In brackets: {how} {self.unit}.", *self.notes]

    def _repr_html_(self) -> str:
        return as_html([self.cells(), *self.captions])

    def _row(self, ranked: Ranked) -> dict[str, str]:
        form = ".2f" if self.measure in ("perplexity", "bleu", "chrf") else ".4f"
        form = ".3g" if 0 < abs(self.models[0].value) < 1e-3 else form
        p = ranked.p_value
        return {
            **({"group": str(ranked.group)} if self.models[-1].group > 1 else {}),
            "rank": _figure(ranked.rank),
            "model": ranked.model,
            "parameters": _figure(ranked.parameters),
            **{name: _figure(getattr(ranked.evaluation, name)) for name in self.beside},
            self.measure: _figure(ranked.value, form, ranked.interval),
            "behind the best": _figure(ranked.difference, f"+{form}", ranked.difference_interval),
            "p": "<0.001" if p is not None and p < 0.001 else _figure(p, ".3f"),
            "verdict": ranked.verdict,
        }


def _figure(value: float | None, form: str = "", interval: Interval | None = None) -> str:
    if value is None or math.isnan(value):
        return "-"
    form = form or ("," if isinstance(value, int) else ",.4f")
    bounds = f" [{interval.low:{form}}, {interval.high:{form}}]" if interval else ""
    return f"{value:{form}}{bounds}"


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
    order = sorted(range(len(values)), key=lambda i: (math.isnan(values[i]), sign * values[i]))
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
            p_value=bootstrap_p_value(gaps[index], units) if paired else None,
        )

    return tuple(map(ranked, order))


def interval_of(resampled: np.ndarray, units: int) -> Interval | None:
    if units < FEWEST_UNITS or not np.isfinite(resampled).all():
        return None
    return bootstrap_interval(resampled, units, CONFIDENCE)
