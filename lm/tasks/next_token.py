"""Predicting the next token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm import xla
from lm.data import TokenBatch
from lm.errors import require
from lm.layers import State
from lm.metrics.mean import Mean
from lm.models import Decoder
from lm.models.chunked import sum_in_chunks
from lm.models.networks import UNLIMITED
from lm.tasks.forward import forward
from lm.tasks.guesses import Guesses

MOST_LOGITS = {"cpu": 2**25, "gpu": 2**29}  # That one device holds at once.


@dataclasses.dataclass(frozen=True)
class NextToken:
    """Cross-entropy per token, but for targets of -1, such as a prompt's.

    With `carry`, it is truncated backpropagation through time.
    """

    model: Decoder
    carry: bool = False
    packed: bool = True  # False promises that no row holds a second document.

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
        x, labels, carry = self._read(params, carry, batch, key)
        length = x.shape[1]
        rows = len(x) // max(jax.sharding.get_abstract_mesh().size, 1)
        most = MOST_LOGITS.get(xla.platform(), MOST_LOGITS["gpu"])
        needed = min(-(-rows * length * self.model.vocab_size // most), length)
        if needed <= 1:
            return {"loss": self._guesses(params, x, labels).cross_entropy()}, carry

        def term(weights: Any, x: Array, labels: Any) -> Array:
            return self._guesses(weights, x, labels).cross_entropy().total

        weights = {name: params[name] for name in self.model.OUTPUT_WEIGHTS if name in params}
        total = sum_in_chunks(term, min(1 << (needed - 1).bit_length(), length), weights, x, labels)
        return {"loss": Mean(total, jnp.sum(labels[1], dtype=jnp.float32))}, carry

    def guess(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[Guesses, State]:
        x, labels, carry = self._read(params, carry, batch, key)
        return self._guesses(params, x, labels), carry

    def _read(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[Array, tuple[Array, Array], State]:
        """The final vectors, each one's target and whether it counts, and the next carry."""
        # With no state, as for a teacher whose student has one, no token has more before it.
        steps = jnp.arange(batch.positions.shape[1])
        read = forward(
            self.model,
            params,
            key,
            batch.inputs,
            batch.positions if self.carry else jnp.minimum(batch.positions, steps),
            state=carry,
            packed=self.packed,
            method="read",
        )
        real = (batch.positions >= 0) & (batch.targets >= 0)
        labels = jnp.asarray(batch.targets), jnp.asarray(real)
        return read.final, labels, read.state if self.carry else None

    def _guesses(self, params: Any, x: Array, labels: tuple[Array, Array]) -> Guesses:
        logits = self.model.bind({"params": params}).logits(x.reshape(-1, x.shape[-1]))
        return Guesses(logits, *map(jnp.ravel, labels))
