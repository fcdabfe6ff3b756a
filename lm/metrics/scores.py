"""What `evaluate` gives: figures, and each example's part in them, from which intervals follow."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lm.metrics.intervals import bootstrap_draws

MOST_UNITS = 1000  # More examples are dealt at random into so many groups, to bound memory.


def ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / sums[..., 1]


def _pearson(sums: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = (sums[:, :-1] / sums[:, -1:]).T
    return (xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))


@dataclasses.dataclass(frozen=True, eq=False)
class PerExample:
    """A metric as a function of sums over examples, as accuracy, F1, BLEU and perplexity are."""

    values: Any  # [N, K], dense or one of SciPy's sparse arrays.
    of_sums: Callable[[np.ndarray], np.ndarray] = ratio  # [R, K] -> [R]
    digest: str = ""  # Of the examples. Only equal ones are compared.
    unit: str = "examples"
    resamples: int = 10_000
    grouped: bool = True

    @classmethod
    def mean(cls, values: ArrayLike, **fields: Any) -> Self:
        column = np.asarray(values, np.float64)
        return cls(np.stack([column, np.ones_like(column)], 1), **fields)

    @classmethod
    def correlation(cls, first: ArrayLike, second: ArrayLike, **fields: Any) -> Self:
        """Pearson's. Given ranks it is Spearman's, with the ranks held fixed in a resample."""
        x, y = (np.asarray(side, np.float64) for side in (first, second))
        return cls(np.stack([x, y, x * x, y * y, x * y, np.ones_like(x)], 1), _pearson, **fields)

    @property
    def size(self) -> int:
        return int(self.values.shape[0])

    @property
    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.of_sums(self.values.sum(0)[None])[0])

    @property
    def units(self) -> int:
        return min(self.size, MOST_UNITS) if self.grouped else self.size

    def resample(self, seed: int = 0) -> np.ndarray:
        """`[R]`: the metric on examples drawn with replacement. One seed gives paired draws."""
        sums = self.values
        if self.grouped:
            from scipy import sparse

            groups = np.random.default_rng(seed).permutation(self.size) % MOST_UNITS
            sums = sparse.csr_array((np.ones(self.size), (groups, np.arange(self.size)))) @ sums
        with np.errstate(all="ignore"):  # What is not finite gets no interval.
            return self.of_sums(bootstrap_draws(self.units, self.resamples, seed) @ sums)


class Scores:
    """Its attributes are the figures. `per_example` is not among them, so they stay plain JSON."""

    __slots__ = ("per_example",)
    per_example: dict[str, PerExample]  # By metric.

    def with_examples(self, **per_example: PerExample) -> Self:
        object.__setattr__(self, "per_example", per_example)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class Figures(Scores):
    """Scores with any names."""

    def __init__(self, **figures: Any):
        vars(self).update(figures)


class Averages(Scores):
    """Scores that are means over the examples, as in `Averages(mae=errors, accuracy=hits)`."""

    def __init__(self, **values: ArrayLike):
        self.with_examples(**{name: PerExample.mean(x) for name, x in values.items()})
        vars(self).update(examples=len(next(iter(self.per_example.values())).values))
        vars(self).update({name: float(np.mean(np.asarray(x))) for name, x in values.items()})

    def __getattr__(self, name: str) -> Any:  # For type checkers: the figures have any names.
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"Averages({', '.join(f'{name}={x}' for name, x in vars(self).items())})"


def figures_of(scores: Any) -> dict[str, Any]:
    """As plain values."""
    return dataclasses.asdict(scores) if dataclasses.is_dataclass(scores) else dict(vars(scores))  # type: ignore[arg-type]
