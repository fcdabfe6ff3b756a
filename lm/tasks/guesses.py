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
    real: Array  # [N], False for what is not to be learned from, such as padding.

    def mean(self, values: Array) -> Mean:
        """That of `[N]` values, over the real guesses that have a target."""
        known = self.real & (self.targets >= 0)
        return Mean(jnp.sum(values, where=known), jnp.sum(known, dtype=jnp.float32))

    def cross_entropy(self) -> Mean:
        return self.mean(-target_logprobs(self.logits, self.targets))


class Guessing(Task, Protocol):
    """A task whose loss is the cross-entropy of its guesses, and which can so be distilled."""

    def guess(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[Guesses, Tree]: ...
