"""Predicting the next token."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from lm.data import TokenBatch
from lm.errors import require
from lm.layers import State
from lm.metrics.mean import Mean
from lm.models import Decoder
from lm.models.networks import UNLIMITED
from lm.tasks.guesses import Guesses


@dataclasses.dataclass(frozen=True)
class NextToken:
    """Cross-entropy per token, but for targets of -1, such as a prompt's.

    With `carry`, it is truncated backpropagation through time.
    """

    model: Decoder
    carry: bool = False

    def __post_init__(self) -> None:
        require(
            not self.carry or self.model.streams(),
            "data.carry needs mixers whose state has a fixed size, and no absolute positions. "
            "Use local attention, or set data.carry=False.",
        )

    def init(self, key: Array, batch: TokenBatch) -> tuple[Any, State]:
        params = self.model.init(key, batch.inputs, batch.positions)["params"]
        return params, self.model.init_state(len(batch.inputs), UNLIMITED) if self.carry else None

    def loss(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[dict[str, Mean], State]:
        guesses, carry = self.guess(params, carry, batch, key)
        return {"loss": guesses.cross_entropy()}, carry

    def guess(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[Guesses, State]:
        # With no state, as for a teacher whose student has one, no token has more before it.
        steps = jnp.arange(batch.positions.shape[1])
        logits, state = self.model.apply(
            {"params": params},
            batch.inputs,
            batch.positions if self.carry else jnp.minimum(batch.positions, steps),
            carry,
            train=key is not None,
            rngs=None if key is None else {"dropout": key},
        )
        targets = jnp.ravel(batch.targets)
        real = (batch.positions.ravel() >= 0) & (targets >= 0)
        guesses = Guesses(logits.reshape(len(real), -1), targets, real)
        return guesses, state if self.carry else None
