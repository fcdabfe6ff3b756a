"""Predicting the next token: of a text, in both directions, or of a translation."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm.data import TokenBatch
from lm.data.batches.parallel import ParallelBatch
from lm.errors import require
from lm.layers import State
from lm.layers.losses import forward, with_layer_losses
from lm.layers.timeline import CARRIED
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Decoder, ELMo, EncoderDecoder
from lm.models.likelihood import Predictions, chunks_for, sum_in_chunks, target_logprobs

SPARSE_CHUNKS = 8


@accepts_weights
@dataclasses.dataclass(frozen=True)
class NextToken:
    """Cross-entropy per token, but for targets of -1, such as a prompt's.

    With `carry`, it is truncated backpropagation through time.
    """

    model: Decoder
    carry: bool = False
    packed: bool = True  # False promises that no row holds a second document.
    remat_beyond: int = 0  # Longer rows recompute each block in the backward pass. 0 is none.
    sparse: bool = False  # Many targets are -1, so it pays to make no logits for them.

    def __post_init__(self) -> None:
        require(
            not self.carry or self.model.streams(),
            "data.carry needs mixers whose state has a fixed size, and no absolute positions. "
            "Use local attention, or set data.carry=False.",
        )

    def init(self, key: Array, batch: TokenBatch) -> tuple[Any, State]:
        params = self.model.init(key, batch.inputs, batch.positions)["params"]
        return params, self.model.init_state(len(batch.inputs), CARRIED) if self.carry else None

    @with_layer_losses
    def loss(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[dict[str, Mean], State]:
        x, labels, carry = self._read(params, carry, batch, key)
        chunks = chunks_for(x, self.model.vocab_size)
        if chunks == 1:
            return {"loss": self._predictions(params, x, labels).cross_entropy()}, carry

        def term(weights: Any, x: Array, labels: Any) -> Array:
            def total() -> Array:
                return self._predictions(weights, x, labels).cross_entropy().total

            return jax.lax.cond(labels[1].any(), total, lambda: 0.0) if self.sparse else total()

        if self.sparse:
            (x, labels), chunks = _targets_first((x, labels), labels[1]), max(chunks, SPARSE_CHUNKS)
        weights = {name: params[name] for name in self.model.OUTPUT_WEIGHTS if name in params}
        total = sum_in_chunks(term, chunks, weights, x, labels)
        return {"loss": Mean(total, jnp.sum(labels[1], dtype=jnp.float32))}, carry

    def guess(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[Predictions, State]:
        x, labels, carry = self._read(params, carry, batch, key)
        return self._predictions(params, x, labels), carry

    def _read(
        self, params: Any, carry: State, batch: TokenBatch, key: Array | None
    ) -> tuple[Array, tuple[Array, Array], State]:
        """The final vectors, each one's target and whether it counts, and the next carry."""
        # With no state, as for a teacher whose student has one, no token has more before it.
        steps = jnp.arange(batch.positions.shape[1])
        is_long = 0 < self.remat_beyond < len(steps)
        read = forward(
            self.model.clone(remat=True) if is_long else self.model,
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

    def _predictions(self, params: Any, x: Array, labels: tuple[Array, Array]) -> Predictions:
        logits = self.model.bind({"params": params}).logits(x.reshape(-1, x.shape[-1]))
        return Predictions(logits, *map(jnp.ravel, labels))


def _targets_first(arrays: Any, counts: Array) -> Any:
    """`[B, T, ...]` as one row for each device, in which the tokens that count come first."""
    rows = math.gcd(len(counts), max(jax.sharding.get_abstract_mesh().size, 1))
    order = jnp.argsort(~counts.reshape(rows, -1), axis=1)
    in_order = jax.vmap(lambda row, own: row.at[own].get(unique_indices=True))
    return jax.tree.map(lambda a: in_order(a.reshape(rows, -1, *a.shape[2:]), order), arrays)


@accepts_weights
@dataclasses.dataclass(frozen=True)
class BothWays:
    """The mean cross-entropy of an `ELMo`'s two language models. It leaves the mix as it began."""

    model: ELMo
    carry: bool = False

    def __post_init__(self) -> None:
        require(not self.carry, "A backward model has no state to carry. Set data.carry=False.")

    def init(self, key: Array, batch: TokenBatch) -> tuple[Any, None]:
        def everything(model: ELMo) -> None:
            inputs, targets, positions = map(jnp.asarray, batch)
            model.read(inputs, positions)
            model.logits(inputs, targets, positions)

        return self.model.init(key, method=everything)["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: TokenBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        logits = forward(self.model, params, key, *batch, method=ELMo.logits)
        real = batch.positions >= 0
        count = jnp.sum(real, dtype=jnp.float32)
        ahead, behind = (
            Mean(-jnp.sum(target_logprobs(*pair), where=real), count)
            for pair in zip(logits, (batch.targets, batch.inputs), strict=True)
        )
        loss = Mean((ahead.total + behind.total) / 2, count)
        return {"loss": loss, "forward": ahead, "backward": behind}, None


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Translate:
    """Cross-entropy per target token. The metric `nll` is the same without the smoothing."""

    model: EncoderDecoder
    label_smoothing: float = 0.1  # The share of each label that is spread over the vocabulary.

    def __post_init__(self) -> None:
        require(
            0 <= self.label_smoothing < 1,
            f"label_smoothing must be at least 0 and below 1, not {self.label_smoothing}.",
        )

    def init(self, key: Array, batch: ParallelBatch) -> tuple[Any, None]:
        return self.model.init(key, *_given(batch))["params"], None

    @with_layer_losses
    def loss(
        self, params: Any, carry: None, batch: ParallelBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        output = forward(self.model, params, key, *_given(batch))
        real, targets = batch.positions.ravel() >= 0, batch.targets.ravel()
        logits = output.reshape(len(real), -1)
        nll = -target_logprobs(logits, targets)
        # An even label's loss exceeds the true one's by the target's lead over the mean logit.
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        lead = jnp.sum(logits * (is_target - 1 / logits.shape[1]), 1)
        losses = {"loss": nll + self.label_smoothing * lead, "nll": nll}
        count = jnp.sum(real, dtype=jnp.float32)
        return {name: Mean(jnp.sum(x, where=real), count) for name, x in losses.items()}, None


def _given(batch: ParallelBatch) -> tuple[Any, ...]:
    return batch.source, batch.source_positions, batch.inputs, batch.positions
