"""From a config to the trainer's arguments. It touches no file and allocates nothing."""

import dataclasses
import functools
import logging
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh
from ml_collections import ConfigDict

from lm import training
from lm.config import build
from lm.config.specs import defaults, flatten
from lm.data import TokenBatch
from lm.errors import require
from lm.experiment.preparing.adaptation import Trainable, adapted
from lm.experiment.stored import trainable_network
from lm.training.sharding import make_mesh
from lm.training.step import Stepper

_log = logging.getLogger(__name__)


def planned_steps(config: ConfigDict, steps_per_epoch: float, parameters: int) -> int:
    """`train.steps`, or if that is 0, enough for `train.epochs` within `train.max_flops`."""
    train = config.train
    require(train.steps >= 0, f"train.steps must be 0 (fit the corpus) or more, not {train.steps}.")
    require(train.epochs > 0, f"train.epochs must be above 0, not {train.epochs}.")
    require(train.max_flops >= 0, "train.max_flops must be 0 (no limit) or more.")
    wanted = math.ceil(train.epochs * steps_per_epoch)
    allowed = math.ceil(train.max_flops / (6 * parameters * train.batch_size * config.data.context))
    if not train.steps and 0 < allowed < wanted:
        epochs = allowed / steps_per_epoch
        _log.info(
            "train.max_flops ends this run at %.2g epochs. For more, set train.steps.", epochs
        )
        return int(allowed)
    return int(train.steps or wanted)


def check_sizes(config: ConfigDict) -> None:
    """Refuses what batches could not be made with."""
    options_for(config, steps=1)
    for key in ("data.context", "train.batch_size"):
        require(config[key] >= 1, f"{key} must be at least 1, not {config[key]}.")


def options_for(config: ConfigDict, steps: int) -> training.Options:
    given = {key: config.train[key] for key in defaults(training.Options) if key in config.train}
    dtypes = [value for key, value in flatten(config.model).items() if key.endswith("dtype")]
    given["steps"] = steps
    return training.Options(
        **given,
        seed=config.seed,
        loss_scaling="float16" in dtypes,
        mesh=training.MeshShape(**config.mesh),
        recovery=training.RecoveryPolicy(**config.recovery),
    )


def stepper_for(
    config: ConfigDict,
    task: training.Task,
    batch: Any,
    steps: int,
    trainable: Trainable = None,
    mesh: AbstractMesh | None = None,
) -> Stepper:
    """With any adapters. It traces the model, so that a bad setting is refused here.

    With a `mesh` of devices that this machine lacks, the step can be lowered but not run.
    """
    options, optimizer = options_for(config, steps), build(config.optimizer, steps=steps)
    used: Any = mesh or make_mesh(options.mesh, config.train.batch_size, options.microbatches)
    with jax.sharding.use_abstract_mesh(mesh) if mesh else jax.set_mesh(used):
        task, trainable = adapted(config, _TracedOnce(task), batch, trainable)
        stepper = Stepper(task, optimizer, options, used, batch, trainable)
        _ = stepper.abstract_state
    return stepper


def abstract_stepper(
    config: ConfigDict, vocab_size: int, steps: int, mesh: AbstractMesh | None = None
) -> Stepper:
    """That of a language model, before any data is read."""
    check_sizes(config)
    model = trainable_network(config, vocab_size)
    task = build(config.task, model=model, carry=config.data.carry)
    ids = jax.ShapeDtypeStruct((config.train.batch_size, config.data.context), np.int32)
    batch = TokenBatch(ids, ids, ids)  # type: ignore[arg-type]
    return stepper_for(config, task, batch, steps, mesh=mesh)


@dataclasses.dataclass(frozen=True, eq=False)
class _TracedOnce:
    """A task whose `init` is traced once, however many ask for its shapes or its values."""

    task: training.Task

    def init(self, key: jax.Array, batch: Any) -> Any:
        return self._init(key, batch)

    def loss(self, params: Any, carry: Any, batch: Any, key: jax.Array | None) -> Any:
        return self.task.loss(params, carry, batch, key)

    @functools.cached_property
    def _init(self) -> Any:
        return jax.jit(self.task.init, inline=True)
