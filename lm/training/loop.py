"""The one training loop."""

import collections
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lm import storage, xla
from lm.errors import require_choice
from lm.metrics.mean import Mean
from lm.training import processes
from lm.training.feed import batch_shapes, feed
from lm.training.history import History, require_within
from lm.training.journal import Journal, Row
from lm.training.lock import run_lock
from lm.training.optimizers import Optimizer
from lm.training.options import Options
from lm.training.progress import Progress
from lm.training.protocols import Batches, FiniteBatches, Task, Tree
from lm.training.sharding import make_mesh
from lm.training.signals import StopRequest
from lm.training.speed import total_peak_flops
from lm.training.step import Report, Stepper, TrainState

LAG = 2  # The host reads a report this many steps late, so the device never waits for it.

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
    hooks: Sequence[Callable[[Row], None]] = (),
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
      trainable: Says by its name whether a parameter learns. By default all do.
      hooks: Each is called with every row of metrics, in process 0.
    """
    if options.deterministic:
        xla.order_collectives()
    mesh = make_mesh(options.mesh, data.batch_size, options.microbatches)
    stepper = Stepper(task, optimizer, options, mesh, batch_shapes(data), trainable)
    journal = Journal(workdir, processes.is_leader())
    history = History(workdir, options, journal)
    sinks = [journal.write, *hooks] if processes.is_leader() else []
    total_peak_flops()  # Measured now, while the device is idle.
    with run_lock(workdir), jax.set_mesh(mesh), StopRequest() as stop:
        try:
            while True:
                state, progress = history.resume(stepper.abstract_state)
                require_within(progress.step, options.steps, workdir)
                if state is None:
                    state = stepper.init(params)
                else:
                    _log.info("Resuming from step %d of %d.", progress.step, options.steps)
                attempt = _Attempt(stepper, data, valid, history, journal, sinks, stop, progress)
                if outcome := attempt.run(state):
                    history.checkpoints.wait()
                    processes.exchange(None)  # The checkpoint is whole for all, or none returns.
                    return outcome
                del state
                history.roll_back(progress)
        except Exception:
            if jax.process_count() == 1:  # Otherwise the save may be waiting for a dead peer.
                with contextlib.suppress(Exception):
                    history.checkpoints.wait()
            raise


class _Attempt:
    """Training from one resume until the end, a signal or a sustained spike."""

    def __init__(
        self,
        stepper: Stepper,
        data: Batches,
        valid: FiniteBatches | None,
        history: History,
        journal: Journal,
        sinks: Sequence[Callable[[Row], None]],
        stop: StopRequest,
        progress: Progress,
    ):
        self.stepper, self.options, self.data, self.valid = stepper, stepper.options, data, valid
        self.history, self.journal, self.sinks = history, journal, sinks
        self.stop, self.progress = stop, progress
        self.signal = 0  # As shared by the step, so that all processes stop at the same one.
        self.tokens = self.flops = self.seconds = 0.0

    def run(self, state: TrainState) -> Outcome | None:
        """Returns None if the run must roll back."""
        options, progress = self.options, self.progress
        cursors = map(progress.cursor, range(progress.step, options.steps))
        batches = feed(self.data, cursors, progress.recovery.shuffle, self.stepper.mesh)
        while progress.step < options.steps and not self.signal:
            intervals = (options.eval_every, options.checkpoint_every)
            pause = min(options.steps, *((progress.step // n + 1) * n for n in intervals))
            state, report = self._advance(state, batches, pause)
            if self._diverged:
                return None
            valid_loss = math.nan
            if self._due(options.eval_every):
                scores = self._validate(state.params)
                self._log_row(report, scores)
                valid_loss = self._criterion(scores)
            improved = valid_loss < self.history.best_loss
            if improved or self.signal or self._due(options.checkpoint_every):
                self.history.save(state, progress, valid_loss)
        return Outcome(state, progress.step, self.signal if progress.step < options.steps else 0)

    def _advance(
        self, state: TrainState, batches: Iterator[Tree], until: int
    ) -> tuple[TrainState, Report]:
        """Runs steps up to `until`, or to a signal or a spike, and gives the last report."""
        train_step, signals = self.stepper.train, functools.cache(self.stepper.signals)
        unread: collections.deque[tuple[Report, int]] = collections.deque()
        clock = time.perf_counter()
        while True:
            while len(unread) <= LAG and not self.signal:
                if (step := self.progress.step + len(unread)) == until:
                    break
                batch, controls = next(batches), self.progress.controls(step)
                before = time.perf_counter()
                flops = self.stepper.program(batch).flops
                clock += time.perf_counter() - before  # Compiling is no part of the speed.
                state, report = train_step(state, batch, controls, signals(self.stop.signal))
                unread.append((report, flops))
            report, flops = unread.popleft()
            report = jax.tree.map(np.asarray, report)  # Quicker than `device_get`, for scalars.
            now = time.perf_counter()
            self.seconds, clock = self.seconds + now - clock, now
            self._take_in(report, flops)
            if self._diverged or (not unread and (self.signal or self.progress.step == until)):
                return jax.block_until_ready(state), report

    def _take_in(self, report: Report, flops: int) -> None:
        self.signal = self.signal or report.signal
        self.tokens += float(report.metrics["loss"].weight)
        self.flops += flops
        if not self.progress.count(report, flops, self.options.recovery):
            step, shuffle = self.progress.step, self.progress.recovery.shuffle
            _log.info("Step %d was skipped, because its gradient was not finite.", step)
            self.journal.event({"event": "skipped", "step": step, "shuffle": shuffle})
        if self._due(self.options.log_every) and not self._due(self.options.eval_every):
            self._log_row(report, {})
        self.history.checkpoints.wait(block=False)

    def _validate(self, params: Tree) -> dict[str, float]:
        if self.valid is None:
            return {}
        cursors = range(len(self.valid))[: self.options.eval_batches or None]
        carry, totals = self.stepper.first_carry, dict[str, Mean]()
        for batch in feed(self.valid, cursors, 0, self.stepper.mesh):
            metrics, carry = self.stepper.validate(params, carry, batch)
            for name, (total, weight) in jax.device_get(metrics).items():
                totals[name] = totals.get(name, Mean(0, 0)).plus(Mean(float(total), float(weight)))
        return {f"valid_{name}": mean.value for name, mean in totals.items()}

    def _criterion(self, scores: dict[str, float]) -> float:
        if not scores or not self.options.best_by:
            return math.nan
        metrics = (name.removeprefix("valid_") for name in scores)
        require_choice("train.best_by", self.options.best_by, metrics)
        return scores[f"valid_{self.options.best_by}"]

    def _log_row(self, report: Report, scores: dict[str, float]) -> None:
        speed = {
            "tokens_per_second": self.tokens / self.seconds,
            "share_of_peak": self.flops / self.seconds / total_peak_flops(),
        }
        self.tokens = self.flops = self.seconds = 0.0
        row = self.progress.take_row(report) | speed | scores
        for sink in self.sinks:
            sink(row)

    def _due(self, interval: int) -> bool:
        return self.progress.step % interval == 0 or self.progress.step == self.options.steps

    @property
    def _diverged(self) -> bool:
        policy = self.options.recovery
        return policy.enabled and self.progress.watch.excess >= policy.patience
