"""A mean that can be summed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Mean(NamedTuple):
    """Sum the parts over microbatches, devices and hosts, and divide once at the end.

    In validation, a subclass with a `value` of its own may have an array for its total.
    """

    total: Any
    weight: Any

    def plus(self, other: "Mean") -> "Mean":
        return type(self)(self.total + other.total, self.weight + other.weight)

    @property
    def value(self) -> float:
        return float(self.total) / float(self.weight) if self.weight else float("nan")


def one_by_one(means: Mapping[str, Mean]) -> dict[str, Mean]:
    """With `name/0`, `name/1` and so on in place of each mean whose total is a vector."""
    return {
        "/".join([name, *map(str, index)]): Mean(total, mean.weight)
        for name, mean in means.items()
        for index, total in np.ndenumerate(mean.total)
    }
