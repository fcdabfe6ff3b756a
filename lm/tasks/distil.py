"""Learning from a teacher's softened outputs (Hinton et al., 2015)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from lm.errors import require
from lm.layers.losses import layer_losses, with_layer_losses
from lm.layers.weights import accepts_weights
from lm.metrics.mean import Mean
from lm.models.likelihood import Predictions
from lm.training.protocols import Task, Tree, better_of

TEACHER = "teacher"

_IMPOSSIBLE = -1e9  # A logit. Not -inf, which times a probability of 0 is NaN.


class Distillable(Task, Protocol):
    """A task whose loss is the cross-entropy of what `guess` gives."""

    def guess(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[Predictions, Tree]: ...


class WithLogits(NamedTuple):
    """A batch, with the logits that a teacher gave for it beforehand."""

    batch: Tree
    logits: Any  # [N, C]


@accepts_weights
@dataclasses.dataclass(frozen=True)
class Distil:
    """`(1 - weight) * cross-entropy + weight * temperature**2 * KL(teacher, student)`.

    A row with no target has the second term alone, at full weight. Validation is the student's
    own, so that its figures are those of a student with no teacher.

    The `teacher` reads the student's batches, with the parameters `params["teacher"]`, which the
    trainer should hold still. With no `teacher`, each training batch is a `WithLogits`.
    """

    student: Distillable
    teacher: Distillable | None = None
    temperature: float = 2.0
    weight: float = 0.5

    def __post_init__(self) -> None:
        require(
            0 < self.temperature < math.inf,
            f"distil.temperature must be above 0, not {self.temperature}.",
        )
        require(0 <= self.weight <= 1, f"distil.weight must be from 0 to 1, not {self.weight}.")

    @property
    def better(self) -> Mapping[str, str]:
        """Training gives none of the student's other metrics, so recovery watches the loss."""
        return {"loss": "lower", **better_of(self.student)}

    def init(self, key: Array, batch: Tree) -> tuple[Tree, Tree]:
        if self.teacher is None:
            params, carry = self.student.init(key, batch.batch)
            return params, (carry, None)
        params, carry = self.student.init(key, batch)
        teacher, teacher_carry = self.teacher.init(key, batch)
        return {**params, TEACHER: teacher}, (carry, teacher_carry)

    @with_layer_losses
    def loss(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[dict[str, Mean], Tree]:
        own, (carry, teacher_carry) = without_teacher(params), carry
        if key is None:
            metrics, carry = self.student.loss(own, carry, batch, None)
            return metrics, (carry, teacher_carry)
        if self.teacher is None:
            batch, logits = batch
        else:
            with layer_losses():  # The teacher's own are not the student's to lower.
                (logits, _, _), teacher_carry = self.teacher.guess(
                    params[TEACHER], teacher_carry, batch, None
                )
        predictions, carry = self.student.guess(own, carry, batch, key)
        soft = divergence(jax.lax.stop_gradient(logits), predictions.logits, self.temperature)
        share = jnp.where(predictions.targets >= 0, self.weight, 1)
        losses = (1 - share) * predictions.losses() + share * self.temperature**2 * soft
        metrics = {"loss": predictions.mean(losses), "divergence": predictions.mean(soft)}
        return metrics, (carry, teacher_carry)


def divergence(teacher: Array, student: Array, temperature: float) -> Array:
    """Logits `[N, C]` twice -> `[N]`, in nats."""
    # An imported model may have spare outputs after the last token of its vocabulary.
    shared = min(teacher.shape[1], student.shape[1])
    wanted = jax.nn.log_softmax(jnp.maximum(teacher[:, :shared], _IMPOSSIBLE) / temperature)
    given = jax.nn.log_softmax(student / temperature)[:, :shared]
    return jnp.sum(jnp.exp(wanted) * (wanted - given), -1)


def without_teacher(params: Tree) -> Tree:
    return {name: x for name, x in params.items() if name != TEACHER}
