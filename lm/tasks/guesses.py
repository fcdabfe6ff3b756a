"""A task's scores for each of several choices, beside the right ones."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from lm.metrics.mean import Mean
from lm.models.likelihood import target_logprobs
from lm.training.protocols import Task, Tree


class Guesses(NamedTuple):
    logits: Array  # [N, C]
    targets: Array  # [N], and -1 where the right choice is not known.
    weights: Array  # [N], and 0 or False for what is not to be learned from, such as padding.

    def losses(self) -> Array:
        """`[N]`: the negative log-probability of each target, and 0 where there is none."""
        return jnp.where(self.targets >= 0, -target_logprobs(self.logits, self.targets), 0)

    def mean(self, values: Array) -> Mean:
        total = jnp.sum(values * self.weights, where=self.weights > 0)
        return Mean(total, jnp.sum(self.weights, dtype=jnp.float32))

    def cross_entropy(self) -> Mean:
        return self._replace(weights=self.weights * (self.targets >= 0)).mean(self.losses())


class Guessing(Task, Protocol):
    """A task whose loss is the cross-entropy of its guesses, and which can so be distilled."""

    def guess(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[Guesses, Tree]: ...
