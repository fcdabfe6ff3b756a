"""A scaling law, fitted with bootstrap intervals, and what it advises."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lm.errors import require
from lm.metrics.intervals import Interval, bootstrap_interval
from lm.readable import short

FEWEST_POINTS = 8  # For six constants, and some measure of their noise.
RESAMPLES = 300
EXPONENTS = 0.02, 3.0  # The range that is searched.
GAMMAS = 0.1, 2.0
TOLERANCE = 0.02  # A law that misses the held-out run by more than this share is not to be trusted.
FURTHEST = 10  # Advice for more than so many times the held-out run's FLOPs gets a warning.


class Law(NamedTuple):
    """L = E + ((A / N^alpha)^(1 / gamma) + (B / D^beta)^(1 / gamma))^gamma.

    N counts parameters, D counts tokens, and training takes 6 N D FLOPs. With a gamma of 1 it is
    the law of Hoffmann et al. (2022), and with no E it has the form of Kaplan et al.'s (2020). In
    small runs the scarcer of N and D counts for more than the first of these allows.
    """

    E: float
    A: float
    alpha: float
    B: float
    beta: float
    gamma: float = 1.0

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        size, data = np.asarray(parameters, float), np.asarray(tokens, float)
        terms = self.A / size**self.alpha, self.B / data**self.beta
        return np.asarray(self.E + sum(term ** (1 / self.gamma) for term in terms) ** self.gamma)

    def best_size(self, flops: float) -> float:
        """The parameters that give the least loss for these FLOPs."""
        balance = self.gamma * math.log(self.alpha / self.beta) + math.log(self.A / self.B)
        return math.exp((balance + self.beta * math.log(flops / 6)) / (self.alpha + self.beta))


class Estimate(NamedTuple):
    value: float
    low: float  # Of a 95% interval.
    high: float


@dataclasses.dataclass(frozen=True)
class Fit:
    law: Law
    resampled: list[Law]
    noise: np.ndarray  # [RESAMPLES]: draws of the factor by which a run's loss is off the law.
    freedom: int  # The points, less the constants.

    def estimate(self, values: Sequence[float]) -> Estimate:
        """From a figure of the law, and then of each that was resampled."""
        interval: Interval = bootstrap_interval(np.array(values[1:]), self.freedom + 1)
        return Estimate(values[0], *interval)

    @property
    def laws(self) -> list[Law]:
        return [self.law, *self.resampled]

    def constants(self) -> dict[str, Estimate]:
        columns = zip(Law._fields, zip(*self.laws, strict=True), strict=True)
        return {name: self.estimate(values) for name, values in columns}

    def predict(self, parameters: float, tokens: float) -> Estimate:
        """The loss of one run, whose own noise is in the interval."""
        losses = np.array([law.loss(parameters, tokens) for law in self.laws])
        return self.estimate((losses * [1, *self.noise]).tolist())


def fit_law(parameters: ArrayLike, tokens: ArrayLike, losses: ArrayLike) -> Fit:
    """Least squares in the logarithm of the loss, with a bootstrap of the residuals.

    To resample the runs themselves would leave too few distinct ones for six constants.
    """
    from scipy import optimize

    sizes, target = np.log(np.stack([parameters, tokens])), np.log(losses)
    count, centre = len(target), sizes.mean(1)
    require(count >= FEWEST_POINTS, f"A law needs at least {FEWEST_POINTS} runs, not {count}.")
    # About the centre, a term's height hardly depends on its exponent, so the search is easy.
    offsets = sizes - centre[:, None]

    def parts(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithms of the two terms, and of what they come to.

        `p` is E, the terms' logarithms at the centre, alpha, beta and gamma.
        """
        terms = p[1:3, None] - p[3:5, None] * offsets
        return terms, p[5] * np.logaddexp(*terms / p[5])

    def logs(p: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(p[0] + np.exp(parts(p)[1])))

    def slopes(p: np.ndarray) -> np.ndarray:
        terms, joint = parts(p)
        shares, rest = np.exp((terms - joint) / p[5]), np.exp(joint)
        by_gamma = (joint - (shares * terms).sum(0)) / p[5]
        inner = np.vstack([shares, -shares * offsets, by_gamma]) * rest
        return np.asarray(np.vstack([np.ones(count), inner]) / (p[0] + rest)).T

    bounds = np.transpose([(0, np.inf), *[(-20, 20)] * 2, EXPONENTS, EXPONENTS, GAMMAS])

    def solve(start: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        found = optimize.least_squares(
            lambda p: logs(p) - wanted, start, slopes, tuple(bounds), ftol=1e-4, max_nfev=200
        )
        return np.asarray(found.x)

    def additive(exponents: tuple[float, float]) -> tuple[float, list[float]]:
        """With a gamma of 1 and these exponents, the rest is linear."""
        terms = np.vstack([np.ones(count), np.exp(-np.array(exponents)[:, None] * offsets)])
        heights, error = optimize.nnls((terms / np.exp(target)).T, np.ones(count))
        return error, [heights[0], *np.log(np.maximum(heights[1:], 1e-6)), *exponents, 1]

    def law(p: np.ndarray) -> Law:
        a, b = np.exp(p[1:3] + p[3:5] * centre)
        return Law(*map(float, (round(p[0], 8), a, p[3], b, *p[4:])))

    grid = itertools.product(np.geomspace(*EXPONENTS, 14)[1:-1], repeat=2)
    starts = min(map(additive, grid))[1], [0, *[target.mean() - 0.2] * 2, 0.2, 0.2, 0.3]
    found = (solve(np.array(start), target) for start in starts)
    best = min(found, key=lambda p: float(np.square(logs(p) - target).sum()))
    freedom, rng = count - len(best), np.random.default_rng(0)
    residuals = (target - logs(best)) * math.sqrt(count / freedom)
    draws = rng.choice(residuals - residuals.mean(), (RESAMPLES, count + 1))
    resampled = [law(solve(best, logs(best) + draw[1:])) for draw in draws]
    return Fit(law(best), resampled, np.exp(draws[:, 0]), freedom)


class Rungs(NamedTuple):
    """What a ladder's sweep records beside its runs, of which the last is held out."""

    budgets: list[float]  # The FLOPs of each variant.
    asked: float  # The largest budget, before it was lowered to fit the corpus.
    corpus: float  # Its tokens.
    epochs: float  # The most that a run may take.
    counts: list[float]  # The polynomial that gives the parameters of a width.
    multiple: int  # Of which every width must be one.

    def width(self, parameters: float) -> int:
        """The one that comes nearest."""
        a, b, c = self.counts
        above = max(parameters - c, 0)
        exact = 2 * above / (b + math.sqrt(b * b + 4 * max(a, 0) * above))
        return self.multiple * max(round(exact / self.multiple), 1)


@dataclasses.dataclass(frozen=True)
class Advice:
    flops: float
    parameters: Estimate
    tokens: Estimate
    loss: Estimate
    width: int


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The law of a ladder. Each figure has its bootstrap interval."""

    law: dict[str, Estimate]  # The constants of a `Law`.
    growth: Estimate  # The best size grows as this power of the FLOPs.
    predicted: Estimate  # For the largest run, which the fit has not seen.
    measured: float | None
    error: float | None  # Relative.
    advice: list[Advice]

    @property
    def fitted(self) -> Law:
        return Law(**{name: each.value for name, each in self.law.items()})


def scaling_of(
    fit: Fit,
    rungs: Rungs,
    parameters: float,
    tokens: float,
    measured: float | None,
    flops: Sequence[float],
) -> Scaling:
    """Given the held-out run's `parameters` and `tokens`, and its loss if it has finished."""

    def advice(budget: float) -> Advice:
        sizes = [law.best_size(budget) for law in fit.laws]
        size, length = fit.estimate(sizes), fit.estimate([budget / 6 / each for each in sizes])
        loss = fit.predict(size.value, length.value)
        return Advice(budget, size, length, loss, rungs.width(size.value))

    predicted = fit.predict(parameters, tokens)
    return Scaling(
        fit.constants(),
        fit.estimate([law.beta / (law.alpha + law.beta) for law in fit.laws]),
        predicted,
        measured,
        None if measured is None else predicted.value / measured - 1,
        [advice(budget) for budget in flops or (rungs.budgets[-1] * n for n in (1, FURTHEST))],
    )


def cautions(
    scaling: Scaling | None, rungs: Rungs, losses: Sequence[float | None]
) -> Iterator[str]:
    top = rungs.budgets[-1]
    if top < rungs.asked:
        yield (
            f"The corpus has {short(rungs.corpus)} tokens, too few for a ladder up to "
            f"{rungs.asked:.3g} FLOPs in {rungs.epochs:g} epochs (train.epochs). So it ends at "
            f"{top:.3g}."
        )
    if scaling is None:
        yield f"There is no law until {FEWEST_POINTS} runs have finished, beside the largest."
        return
    if abs(scaling.error or 0) > TOLERANCE:
        yield (
            f"The law missed the held-out run by {scaling.error:+.1%}, so do not trust its advice. "
            "A larger train.max_flops, or a better learning rate, may give a law that holds."
        )
    for budget in dict.fromkeys(rungs.budgets[:-1]):
        own = [x for b, x in zip(rungs.budgets, losses, strict=True) if b == budget and x]
        if len(own) == rungs.budgets.count(budget) and min(own) in (own[0], own[-1]):
            end = "smallest" if min(own) == own[0] else "largest"
            yield f"At {budget:.3g} FLOPs the {end} model won, so the best size may lie beyond it."
    for advice in scaling.advice:
        if advice.flops > 1.001 * FURTHEST * top:
            yield (
                f"{advice.flops:.3g} FLOPs is {short(advice.flops / top)} times the largest run. "
                "The intervals allow for noise, and not for a law that bends on the way."
            )
        if (epochs := advice.tokens.value / rungs.corpus) > rungs.epochs:
            yield (
                f"The tokens for {advice.flops:.3g} FLOPs are {short(epochs)} epochs of this "
                "corpus. The law takes them to be new text, so gather more."
            )
