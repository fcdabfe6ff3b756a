"""Learning from preferences: directly in a language model, or by fitting a reward."""

import dataclasses
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from lm import xla
from lm.data.batches.preferences import CHOSEN, REJECTED, SHARED, PreferenceBatch, RewardBatch
from lm.errors import require, require_choice
from lm.layers import MLP, Attention, timeline
from lm.layers.losses import forward, layer_losses, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Decoder, Headed
from lm.models.likelihood import MOST_LOGITS, logprobs_after
from lm.tasks.distil import TEACHER, without_teacher
from lm.tasks.lora import switched_off
from lm.training.protocols import Tree

LOSSES = ("dpo", "ipo", "simpo")

_BETTER = {"loss": "lower", "accuracy": "higher", "margin": "higher"}


@accepts_weights
@dataclasses.dataclass(init=False, eq=False)
class DPO:
    """DPO (Rafailov et al., 2023), IPO (Azar et al., 2024) or SimPO (Meng et al., 2024).

    The reference is the model that training began from. Its log-probabilities of `stored` pairs are
    the parameter `params["teacher"]`, which is to be filled in and then held still. If none are
    stored, it is the model with its adapters switched off. There is no dropout.

    Args:
      model: The policy.
      stored: How many pairs have their reference's log-probabilities stored.
      loss: "dpo", "ipo" or "simpo". IPO and SimPO take the mean over a response's tokens.
      beta: The scale of the implicit reward. More keeps the model nearer to its reference.
      gamma: The margin that SimPO asks for. It has no reference.
    """

    model: Decoder
    better: ClassVar = _BETTER

    def __init__(
        self, model: Decoder, stored: int, loss: str = "dpo", beta: float = 0.1, gamma: float = 0.5
    ):
        self.objective = "dpo" if loss == "sigmoid" else loss.lower()  # The first is TRL's name.
        require_choice("task.loss", self.objective, LOSSES)
        require(0 < beta < math.inf, f"task.beta must be above 0, not {beta}.")
        require(0 <= gamma < math.inf, f"task.gamma must be 0 or more, not {gamma}.")
        self.model, self.beta, self.gamma = model, beta, gamma
        self.stored = 0 if self.objective == "simpo" else stored

    @property
    def shares_prompts(self) -> bool:
        """Whether a batch may hold each prompt once. That takes a mask, which no kernel does."""
        model = self.model
        is_plain = type(model) is Decoder and type(model.mixer) is Attention and not model.block
        return is_plain and type(model.mlp) is MLP and xla.platform() == "cpu"

    def init(self, key: Array, batch: PreferenceBatch) -> tuple[Tree, None]:
        params = self.model.init(key, batch.inputs, batch.positions)["params"]
        table = {TEACHER: {"logprobs": jnp.zeros(2 * self.stored)}} if self.stored else {}
        return params | table, None

    @with_layer_losses
    def loss(
        self, params: Tree, carry: None, batch: PreferenceBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        gains = self.logprobs(params, batch) - self._reference(params, batch)
        lengths = jnp.maximum(_by_side(batch.targets >= 0, batch), 1)
        lead, mean_lead = _lead(gains), _lead(gains / lengths)
        margin = self.beta * (mean_lead if self.objective == "simpo" else lead)
        match self.objective:
            case "dpo":
                losses = -jax.nn.log_sigmoid(margin)
            case "ipo":
                losses = (mean_lead - 1 / (2 * self.beta)) ** 2
            case _:
                losses = -jax.nn.log_sigmoid(margin - self.gamma)
        return _metrics(losses, margin, batch.pairs >= 0), None

    def logprobs(self, params: Tree, batch: PreferenceBatch) -> Array:
        """`[B, 2]`: of the chosen response and of the rejected one, given the prompt."""
        own, (inputs, targets, positions, sides, _) = (
            without_teacher(params),
            map(jnp.asarray, batch),
        )
        mask = {}
        if self.shares_prompts:
            mask["visible"] = (sides[:, None] == SHARED) | (sides[:, None] == sides[:, :, None])
        x = forward(self.model, own, None, inputs, positions, method="read", **mask).final
        return _by_side(_sparse_logprobs(self.model, own, x, targets), batch)

    def _reference(self, params: Tree, batch: PreferenceBatch) -> Array | float:
        if self.objective == "simpo":
            return 0.0
        if self.stored:
            table = jax.lax.stop_gradient(params[TEACHER]["logprobs"])
            return jnp.reshape(table, (-1, 2))[batch.pairs]
        with layer_losses():  # The reference's own are not the model's to lower.
            return self.logprobs(jax.lax.stop_gradient(switched_off(params)), batch)


@accepts_weights
@dataclasses.dataclass(frozen=True)
class BradleyTerry:
    """The chosen text wins with the odds `exp(its score - the other's)`. There is no dropout."""

    model: Headed  # With one output.
    better: ClassVar = _BETTER

    def init(self, key: Array, batch: RewardBatch) -> tuple[Tree, None]:
        return self.model.init(key, batch.tokens[:, 0], batch.positions[:, 0])["params"], None

    @with_layer_losses
    def loss(
        self, params: Tree, carry: None, batch: RewardBatch, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        rows = (x.reshape(-1, x.shape[-1]) for x in batch)
        margin = _lead(forward(self.model, params, None, *rows).reshape(-1, 2))
        return _metrics(-jax.nn.log_sigmoid(margin), margin, batch.positions[:, 0, 0] >= 0), None


def _sparse_logprobs(model: Decoder, params: Tree, x: Array, targets: Array) -> Array:
    """`logprobs_after`. One CPU device makes hardly any logits for prompts and padding.

    Several would have to exchange tokens for that, and a GPU would wait at each branch.
    """
    if xla.platform() != "cpu" or jax.sharding.get_abstract_mesh().size > 1:
        return logprobs_after(model, params, x, targets)
    size = min(max(MOST_LOGITS["cpu"] // 2 // model.vocab_size, 1), targets.size)
    spare = -targets.size % size
    x = jnp.pad(x.reshape(1, targets.size, -1), ((0, 0), (0, spare), (0, 0)))
    line = jnp.pad(targets.ravel(), (0, spare), constant_values=-1)[None]
    (x, line), restore = timeline.close_gaps((x, line), line >= 0)

    def stretch(part: tuple[Array, Array]) -> Array:
        compute = functools.partial(logprobs_after, model, params)
        return jax.lax.cond(part[1][0, 0] >= 0, compute, lambda *_: jnp.zeros((1, size)), *part)

    parts = x.reshape(-1, 1, size, x.shape[-1]), line.reshape(-1, 1, size)
    found = jax.lax.map(jax.checkpoint(stretch), parts)
    return restore(found.reshape(1, -1))[0, : targets.size].reshape(targets.shape)


def _by_side(values: Tree, batch: PreferenceBatch) -> Array:
    """`[B, T]` -> `[B, 2]`."""
    return jnp.stack([jnp.sum(values, 1, where=batch.sides == s) for s in (CHOSEN, REJECTED)], 1)


def _lead(scores: Array) -> Array:
    return scores[:, 0] - scores[:, 1]


def _metrics(losses: Array, margin: Array, real: Tree) -> dict[str, Mean]:
    """Means over pairs. A tie counts as half right."""
    values = {"loss": losses, "margin": margin, "accuracy": (1 + jnp.sign(margin)) / 2}
    count = jnp.sum(real, dtype=jnp.float32)
    return {name: Mean(jnp.sum(x, where=real), count) for name, x in values.items()}
