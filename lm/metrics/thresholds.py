"""Thresholds for rare labels, chosen by macro F1.

Each label's log-probability is raised by `shift * rarity` before the decision, as in the logit
adjustment of Menon et al. (2021). One number is tuned, so a few validation rows are enough.
"""

import numpy as np

from lm.metrics.classification import macro_f1
from lm.metrics.mean import Mean

SHIFTS = np.linspace(0, 3, 49)
FEWEST_ROWS = 5  # With fewer, validation says nothing of a label, which may well be a slip.


def rarity(sizes: np.ndarray, even: float) -> np.ndarray:
    """`[K]`: `log(even / size)` for a label with under half of an `even` share of rows, or 0."""
    is_rare = (sizes >= FEWEST_ROWS) & (sizes < even / 2)
    return np.where(is_rare, np.log(even / np.maximum(sizes, 1)), 0)


def best_shift(counts: np.ndarray) -> int:
    """The index of the best of `[S, 2K]`, as `macro_f1` takes them. The first must be beaten."""
    f1 = macro_f1(counts)
    # F1 moves in steps, so the middle of a good stretch is safer than its highest point.
    smooth = np.convolve(np.pad(f1, 2, "edge"), [1, 2, 3, 2, 1], "valid")
    best = int(smooth.round(9).argmax())
    return best if f1[best] > f1[0] else 0


class BestF1(Mean):
    """Its total is `[S, 2K]`, for each of `SHIFTS`. F1 is no mean, but its counts can be summed."""

    @property
    def value(self) -> float:
        return float(macro_f1(self.total[best_shift(self.total)]))


class BestShift(Mean):
    """The shift that gives `BestF1`."""

    @property
    def value(self) -> float:
        return float(SHIFTS[best_shift(self.total)])
