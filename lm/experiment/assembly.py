"""From a config to the trainer's arguments. It touches no file and allocates nothing."""

import dataclasses
import fnmatch
import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AbstractMesh
from ml_collections import ConfigDict

from lm import training
from lm.config import build
from lm.config.names import name_of
from lm.config.specs import defaults, flatten
from lm.data.mix import Mix
from lm.errors import UserError, require
from lm.layers import Experts
from lm.layers.losses import with_layer_losses
from lm.layers.weights import accepts_weights, full, takes_weights, unpacked
from lm.problem import Setup
from lm.roles import Role, Roles, declarations, declare, role_of, to_record
from lm.saved.stored import Tree
from lm.tasks.distil import Distil, without_teacher
from lm.tasks.frozen import Compact, parameter_count
from lm.tasks.lora import ADAPTERS, LoRA
from lm.training import Task
from lm.training.loop import check_best_by
from lm.training.optimizers import widened
from lm.training.protocols import better_of
from lm.training.sharding import make_mesh
from lm.training.step import Stepper
from lm.training.trees import named

_log = logging.getLogger(__name__)

Trainable = Callable[[str], bool] | None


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


def active_parameters(config: ConfigDict, params: Tree) -> int:
    """Those that cost a token FLOPs: not value embeddings, nor experts that it is not sent to."""
    given = config.model.get("mlp")
    mlp = build(given) if isinstance(given, ConfigDict) else given
    idle = 1 - mlp.active / mlp.experts if isinstance(mlp, Experts) else 0
    own = named(jax.eval_shape(unpacked, without_teacher(params))) if idle else {}
    stacked = sum(x.size for name, x in own.items() if "/mlp/" in name and x.ndim == 3)
    looked_up = sum(x.size for name, x in named(params).items() if name.endswith("mixer/embedding"))
    return parameter_count(params) - round(idle * stacked) - int(looked_up)


def check_sizes(config: ConfigDict) -> None:
    """Refuses what batches could not be made with."""
    options_for(config, steps=1)
    if config.data.mix:
        Mix.parse(config.data.mix, config.data.weights)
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


def optimizer_for(config: ConfigDict, steps: int) -> training.Optimizer:
    optimizer: training.Optimizer = build(config.optimizer, steps=steps)
    if (base_width := config.model.get("base_width", 0)) <= 0:
        return optimizer
    require(
        config.optimizer.call == name_of(training.make_optimizer),
        "muP cannot tell how to scale an optimizer of your own. Set model.base_width=0.",
    )
    ratio = config.model.width / base_width
    return widened(optimizer, ratio, config.optimizer.name, config.optimizer.weight_decay)


def stepper_for(
    config: ConfigDict,
    task: training.Task,
    batch: Any,
    steps: int,
    trainable: Trainable = None,
    mesh: AbstractMesh | None = None,
    recorded: Roles | None = None,
    forms: Mapping[str, Any] | None = None,
) -> Stepper:
    """With any adapters. It traces the model, so that a bad setting is refused here.

    With a `mesh` of devices that this machine lacks, the step can be lowered but not run. A run
    that has checkpoints gives the roles that it `recorded`. A frozen matrix is held in its form
    among `forms`, if it has one there.
    """
    options, optimizer = options_for(config, steps), optimizer_for(config, steps)
    used: Any = mesh or make_mesh(options.mesh, config.train.batch_size, options.microbatches)
    with jax.sharding.use_abstract_mesh(mesh) if mesh else jax.set_mesh(used):
        task = _TracedOnce(task)
        with declarations() as declared:
            shapes = named(_param_shapes(task, batch))
        roles = to_record({name: x.shape for name, x in shapes.items()}, declared, recorded)
        task, trainable = adapted(config, task, batch, trainable, roles, forms)
        stepper = Stepper(task, optimizer, options, used, batch, trainable, roles)
        _ = stepper.abstract_state
    return stepper


def abstract_stepper(
    config: ConfigDict,
    vocab_size: int,
    steps: int,
    mesh: AbstractMesh | None = None,
    forms: Mapping[str, Any] | None = None,
) -> Stepper:
    """Before any data is read, for a problem that allows it."""
    check_sizes(config)
    task, batch = build(config.problem).task_without_data(Setup.of(config), vocab_size)
    stepper = stepper_for(config, task, batch, steps, mesh=mesh, forms=forms)
    check_best_by(stepper, batch)
    return stepper


@accepts_weights
@dataclasses.dataclass(frozen=True, eq=False)
class _TracedOnce:
    """A task whose `init` is traced once, however many ask for its shapes or its values."""

    task: training.Task

    @property
    def better(self) -> Mapping[str, str]:
        return better_of(self.task)

    def init(self, key: jax.Array, batch: Any) -> Any:
        with declarations() as declared:
            first = self._init(key, batch)
        self._roles.update(declared)  # Only the first call traces, and so declares.
        declare(self._roles)
        return first

    @with_layer_losses
    def loss(self, params: Any, carry: Any, batch: Any, key: jax.Array | None) -> Any:
        return self.task.loss(params, carry, batch, key)

    @functools.cached_property
    def _roles(self) -> dict[str, Role]:
        return {}

    @functools.cached_property
    def _init(self) -> Any:
        # A new function, since a trace that jax had cached would declare no roles.
        return jax.jit(functools.partial(self.task.init), inline=True)


def check_adaptation(config: ConfigDict, task: Task | None) -> None:
    """Refuses a setting that would be ignored. A model that is counted or fitted has no `task`."""
    asked = {"freeze": config.freeze, "lora": config.lora.rank, "distil": config.distil.teacher}
    for key, value in asked.items():
        require(task or not value, f"This model is not a neural network. Leave out {key}.")
    require(
        isinstance(task, Distil) or not config.distil.teacher,
        "Only a language model or a classifier can learn from a teacher. Leave out distil.teacher.",
    )
    require(
        not config.data.unlabelled or (isinstance(task, Distil) and task.teacher is None),
        "data.unlabelled is for a classifier with a teacher. Leave it out, or set distil.teacher.",
    )
    require(
        config.init or not config.lora.rank,
        "LoRA adapts a model that is already trained. Add --config.init=MODEL.",
    )


def adapted(
    config: ConfigDict,
    task: Task,
    batch: Tree,
    trainable: Trainable = None,
    roles: Roles | None = None,
    forms: Mapping[str, Any] | None = None,
) -> tuple[Task, Trainable]:
    """`task`, with any adapters, and which of its parameters learn."""
    lora = config.lora
    require(lora.rank >= 0, f"lora.rank must be 0 (no LoRA) or more, not {lora.rank}.")
    require(0 < lora.alpha < math.inf, f"lora.alpha must be above 0, not {lora.alpha}.")
    if not (config.freeze or lora.rank or config.distil.teacher):
        return task, trainable
    everything, is_accepting = _param_shapes(task, batch), takes_weights(task)
    shapes = named(without_teacher(everything))
    free = shapes.keys() - _matching("freeze", config.freeze, shapes)
    learning = set(filter(trainable or bool, free))
    if lora.rank:
        matrices = [n for n, x in shapes.items() if role_of(n, x.shape, roles).is_linear_map]
        targets = _matching("lora.targets", lora.targets, matrices) & free
        require(targets, "LoRA has no matrix to adapt. Widen lora.targets, or freeze less.")
        task = LoRA(task, targets, lora.rank, lora.alpha / lora.rank)
        # A head is usually new, so there is nothing in it to adapt.
        learning = {name for name in learning - targets if name.startswith("head/")}
        learning |= {f"{ADAPTERS}/{name}/{part}" for name in targets for part in ("down", "up")}
    require(learning, f"freeze={config.freeze} leaves nothing to learn. Freeze less.")
    forms = {
        name: forms[name]
        for name, x in named(everything).items()
        if is_accepting and forms and name in forms and name not in learning
        if role_of(name, x.shape, roles).is_linear_map
        if jax.eval_shape(full, forms[name]).shape == x.shape  # Else the start is refused.
    }
    return Compact(task, forms) if forms else task, learning.__contains__


def _param_shapes(task: Task, batch: Tree) -> Tree:
    """Its inputs are made as the trainer makes them, so that the two share one trace."""

    def init(seed: Any) -> Tree:
        return task.init(jax.random.fold_in(jax.random.key(seed), 0), optax.tree.zeros_like(batch))

    return jax.eval_shape(init, np.uint32(0))[0]


def _matching(key: str, patterns: str, names: Collection[str]) -> set[str]:
    """The names of which one of the comma-separated `patterns` matches whole parts."""
    matched: set[str] = set()
    for pattern in filter(None, (pattern.strip(" /") for pattern in patterns.split(","))):
        found = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not found:
            parts = dict.fromkeys(part for name in names for part in name.split("/"))
            raise UserError(
                f"{key} has the pattern {pattern!r}, which matches no parameter. Their names are "
                f"like {max(names, key=len, default='nothing')}, and made of: {', '.join(parts)}."
            )
        matched |= found
    return matched
