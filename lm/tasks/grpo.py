"""Policy gradients in which a prompt's other completions are the baseline."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lm.errors import require, require_choice
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models import Decoder
from lm.models.groups import group_logprobs
from lm.tasks.distil import TEACHER, without_teacher

LOSSES = ("grpo", "dr_grpo", "dapo", "rloo")


class Groups(NamedTuple):
    """A batch: P prompts, each with G completions. Tokens are padded with -1."""

    prompts: Any  # [P, S]
    completions: Any  # [P, G, T]
    old: Any  # [P, G, T], the log-probabilities when they were sampled.
    reference: Any  # Those of the first model, or None if `beta` is 0.
    advantages: Any = None  # [P, G]
    weights: Any = None  # [P, G], of each of a completion's terms in the sum that is the loss.

    @property
    def size(self) -> int:
        """The tokens that a step reads, if each completion has a copy of its prompt."""
        rows, group, length = self.completions.shape
        return int(rows * group * (self.prompts.shape[1] + length - 1))


@accepts_weights
@dataclasses.dataclass(frozen=True)
class GRPO:
    """Group relative policy optimization, and its variants.

    | `loss` | advantage | ratio of | the sum is divided by | paper |
    |---|---|---|---|---|
    | grpo | standardized | a token | each completion's length | Shao et al., 2024 |
    | dapo | standardized | a token | all the batch's tokens | Yu et al., 2025 |
    | dr_grpo | centred | a token | `max_tokens` | Liu et al., 2025 |
    | rloo | less the others' mean | a completion | nothing | Ahmadian et al., 2024 |
    """

    reward: str = "exact_match"  # As `NAME[=WEIGHT],...`: a check, `FILE.py:FUNCTION`, or a model.
    loss: str = "grpo"
    group: int = 8  # The completions of each prompt.
    max_tokens: int = 0  # In a completion. 0: 256, or as many as the context has room for.
    temperature: float = 1.0
    beta: float = 0.04  # The weight of the KL divergence from the first model.
    clip: float = 0.2  # How far the ratio may move from 1.
    clip_high: float = 0.0  # How far it may rise. 0: `clip`, or for DAPO 0.28.
    updates: int = 1  # On each batch. The clip acts from the second.
    trust_code: bool = False  # Run a reward model's own code.

    def __post_init__(self) -> None:
        require_choice("task.loss", self.loss, LOSSES)
        require(self.group >= 2, f"task.group must be at least 2, not {self.group}.")
        require(self.updates >= 1, f"task.updates must be at least 1, not {self.updates}.")
        for name in ("max_tokens", "beta", "clip_high"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"task.{name} must be 0 or more, not {value}.")
        for name in ("temperature", "clip"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"task.{name} must be above 0, not {value}.")

    def scored(self, batch: Groups, rewards: np.ndarray) -> Groups:
        """A whole batch with its advantages and weights. A reward of NaN, `[P, G]`, is left out."""
        lengths = (batch.completions >= 0).sum(2)
        if self.loss == "rloo" and self.beta:
            rewards = rewards - self.beta * (batch.old - batch.reference).sum(2)
        known = np.ma.masked_invalid(rewards)
        centred = (known - known.mean(1, keepdims=True)) * has_signal(rewards)[:, None]
        if self.loss == "rloo":
            centred /= 1 - 1 / np.maximum(known.count(1, keepdims=True), 2)
        elif self.loss != "dr_grpo":
            centred /= known.std(1, ddof=1, keepdims=True) + 1e-4
        mean = lengths.sum() / np.count_nonzero(lengths)  # The trainer divides by all the tokens.
        divisor = {"grpo": lengths.clip(1), "dapo": mean, "dr_grpo": self.max_tokens, "rloo": 1}
        weights = (lengths > 0) * mean / divisor[self.loss]
        return batch._replace(
            advantages=centred.filled(0).astype("f4"), weights=weights.astype("f4")
        )

    def objective(self, logprobs: Array, batch: Groups) -> dict[str, Mean]:
        """The loss, given the log-probabilities `[P, G, T]` as they are now."""
        real, advantages = batch.completions >= 0, batch.advantages[..., None]
        tokens, shift = jnp.sum(real, dtype=jnp.float32), logprobs - batch.old
        if self.loss == "rloo":
            shift, real = shift.sum(2, keepdims=True), real[..., :1]
        ratio, high = jnp.exp(shift), self.clip_high or (0.28 if self.loss == "dapo" else self.clip)
        gain, bound = ratio * advantages, jnp.clip(ratio, 1 - self.clip, 1 + high) * advantages
        losses = -jnp.where(bound < gain, bound, gain)
        if self.beta and self.loss != "rloo":
            # With the ratio, the gradient is that of the KL divergence itself (DeepSeek-V3.2).
            gap = batch.reference - logprobs
            losses += self.beta * ratio * (jnp.expm1(gap) - gap)
        return {
            "loss": Mean(jnp.sum(losses * batch.weights[..., None], where=real), tokens),
            "clipped": Mean(
                *(jnp.sum(x, dtype=jnp.float32) for x in (real & (bound < gain), real))
            ),
        }


def has_signal(rewards: np.ndarray) -> np.ndarray:
    """`[P, G]` -> `[P]`: whether the rewards of a group differ."""
    return np.asarray(np.fmax.reduce(rewards, 1) > np.fmin.reduce(rewards, 1))


@accepts_weights
@dataclasses.dataclass(frozen=True)
class PolicyGradient:
    """The task of a `GRPO`, with no dropout. It may hold the first model, as a teacher is held."""

    better: ClassVar = {"reward": "higher"}

    model: Decoder
    method: GRPO
    holds_reference: bool = False

    def init(self, key: Array, batch: Any) -> tuple[Any, None]:
        nothing = jnp.zeros((len(batch[0] if isinstance(batch, Groups) else batch), 1), jnp.int32)
        params = self.model.init(key, nothing, nothing)["params"]
        return {**params, TEACHER: params} if self.holds_reference else params, None

    def loss(
        self, params: Any, carry: None, batch: Groups, key: Array | None
    ) -> tuple[dict[str, Mean], None]:
        logprobs = group_logprobs(
            self.model, without_teacher(params), *batch[:2], self.method.temperature
        )
        return self.method.objective(logprobs, batch), None
