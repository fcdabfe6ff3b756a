"""A matrix with a correction of low rank."""

from jax import Array
from jax.typing import DTypeLike

from lm.layers.weights import Matrix, Weight, full, rows, times, times_transposed


class LowRank(Weight):
    """`base + down @ up`. The sum is not formed, and so nor is a gradient of its size."""

    base: Matrix
    down: Array  # [in, rank]
    up: Array  # [rank, out]

    def full(self) -> Array:
        return full(self.base) + self.down @ self.up

    def astype(self, dtype: DTypeLike) -> "LowRank":
        return LowRank(self.base.astype(dtype), self.down.astype(dtype), self.up.astype(dtype))

    def times(self, x: Array) -> Array:
        return times(x, self.base) + times(times(x, self.down), self.up)

    def times_transposed(self, x: Array) -> Array:
        return times_transposed(x, self.base) + times_transposed(times(x, self.up.T), self.down)

    def rows(self, ids: Array) -> Array:
        return rows(self.base, ids) + rows(self.down, ids) @ self.up
