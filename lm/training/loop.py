"""The one training loop, and the reading of batches ahead of it."""

import collections
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lm import storage, xla
from lm.errors import UserError, require, require_choice
from lm.metrics.mean import Mean, one_by_one
from lm.roles import Roles
from lm.training import processes
from lm.training.logs import Metrics, RunLog
from lm.training.optimizers import Optimizer
from lm.training.options import Options
from lm.training.processes import StopRequest
from lm.training.protocols import (
    Batches,
    FiniteBatches,
    Observer,
    Rollout,
    Task,
    Tree,
    better_of,
    metric_of,
)
from lm.training.recovery import CheckpointManager, Progress, require_within
from lm.training.sharding import by_rows, make_mesh, row_shards
from lm.training.speed import total_peak_flops
from lm.training.step import Report, Stepper, TrainState
from lm.training.trees import named

LAG = 2  # The host reads a report this many steps late, so the device never waits for it.
# Batches are made in bursts, because each waking of the reader holds up a CPU's step.
FEWEST_AHEAD, BURST = 2, 16

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    state: TrainState
    step: int
    signal: int  # The one that stopped the run before its end, or 0.


def train(
    task: Task,
    data: Batches,
    optimizer: Optimizer,
    options: Options,
    *,
    workdir: storage.PathLike,
    valid: FiniteBatches | None = None,
    params: Tree = None,
    trainable: Callable[[str], bool] | None = None,
    roles: Roles | None = None,
    rollout: Rollout | None = None,
    prepare: Callable[[Tree], Tree] | None = None,
    hooks: Sequence[Callable[[Metrics], None]] = (),
    observer: Observer | None = None,
) -> Outcome:
    """Trains to `options.steps`, going on from the newest good checkpoint in `workdir`.

    Args:
      task: The loss.
      data: The training batches.
      optimizer: From `make_optimizer`, or any optax rule with a schedule.
      options: The length, the intervals, the mesh and the recovery policy.
      workdir: For checkpoints and metrics.
      valid: Batches for `valid_loss`, by which the best checkpoint is chosen.
      params: Any part of the parameters to start from. A leaf needs only `shape` and slicing.
      trainable: Says by its name whether a parameter learns. By default all do. The others are
        stored once, and not in each checkpoint.
      roles: By a parameter's name, a role in place of the one that its layer declares.
      rollout: Makes the batch of each step, and of validation. `data` and `valid` then hold its
        prompts, which are also what the task's `init` is given.
      prepare: Completes the first parameters, on the mesh and in every process, as by storing in a
        frozen one what the untrained model makes of the data. A resume finds that in a checkpoint.
      hooks: Each is called with every row of metrics, in process 0. One that has a method
        `after_step(step, metrics)` is also given each step's `Mean`s, which may not be ready yet.
      observer: Is given the parameters at each validation, and adds numbers to its row.
    """
    if options.deterministic:
        xla.order_collectives()
    mesh = make_mesh(options.mesh, data.batch_size, options.microbatches)
    stepper = Stepper(task, optimizer, options, mesh, batch_shapes(data), trainable, roles)
    with jax.set_mesh(mesh):
        leads, shapes = processes.is_leader(), stepper.abstract_state
    if valid is not None:
        check_best_by(stepper, None if rollout else batch_shapes(valid))
    require(not rollout or shapes.carry is None, "A task that has a rollout can have no carry.")
    log, best_by = RunLog(workdir, leads), metric_of(task, options.best_by)
    frozen = [
        f"params/{name}" for name in named(shapes.params) if trainable and not trainable(name)
    ]
    cools_from = getattr(optimizer.schedule, "cools_from", None)
    manager = CheckpointManager(workdir, options, log, best_by, frozen, cools_from)
    sinks = [log.write, *hooks] if leads else []
    total_peak_flops()  # Measured now, while the device is idle.
    with processes.run_lock(workdir), jax.set_mesh(mesh), StopRequest() as stop:
        try:
            while True:
                state, progress = manager.resume(shapes)
                require_within(progress.step, options.steps, workdir)
                if state is None:
                    state = stepper.init(params)
                    state = state._replace(params=prepare(state.params)) if prepare else state
                else:
                    _log.info("Resuming from step %d of %d.", progress.step, options.steps)
                if observer and progress.step < options.last_step:
                    observer.check(state.params)
                attempt = _Attempt(
                    stepper, data, valid, rollout, observer, manager, log, sinks, stop, progress
                )
                if outcome := attempt.run(state):
                    manager.finish(progress)
                    return outcome
                del state
                manager.roll_back(progress)
        except Exception:
            if jax.process_count() == 1:  # Otherwise the save may be waiting for a dead peer.
                with contextlib.suppress(Exception):
                    manager.checkpoints.wait()
            raise


def check_best_by(stepper: Stepper, batch: Tree) -> None:
    """Refuses a metric that validation will not give. `batch` is None if a rollout makes it."""
    name = metric_of(stepper.task, stepper.options.best_by).name
    known = {"loss", *better_of(stepper.task)}
    if name not in known and batch is not None:
        with jax.sharding.use_abstract_mesh(stepper.mesh.abstract_mesh):
            state = stepper.abstract_state
            known.update(jax.eval_shape(stepper.validate, state.params, state.carry, batch)[0])
    require_choice("train.best_by", name, sorted(known))


@dataclasses.dataclass
class _Attempt:
    """Training from one resume until the end, a signal or a sustained spike."""

    stepper: Stepper
    data: Batches
    valid: FiniteBatches | None
    rollout: Rollout | None
    observer: Observer | None
    manager: CheckpointManager
    log: RunLog
    sinks: Sequence[Callable[[Metrics], None]]
    stop: StopRequest
    progress: Progress

    def __post_init__(self) -> None:
        self.options, self.watched = self.stepper.options, metric_of(self.stepper.task)
        self.signal = 0  # As shared by the step, so that all processes stop at the same one.
        self.tokens = self.flops = self.seconds = 0.0

    def run(self, state: TrainState) -> Outcome | None:
        """Returns None if the run must roll back."""
        options, progress = self.options, self.progress
        cursors = map(progress.cursor, range(progress.step, options.steps))
        batches = self._feed(self.data, cursors, progress.recovery.shuffle)
        if progress.unvalidated:
            self._validate_and_save(state, progress.unvalidated)
        while progress.step < options.last_step and not self.signal:
            intervals = (options.eval_every, options.checkpoint_every)
            pause = min(options.last_step, *((progress.step // n + 1) * n for n in intervals))
            if progress.cools_from and progress.step < progress.cools_from:
                pause = min(pause, progress.cools_from)
            state, report = self._advance(state, batches, pause)
            if self._diverged:
                return None
            if self._due(options.eval_every):
                self._validate_and_save(state, self._take_row(report))
            elif self._must_save:
                self.manager.save(state, progress, {})
        return Outcome(state, progress.step, self.signal if progress.step < options.steps else 0)

    def _validate_and_save(self, state: TrainState, row: Metrics) -> None:
        progress, manager = self.progress, self.manager
        is_retry, progress.unvalidated = bool(progress.unvalidated), row
        scores = self._validate(state)
        row = self._observed(state, row | scores)
        progress.unvalidated = None
        self._log_row(row)
        if is_retry:  # Its checkpoint lacks the scores.
            processes.on_leader(lambda: manager.checkpoints.delete([progress.step]))
        if is_retry or self._must_save or manager.is_best(progress, scores):
            manager.save(state, progress, scores)

    def _observed(self, state: TrainState, row: Metrics) -> Metrics:
        if self.observer is None:
            return row
        with self._saved_on_error(state):
            added = self.observer(self.progress.step, state.params)
            if taken := sorted(added.keys() & row.keys()):
                raise processes.SharedError(f"The run logs its own {taken[0]}. Rename your metric.")
        return row | dict(added)

    @contextlib.contextmanager
    def _saved_on_error(self, state: TrainState) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if jax.process_count() == 1 or isinstance(error, processes.SharedError):
                self.manager.save_failed(state, self.progress, error)
            raise

    def _advance(
        self, state: TrainState, batches: Iterator[Tree], until: int
    ) -> tuple[TrainState, Report]:
        """Runs steps up to `until`, or to a signal or a spike, and gives the last report."""
        train_step, signals = self.stepper.train, functools.cache(self.stepper.signals)
        unread: collections.deque[tuple[Report, dict[str, Mean], int, float]] = collections.deque()
        lag = 0 if self.rollout else LAG  # A rollout waits for the step before it anyway.
        updates = getattr(self.rollout, "updates", 1)
        watchers = [sink.after_step for sink in self.sinks if hasattr(sink, "after_step")]
        clock = time.perf_counter()
        while True:
            while len(unread) <= lag and not self.signal:
                if (step := self.progress.step + len(unread)) == until:
                    break
                controls = self.progress.controls(step)
                place = controls.shuffle, controls.cursor
                batch, rolled = self._roll_out(state, next(batches), *place)
                before = time.perf_counter()
                flops = self.stepper.program(batch).flops * updates
                clock += time.perf_counter() - before  # Compiling is no part of the speed.
                state, report = train_step(state, batch, controls, signals(self.stop.signal))
                for _ in range(1, updates):
                    state, later = train_step(state, batch, controls, signals(self.stop.signal))
                    report = _joined(report, later)
                now = time.perf_counter()  # A device may do a step's work as it is given.
                unread.append((report, rolled, flops, now - clock))
                clock = now
                for watch in watchers:
                    watch(step + 1, rolled | report.metrics)
            report, rolled, flops, to_launch = unread.popleft()
            report = jax.tree.map(np.asarray, report)  # Quicker than `device_get`, for scalars.
            now = time.perf_counter()
            self.seconds, clock = self.seconds + to_launch + now - clock, now
            self._take_in(report._replace(metrics=rolled | one_by_one(report.metrics)), flops)
            if self._diverged or (not unread and (self.signal or self.progress.step == until)):
                return jax.block_until_ready(state), report

    def _take_in(self, report: Report, flops: int) -> None:
        require_choice("metric in the task's `better`", self.watched.name, report.metrics)
        self.signal = self.signal or report.signal
        self.tokens += float(report.metrics["loss"].weight)
        self.flops += flops
        if not self.progress.count(report, flops, self.options.recovery, self.watched):
            step, shuffle = self.progress.step, self.progress.recovery.shuffle
            _log.info("Step %d was skipped, because its gradient was not finite.", step)
            self.log.event({"event": "skipped", "step": step, "shuffle": shuffle})
        if self._due(self.options.log_every) and not self._due(self.options.eval_every):
            self._log_row(self._take_row(report))
        self.manager.checkpoints.wait(block=False)

    def _validate(self, state: TrainState) -> dict[str, float]:
        if not (parts := getattr(self.valid, "parts", None)):
            return {} if self.valid is None else self._measure(state, self.valid)
        each = {name: self._measure(state, part) for name, part in parts.items()}
        keys = next(iter(each.values()))
        means = {key: float(np.mean([scores[key] for scores in each.values()])) for key in keys}
        return means | {f"valid_loss/{name}": scores["valid_loss"] for name, scores in each.items()}

    def _measure(self, state: TrainState, valid: FiniteBatches) -> dict[str, float]:
        cursors = range(len(valid))[: self.options.eval_batches or None]
        carry, totals = self.stepper.first_carry, dict[str, Mean]()
        for cursor, prompts in zip(cursors, self._feed(valid, cursors, 0), strict=True):
            batch, rolled = self._roll_out(state, prompts, cursor)
            metrics, carry = self.stepper.validate(state.params, carry, batch)
            for name, mean in (rolled | jax.device_get(metrics)).items():
                mean = jax.tree.map(np.float64, mean)
                totals[name] = totals[name].plus(mean) if name in totals else mean
        if totals:
            best_by = metric_of(self.stepper.task, self.options.best_by)
            require_choice("train.best_by", best_by.name, totals)
        return {f"valid_{name}": mean.value for name, mean in totals.items()}

    def _feed(self, data: Batches, cursors: Iterable[int], shuffle: int) -> Iterator[Tree]:
        if self.rollout:
            return feed(data, cursors, shuffle, None)
        return feed(data, cursors, shuffle, self.stepper.mesh, self.options.microbatches)

    def _roll_out(
        self, state: TrainState, prompts: Tree, *place: Any
    ) -> tuple[Tree, dict[str, Mean]]:
        """A batch on the devices, and the rollout's metrics. Its key follows from `place`."""
        if self.rollout is None:
            return prompts, {}
        mesh, parts = self.stepper.mesh, self.options.microbatches
        rollout, step = self.rollout, self.progress.step
        if hasattr(rollout, "at"):
            rollout = rollout.at(step, self.options.steps)
        with self._saved_on_error(state):
            batch, metrics = rollout(state.params, prompts, self.stepper.rollout_key(*place))
        metrics = dict(metrics)
        if (samples := metrics.pop("samples", None)) and place == (0,):  # Validation's first.
            self.log.keep_samples(step, samples)
        multiple = row_shards(mesh.shape) * parts

        def put(x: Any) -> jax.Array:
            require(
                len(x) % multiple == 0,
                f"The rollout gave {len(x)} rows, which cannot be split over the devices and "
                f"{parts} microbatch(es). Make it give a multiple of {multiple}.",
            )
            if isinstance(x, jax.Array):
                return jax.device_put(x, by_rows(mesh))
            return jax.make_array_from_callback(x.shape, by_rows(mesh), x.__getitem__)

        means = {name: x if isinstance(x, Mean) else Mean(x, 1) for name, x in metrics.items()}
        # Decisions rest on these, so every process takes process 0's.
        agreed = processes.exchange({name: list(map(float, x)) for name, x in means.items()})[0]
        return jax.tree.map(put, batch), {name: Mean(*pair) for name, pair in agreed.items()}

    def _take_row(self, report: Report) -> Metrics:
        speed = {
            "tokens_per_second": self.tokens / self.seconds,
            "share_of_peak": self.flops / self.seconds / total_peak_flops(),
        }
        self.tokens = self.flops = self.seconds = 0.0
        cursor = self.progress.cursor(self.progress.step)
        read = self.data.figures(cursor) if hasattr(self.data, "figures") else {}
        return self.progress.take_row(report) | speed | read

    def _log_row(self, row: Metrics) -> None:
        for sink in self.sinks:
            sink(row)

    def _due(self, interval: int) -> bool:
        return self.progress.step % interval == 0 or self.progress.step == self.options.last_step

    @property
    def _must_save(self) -> bool:
        is_fork = self.progress.step == self.progress.cools_from
        return bool(self.signal) or is_fork or self._due(self.options.checkpoint_every)

    @property
    def _diverged(self) -> bool:
        policy = self.options.recovery
        return policy.enabled and self.progress.watch.excess >= policy.patience


def _joined(first: Report, second: Report) -> Report:
    """Of two updates in one step. If either was not finite, nor is this."""
    first, second = jax.tree.map(np.asarray, (first, second))
    metrics = {name: mean.plus(second.metrics[name]) for name, mean in first.metrics.items()}
    return second._replace(metrics=metrics, grad_norm=np.maximum(first.grad_norm, second.grad_norm))


def feed(
    data: Batches, cursors: Iterable[int], shuffle: int, mesh: Mesh | None, microbatches: int = 1
) -> Iterator[Tree]:
    """Batches on the devices, of which a process reads only its own rows, or else on the host."""
    multiple = microbatches * (row_shards(mesh.shape) if mesh else 1)
    # A CPU's step takes NumPy's arrays sooner than they can be put on its one device.
    on_host = mesh is None or (mesh.size == 1 and jax.default_backend() == "cpu")
    sharding = by_rows(mesh) if mesh and not on_host else None

    @functools.cache
    def own_rows(count: int) -> np.ndarray:
        if sharding is None:
            return np.arange(count)
        parts = sharding.addressable_devices_indices_map((count,)).values()
        return np.unique(np.concatenate([np.arange(count)[part] for part in parts]))

    def load(cursor: int) -> Tree:
        count = -(-data.rows_in(cursor, shuffle) // multiple) * multiple
        batch = data.batch(cursor, shuffle, own_rows(count))
        if sharding is None:
            return batch
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(sharding, x, (count, *x.shape[1:])),
            batch,
        )

    with ThreadPoolExecutor(1) as reader:
        ahead: collections.deque[Future[Tree]] = collections.deque()
        for cursor in cursors:
            ahead.append(reader.submit(load, cursor))
            if len(ahead) == FEWEST_AHEAD + BURST:
                yield from (ahead.popleft().result() for _ in range(BURST))
        while ahead:
            yield ahead.popleft().result()


def batch_shapes(data: Batches) -> Tree:
    rows = max(data.rows_in(0, 0), data.batch_size)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype),
        data.batch(0, 0, np.arange(1)),
    )
