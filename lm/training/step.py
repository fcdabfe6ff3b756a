"""One training step and one validation step, as pure functions and compiled for a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from lm import xla
from lm.metrics.mean import Mean
from lm.roles import Role, Roles, declarations
from lm.training.optimizers import Optimizer
from lm.training.options import Options
from lm.training.processes import STOP_SIGNALS
from lm.training.protocols import Task, Tree
from lm.training.sharding import by_rows, weight_shardings
from lm.training.speed import matmul_flops
from lm.training.trees import name_of, named

FIRST_SCALE, LARGEST_SCALE, STEPS_PER_DOUBLING = 2.0**15, 2.0**24, 1000


class LossScale(NamedTuple):
    """Keeps float16 gradients in range: halves at an overflow, and doubles after a calm spell."""

    scale: Array
    calm_steps: Array

    def after(self, finite: Array) -> "LossScale":
        calm = jnp.where(finite, self.calm_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(calm == STEPS_PER_DOUBLING, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.scale * factor, 1, LARGEST_SCALE), calm % STEPS_PER_DOUBLING)


class TrainState(NamedTuple):
    params: Tree
    optimizer: Tree
    carry: Tree
    loss_scale: LossScale | None


class Controls(NamedTuple):
    """What the host tells a step."""

    step: Any = np.int32(0)
    cursor: Any = np.int32(0)
    shuffle: Any = np.int32(0)
    rate_factor: Any = np.float32(1)


class Report(NamedTuple):
    """What a step tells the host. It is the same in every process."""

    metrics: dict[str, Mean]
    grad_norm: Array
    learning_rate: Array
    loss_scale: Array | None
    signals: Array  # For each of `STOP_SIGNALS`, how many devices' processes have received it.

    @property
    def signal(self) -> int:
        return next((int(s) for s, n in zip(STOP_SIGNALS, self.signals, strict=True) if n), 0)


class Program(NamedTuple):
    run: jax.stages.Compiled
    flops: int  # Of the matrix products on all devices, recomputation included.


@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """Call it under `jax.set_mesh(mesh)`."""

    task: Task
    optimizer: Optimizer
    options: Options
    mesh: Mesh
    batch: Tree  # A `jax.ShapeDtypeStruct` for each array of a global batch.
    trainable: Callable[[str], bool] | None = None
    roles: Roles | None = None  # In place of those that the layers declare.
    all_roles: dict[str, Role] = dataclasses.field(default_factory=dict, init=False)  # By `_init`.
    _programs: dict[Any, Program] = dataclasses.field(default_factory=dict, init=False)

    def init(self, params: Tree = None) -> TrainState:
        """The first state, made straight in its shards. Given `params` replace the task's own."""
        wanted = named(self.abstract_state.params)

        def place(name: str, x: Any) -> Array:
            sharding, dtype = wanted[name].sharding, wanted[name].dtype
            return jax.make_array_from_callback(x.shape, sharding, lambda i: np.array(x[i], dtype))

        given = {name: place(name, x) for name, x in named(params).items()}
        init = self._jit(self._init, out_shardings=self._shardings, donate_argnums=0)
        return init(given, self._seed)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, types and shardings."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self._shapes,
            self._shardings,
        )

    def train(
        self, state: TrainState, batch: Tree, controls: Controls, signals: Array
    ) -> tuple[TrainState, Report]:
        """One step. It consumes the old state."""
        return self.program(batch).run(state, batch, controls, signals, self._varied)

    def program(self, batch: Tree) -> Program:
        shapes = tuple(x.shape for x in jax.tree.leaves(batch))
        if shapes not in self._programs:
            traced = self.traced(batch)
            flops = matmul_flops(traced.jaxpr.jaxpr)
            self._programs[shapes] = Program(traced.lower().compile(), flops)
        return self._programs[shapes]

    def traced(self, batch: Tree) -> jax.stages.Traced:
        signals = jax.ShapeDtypeStruct((self.mesh.size, len(STOP_SIGNALS)), np.float32)
        step = self._jit(
            self._train,
            in_shardings=(
                self._shardings,
                by_rows(self.mesh),
                self._whole,
                self._per_device,
                self._whole,
            ),
            out_shardings=(self._shardings, self._whole),
            donate_argnums=0,
        )
        return step.trace(self.abstract_state, batch, Controls(), signals, self._varied)

    @functools.cached_property
    def validate(self) -> Callable[[Tree, Tree, Tree], tuple[dict[str, Mean], Tree]]:
        """`(params, carry, batch) -> (metrics, carry)`."""

        def step(params: Tree, carry: Tree, batch: Tree) -> Any:
            return self._summed(lambda c, b, _: self.task.loss(params, c, b, None), carry, batch)

        return self._jit(step, out_shardings=(self._whole, by_rows(self.mesh)))

    @functools.cached_property
    def first_carry(self) -> Tree:
        if self._shapes.carry is None:
            return None
        return jax.jit(lambda: self._init({}, 0).carry, out_shardings=by_rows(self.mesh))()

    def signals(self, signal: int) -> Array:
        """This process's `signal` on its own devices, for the step to share."""
        # Floats to be summed, so that they travel with the gradients and not in a collective more.
        own = np.equal([STOP_SIGNALS], signal).astype(np.float32)
        shape = (self.mesh.size, len(STOP_SIGNALS))
        return jax.make_array_from_callback(shape, self._per_device, lambda _: own)

    def rollout_key(self, *place: Any) -> Array:
        """By shuffle and cursor in training, and by cursor alone in validation."""
        return _key(self._seed, 2, len(place), *place)

    def _jit(self, function: Callable[..., Any], **settings: Any) -> Any:
        """`jax.jit`, traced and compiled as `options.deterministic` asks."""

        @functools.wraps(function)
        def traced(*args: Any) -> Any:
            with xla.determinism(self.options.deterministic):
                return function(*args)

        options = xla.compiler_options(repeatable=self.options.deterministic)
        return jax.jit(traced, compiler_options=options, **settings)

    def _init(self, given: dict[str, Array], seed: Any) -> TrainState:
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch)
        with declarations() as declared:
            params, carry = self.task.init(_key(seed, 0), batch)
        self.all_roles.update({**declared, **(self.roles or {})})
        params = jax.tree.map_with_path(
            lambda path, x: jnp.asarray(given.get(name_of(path), x), x.dtype), params
        )
        scale = LossScale(jnp.float32(FIRST_SCALE), jnp.int32(0))
        return TrainState(
            params, self._rule.init(params), carry, scale if self.options.loss_scaling else None
        )

    def _train(
        self, state: TrainState, batch: Tree, controls: Controls, signals: Array, varied: Tree
    ) -> tuple[TrainState, Report]:
        seed, schedule = varied
        scale = None if state.loss_scale is None else state.loss_scale.scale
        # The loss is a sum, so a scale of 1 should first bring it near a mean.
        factor = 1.0 if scale is None else scale / jax.tree.leaves(batch)[0].size

        # What is frozen has no gradient, not even one of zeros to be summed over microbatches.
        learns = self._learns(state.params)
        learning = jax.tree.map(lambda x, it: x if it else optax.MaskedNode(), state.params, learns)

        def whole(learning: Tree) -> Tree:
            return jax.tree.map(lambda it, x, new: new if it else x, learns, state.params, learning)

        def objective(learning: Tree, carry: Tree, batch: Tree, part: Array | int) -> Any:
            key = _key(seed, 1, controls.shuffle, controls.cursor, part)
            metrics, carry = self.task.loss(whole(learning), carry, batch, key)
            return metrics["loss"].total * factor, (metrics, carry)

        def gradient(*part: Any) -> Any:
            grads, (metrics, carry) = jax.grad(objective, has_aux=True)(learning, *part)
            return (grads, metrics), carry

        (grads, metrics), carry = self._summed(gradient, state.carry, batch)
        if self.options.microbatches > 1:
            # Devices that may begin either the signals' sum or the loop's can wait for each other.
            metrics, signals = jax.lax.optimization_barrier((metrics, signals))
        loss = metrics["loss"]
        divisor = factor * jnp.where(loss.weight > 0, loss.weight, 1)
        grad_norm = optax.tree.norm(grads) / divisor
        finite = jnp.isfinite(grad_norm) & jnp.isfinite(loss.total)

        rate = schedule(controls.step) * controls.rate_factor

        def update(params: Tree, moments: Tree) -> tuple[Tree, Tree]:
            means = optax.tree.scale(1 / divisor, grads)
            changes, moments = self._rule.update(means, moments, params)
            moved = jax.tree.map(lambda x, d: x + (rate * d).astype(x.dtype), params, changes)
            return moved, moments

        learning, moments = _in_place_if(finite, update, (learning, state.optimizer))
        carry = optax.tree.where(finite, carry, state.carry)
        state = state._replace(params=whole(learning), optimizer=moments, carry=carry)
        if state.loss_scale is not None:
            state = state._replace(loss_scale=state.loss_scale.after(finite))
        return state, Report(metrics, grad_norm, rate, scale, signals.sum(0))

    def _summed(self, run: Callable[..., Any], carry: Tree, batch: Tree) -> tuple[Tree, Tree]:
        """Sums the first result of `run(carry, batch, index)` over the microbatches."""
        parts = self.options.microbatches
        if parts == 1:
            return run(carry, batch, 0)
        # Each takes every `parts`-th row, so that no row changes device.
        inputs = jax.tree.map(
            lambda x: x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1), (carry, batch)
        )

        def add(total: Tree, part: Tree) -> tuple[Tree, Tree]:
            result, carry = run(*part)
            return optax.tree.add(total, result), carry

        shapes = jax.eval_shape(run, *jax.tree.map(lambda x: x[0], inputs), 0)[0]
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        total, carries = jax.lax.scan(add, zeros, (*inputs, jnp.arange(parts)))
        return total, jax.tree.map(
            lambda new, old: new.swapaxes(0, 1).reshape(old.shape), carries, carry
        )

    @property
    def _seed(self) -> np.uint32:
        return np.uint32(self.options.seed)

    @functools.cached_property
    def _varied(self) -> tuple[np.uint32, Partial]:
        """Arguments and not constants, so that one cached program serves every seed and rate."""
        schedule = self.optimizer.schedule
        return self._seed, schedule if isinstance(schedule, Partial) else Partial(schedule)

    def _learns(self, params: Tree) -> Tree:
        learns = self.trainable or (lambda name: True)
        return jax.tree.map_with_path(lambda path, _: learns(name_of(path)), params)

    @property
    def _rule(self) -> optax.GradientTransformation:
        rule = self.optimizer.rule_for(self.all_roles)
        return rule if self.trainable is None else optax.masked(rule, self._learns)

    @functools.cached_property
    def _shapes(self) -> TrainState:
        return jax.eval_shape(self._init, {}, self._seed)

    @functools.cached_property
    def _shardings(self) -> TrainState:
        carry = jax.tree.map(lambda _: by_rows(self.mesh), self._shapes.carry)
        return weight_shardings(self._shapes, self.mesh, self.all_roles)._replace(carry=carry)

    @property
    def _whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def _per_device(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))


def _in_place_if(condition: Array, update: Callable[..., Tree], old: Tree) -> Tree:
    """`update(*old)` or else `old`, spelled so that the device's compiler copies neither."""
    if xla.platform() == "cpu":  # It would copy the moments for a selection.
        return jax.lax.cond(condition, update, lambda *old: old, *old)
    # For a branch, a GPU copies the whole state, and waits while the host reads the condition.
    return optax.tree.where(condition, update(*old), old)


def _key(seed: Any, *path: Any) -> Array:
    return functools.reduce(jax.random.fold_in, path, jax.random.key(seed))
