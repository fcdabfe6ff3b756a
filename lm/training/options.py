"""The trainer's settings."""

import dataclasses
import math

from lm.errors import require
from lm.training.sharding import MeshShape


@dataclasses.dataclass(frozen=True)
class RecoveryPolicy:
    enabled: bool = True
    loss_rise: float = 0.5  # Over the lowest smoothed loss and its noise, for a step to be bad.
    grad_factor: float = 10.0  # With a gradient this many times the usual, a quarter of that does.
    patience: int = 10  # A spike is sustained once bad steps outnumber good ones by this.
    reshuffles: int = 2  # Rollbacks in a row before the learning rate is halved at each.
    max_rollbacks: int = 8  # In a row, before giving up.

    def __post_init__(self) -> None:
        require(self.loss_rise > 0, "recovery.loss_rise must be above 0.")
        require(self.grad_factor > 1, "recovery.grad_factor must be above 1.")
        require(self.patience >= 1, "recovery.patience must be at least 1.")
        require(
            min(self.reshuffles, self.max_rollbacks) >= 0,
            "recovery.reshuffles and recovery.max_rollbacks must be 0 or more.",
        )


@dataclasses.dataclass(frozen=True)
class Options:
    steps: int = 1000
    microbatches: int = 1  # Parts of a batch whose gradients are summed, to save memory.
    log_every: int = 10
    eval_every: int = 250
    eval_batches: int = 200  # The most that one validation reads. 0: all.
    best_by: str = (
        "auto"  # The validation metric that ranks. "auto": the task's. "": the last step.
    )
    checkpoint_every: int = 250
    keep: int = 2  # The newest checkpoints to keep, beside the best.
    average: int = 1  # With more than 1, the model is the mean of so many newest checkpoints.
    seed: int = 0
    loss_scaling: bool = False  # For a model that computes in float16.
    deterministic: bool = True  # On a GPU, False gives up repeating a run bit for bit, for speed.
    mesh: MeshShape = dataclasses.field(default_factory=MeshShape)
    recovery: RecoveryPolicy = dataclasses.field(default_factory=RecoveryPolicy)
    stop_at: float = 1.0  # Validate, save and stop after this share of the steps.

    def __post_init__(self) -> None:
        positive = ("steps", "microbatches", "log_every", "eval_every", "checkpoint_every")
        for name in (*positive, "keep", "average"):
            value = getattr(self, name)
            require(value >= 1, f"train.{name} must be at least 1, not {value}.")
        require(0 < self.stop_at <= 1, "train.stop_at is a share, above 0 and at most 1.")
        require(self.eval_batches >= 0, "train.eval_batches must be 0 (all of them) or more.")
        require(0 <= self.seed < 2**32, f"The seed must be from 0 to 2**32 - 1, not {self.seed}.")

    @property
    def last_step(self) -> int:
        return math.ceil(self.stop_at * self.steps)
