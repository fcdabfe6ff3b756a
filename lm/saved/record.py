"""What a run has logged: its rows, its events, its state and its cost. It needs no jax."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from lm import storage
from lm.saved.directory import RunDirectory
from lm.training.manifest import CheckpointFiles

FIGURES = "figures.json"


class Score(NamedTuple):
    value: float
    better: str  # "lower" or "higher".


class Spent(NamedTuple):
    """The cost of the steps that stand: those that a kill or a rollback undid are not counted."""

    tokens: float  # What the loss is a mean over: for a classifier, examples.
    flops: float
    seconds: float  # In training steps, so without compiling, validation and saving.


@dataclasses.dataclass(frozen=True)
class Record:
    config: dict[str, Any]  # Empty for the trainer's own directory.
    data: dict[str, str]  # The hash of each part.
    tokenizer: str | None  # Its hash.
    rows: list[dict[str, Any]]  # Of `metrics.jsonl`.
    events: list[dict[str, Any]]  # Each `event` is rollback, skipped, damaged, failed or diverged.
    fitted: bool  # Counted or solved, and so without steps.
    workdir: storage.PathLike | None = None
    overlap: float = 0.0  # The share of the validation data that is in the training data too.

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def steps(self) -> int:
        """How many are planned, or 0 if it does not say."""
        return int(self.config["train"]["steps"]) if self.config else 0

    @property
    def status(self) -> Literal["finished", "unfinished", "diverged"]:
        """An unfinished run is going, or was stopped: only its lock could tell which."""
        if self.events_of("diverged"):
            return "diverged"
        if not self.rows or (not self.fitted and self.step < self.steps):
            return "unfinished"
        last = self.rows[-1]  # With recovery off, a run goes on to its end whatever its loss.
        lost = not self.fitted and last.get("loss") is None and last.get("grad_norm") is None
        return "diverged" if lost else "finished"

    @property
    def spent(self) -> Spent | None:
        """None for a fitted model, and before the first row."""
        if not self.rows or "tokens" not in self.rows[-1]:
            return None
        return Spent(*(float(self.column(name)[-1]) for name in Spent._fields))

    @functools.cached_property
    def best_row(self) -> dict[str, Any]:
        """That of the checkpoint that loads, or with no checkpoint, of the lowest `valid_loss`."""
        if self.workdir and (step := CheckpointFiles(self.workdir).best()) is not None:
            return next((row for row in self.rows if row["step"] == step), {"step": step})
        losses = self.column("valid_loss")
        return self.rows[np.nanargmin(losses)] if np.isfinite(losses).any() else {"step": 0}

    @functools.cached_property
    def scores(self) -> dict[str, Score]:
        """Of the best checkpoint in validation, by metric. The first is the one that ranks."""
        found = {}
        for saved in (
            storage.read_rows(RunDirectory(self.workdir).path / FIGURES) if self.workdir else ()
        ):
            if (saved.get("step"), saved.get("best_step")) == (self.step, self.best_row["step"]):
                found = {name: Score(*pair) for name, pair in saved["scores"].items()}
        row = {name: x for name, x in self.best_row.items() if _is_number(x)}
        if "valid_reward" in row:  # A policy's loss ranks nothing.
            return {"reward": Score(row["valid_reward"], "higher")} | found
        if "valid_accuracy" in row or "valid_error" in row:
            accuracy = row["valid_accuracy"] if "valid_accuracy" in row else 1 - row["valid_error"]
            found.setdefault("accuracy", Score(accuracy, "higher"))
        if "valid_loss" in row:
            found.setdefault("valid_loss", Score(row["valid_loss"], "lower"))
        return found

    @functools.cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def events_of(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event.get("event") == kind]

    def column(self, name: str) -> np.ndarray:
        """`[rows]`, with NaN where a row has no such number. `seconds` is a running total."""
        if name == "seconds":
            tokens, speed = self.column("tokens"), self.column("tokens_per_second")
            return np.nancumsum(np.diff(tokens, prepend=0) / np.where(speed > 0, speed, np.nan))
        return self._columns[name][0] if name in self._columns else np.full(len(self.rows), np.nan)

    def rows_with(self, name: str) -> np.ndarray:
        """The indices of the rows that logged `name`, if only as not finite."""
        return self._columns[name][1]

    @functools.cached_property
    def _columns(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        columns = {}
        for name in self.names:
            values = (row.get(name) for row in self.rows)
            numbers = np.array([x if type(x) in (int, float) else np.nan for x in values], float)
            columns[name] = numbers, np.flatnonzero([name in row for row in self.rows])
        return columns


def read_record(workdir: storage.PathLike) -> Record:
    directory = RunDirectory(workdir)
    rows, events = (storage.read_rows(directory.path / f"{n}.jsonl") for n in ("metrics", "events"))
    rows = [row for row in rows if isinstance(row.get("step"), int)]
    if directory.is_trainers:
        return Record({}, {}, None, rows, events, fitted=False, workdir=workdir)
    saved = directory.read()
    identity = saved["config"], saved["data"], saved["tokenizer"]
    has_no_steps = directory.fitted.exists() or ("weights" in saved and not rows)
    rows = rows or [{"step": 0}] * ("weights" in saved)
    return Record(*identity, rows, events, has_no_steps, workdir, saved.get("valid_overlap", 0.0))


def write_figures(
    workdir: storage.PathLike, step: int, figures: Mapping[str, Any], better: Mapping[str, str]
) -> None:
    """Keeps the closing `figures` that are metrics, so that runs can be ranked with no model."""
    scores = {
        k: [float(figures[k]), way] for k, way in better.items() if _is_number(figures.get(k))
    }
    row = {"step": step, "best_step": figures["best_step"], "scores": scores}
    storage.write_bytes(RunDirectory(workdir).path / FIGURES, json.dumps(row).encode() + b"\n")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def overlap_caution(share: float) -> str:
    return (
        f"Of the validation data, {100 * share:.3g}% overlaps the training data, which flatters "
        "the validation figures."
    )
