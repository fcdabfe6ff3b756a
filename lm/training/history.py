"""Which checkpoints a run keeps, and the way back into it after a stop, damage or a spike.

A rollback is one atomic write of `recovery.json`, followed by an ordinary resume. The resume drops
whatever that file has made obsolete, so a kill at any moment leads to the same place.
"""

import dataclasses
import logging
import math
from typing import Any

from lm import storage
from lm.errors import Diverged, require
from lm.training import processes
from lm.training.checkpoints import Checkpoints
from lm.training.journal import Journal
from lm.training.lock import confirm_lock
from lm.training.manifest import Damaged
from lm.training.options import Options
from lm.training.progress import Progress
from lm.training.recovery import Recovery
from lm.training.step import TrainState

FORMAT = 1

_log = logging.getLogger(__name__)


class History:
    """All processes call these methods together, and process 0 alone changes files."""

    def __init__(self, workdir: storage.PathLike, options: Options, journal: Journal):
        self.checkpoints = Checkpoints(workdir)
        self.best_loss = math.inf
        self._recovery_file = storage.as_path(workdir) / "recovery.json"
        self._options, self._journal = options, journal

    def resume(self, target: TrainState) -> tuple[TrainState | None, Progress]:
        """The newest good checkpoint, or no state if the run must begin at step 0."""
        confirm_lock(self.checkpoints.directory.parent)
        steps, latest = processes.on_leader(self._survey)
        state, progress, damaged = None, Progress(self._options.steps), []
        for step in reversed(steps):
            try:
                state = self.checkpoints.restore(step, target)
                saved = self.checkpoints.manifest(step)["progress"]
                progress = Progress.from_json(saved, self._options.steps)
                break
            except Damaged as error:
                self.checkpoints.warn(step, error)
                damaged.append(step)
        if damaged and state is None:
            raise processes.SharedError(self.checkpoints.none_left())
        if len(latest["events"]) > progress.recovery.shuffle:
            progress.recovery = Recovery(**latest)
        processes.exchange(None)  # Nothing is moved while another process still reads.
        best = processes.on_leader(lambda: self._tidy(progress, damaged))
        self.best_loss = math.inf if best is None else best
        return state, progress

    def save(self, state: TrainState, progress: Progress, valid_loss: float = math.nan) -> None:
        confirm_lock(self.checkpoints.directory.parent)
        self._journal.sync()  # A checkpoint must never be ahead of the metrics.
        self.best_loss = min(self.best_loss, valid_loss)
        safe_step = progress.watch.safe_step(progress.step, self._options.recovery)
        self.checkpoints.save(
            progress.step,
            state,
            lambda: self._prune(safe_step),
            valid_loss=valid_loss if math.isfinite(valid_loss) else None,
            progress=progress.to_json(),
        )

    def roll_back(self, progress: Progress) -> None:
        """Records the decision. `resume` carries it out."""
        self.checkpoints.wait()
        confirm_lock(self.checkpoints.directory.parent)
        policy, watch = self._options.recovery, progress.watch
        steps = processes.on_leader(self.checkpoints.steps)
        # Never further back than last time, or a lasting fault would eat the run's checkpoints.
        limit = max(watch.safe_step(progress.step, policy), progress.recovery.last_target)
        target = _newest(steps, limit) or _newest(steps, watch.onset - 1)
        try:
            recovery = progress.recovery.after(progress.step, target, watch, policy)
        except Diverged:
            self._journal.event({"event": "diverged", "step": watch.onset, "cause": watch.symptom})
            raise
        record = {"format": FORMAT, "recovery": dataclasses.asdict(recovery)}
        processes.on_leader(lambda: storage.write_json(self._recovery_file, record))
        _log.warning(
            "From step %d %s. Rolling back to step %d, with other data and %g times the rate.",
            *(watch.onset, watch.symptom, target, recovery.rate_factor),
        )

    def _survey(self) -> tuple[list[int], dict[str, Any]]:
        latest = dataclasses.asdict(Recovery())
        if storage.exists(self._recovery_file):
            latest = storage.read_versioned(self._recovery_file, FORMAT)["recovery"]
        manifests, events = self.checkpoints.manifests(), latest["events"]
        self.checkpoints.clear_unfinished()
        for step, manifest in manifests.items():
            later = events[len(manifest["progress"]["recovery"]["events"]) :]
            if event := next((event for event in later if step > event["to"]), None):
                if step < event["onset"]:  # Only suspected, and it may be the best there is.
                    self.checkpoints.set_aside(step, "rolled-back")
                else:
                    self.checkpoints.delete([step])
        return self.checkpoints.steps(), latest

    def _tidy(self, progress: Progress, damaged: list[int]) -> float | None:
        """Removes the traces of steps after `progress`, and gives the best validation loss."""
        confirm_lock(self.checkpoints.directory.parent)
        for step in damaged:
            self._journal.event({"event": "damaged", "step": step, "to": progress.step})
            self.checkpoints.set_aside(step, "damaged")
        if damaged:
            _log.warning("Falling back to the older checkpoint of step %d.", progress.step)
        if not progress.step and not progress.recovery.events:
            self._journal.set_aside()
        self._journal.rewind(progress.step)
        self._journal.withdraw("diverged")
        for event in progress.recovery.events:
            self._journal.event(event)
        self._prune(progress.watch.safe_step(progress.step, self._options.recovery))
        return min(_valid_losses(self.checkpoints.manifests()).values(), default=None)

    def _prune(self, safe_step: int) -> None:
        steps = sorted(self.checkpoints.manifests())
        best = [step for step in self.checkpoints.ranked() if step in steps][:1]
        kept = {*steps[-max(self._options.keep, self._options.average) :], *best}
        if self._options.recovery.enabled:
            kept.add(_newest(steps, safe_step))
        self.checkpoints.delete(set(steps) - kept)


def require_within(step: int, steps: int, workdir: storage.PathLike) -> None:
    require(
        step <= steps,
        f"{workdir} has already reached step {step}. Raise train.steps, or choose another "
        "--workdir.",
    )


def _newest(steps: list[int], limit: int) -> int:
    return max((step for step in steps if step <= limit), default=0)


def _valid_losses(manifests: dict[int, dict[str, Any]]) -> dict[int, float]:
    return {step: m["valid_loss"] for step, m in manifests.items() if m["valid_loss"] is not None}
