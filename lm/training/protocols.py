"""What the trainer asks of a task and of its data."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from lm.errors import require_choice
from lm.metrics.mean import Mean

Tree = Any


class Task(Protocol):
    """A loss. The `carry` passes from batch to batch; like a batch, its leaves have rows first.

    It may have an attribute `better`, such as `{"reward": "higher"}`, which says whether "lower"
    or "higher" is better for a metric. The first is the one that recovery watches, and by default
    `best_by`. Without it that is `loss`, and lower is better for all.

    A metric `tuned_NAME` of validation, such as a threshold, is kept with that step's checkpoint.
    If the run has a fact `tuned`, it loads as `facts["tuned"][NAME]`.
    """

    def init(self, key: Array, batch: Tree) -> tuple[Tree, Tree]:
        """The first parameters and carry."""

    def loss(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[dict[str, Mean], Tree]:
        """Metrics, of which `loss` is minimised, and the next carry. Validation has no `key`."""


class Batches(Protocol):
    """It may have a method `figures(cursor)`, whose numbers join each row of the log."""

    @property
    def batch_size(self) -> int: ...

    def rows_in(self, cursor: int, shuffle: int) -> int:
        """Each shape of batch is compiled once, so have few.

        If it is no multiple of `batch_size`, `batch` may be asked for more rows, as padding.
        """

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> Tree:
        """Some rows of a global batch, as NumPy arrays. It must depend on nothing else."""


class FiniteBatches(Batches, Sized, Protocol):
    """`len(self)` batches that hold each example once, and then padding of weight 0.

    It may have `parts`, which are `FiniteBatches` by name. Validation then measures each, and
    gives the plain mean over them.
    """


class Rollout(Protocol):
    """Makes each step's batch on the host, from the weights as they are, as in policy gradients.

    All processes call it together, and each gets the whole batch of `prompts`, as NumPy arrays.
    It gives the whole batch too, with any number of rows that the mesh can split, and numbers or
    `Mean`s for the log. A resume is exact if it depends on nothing but its arguments. The next step
    consumes `params`, so it must not keep them. If it raises a `UserError`, the run is saved first.

    Beside the numbers there may be `samples`, a list of JSON objects. Those of a validation's first
    batch are kept in `samples.jsonl`. It may have an attribute `updates`, and a step then updates
    the weights so many times on its batch. If it has a method `at(step, steps)`, what that gives
    is called in its place.
    """

    def __call__(
        self, params: Tree, prompts: Tree, key: Array, /
    ) -> tuple[Tree, Mapping[str, Any]]: ...


class Observer(Protocol):
    """Looks at the weights, and changes nothing. All processes call it together.

    The next step consumes `params`, so it must not keep them.
    """

    def check(self, params: Tree) -> None:
        """Before the first step, refuses what would otherwise fail at a validation."""

    def __call__(self, step: int, params: Tree) -> Mapping[str, float]:
        """Numbers for a validation's row. If it raises a `UserError`, the run is saved first."""


class Metric(NamedTuple):
    name: str
    sign: int  # -1 if higher is better, so that the signed value is always a loss.


LOSS = Metric("loss", 1)
_SIGNS = {"lower": 1, "higher": -1}


def better_of(task: Task) -> Mapping[str, str]:
    """The task's `better`. A task that wraps another passes it on."""
    return getattr(task, "better", None) or {"loss": "lower"}


def metric_of(task: Task, name: str = "auto") -> Metric:
    """The task's metric of that name, or else its first."""
    better = better_of(task)
    name = next(iter(better)) if name in ("auto", "") else name
    direction = better.get(name, "lower")
    require_choice(f"direction for {name}", direction, _SIGNS)
    return Metric(name, _SIGNS[direction])
