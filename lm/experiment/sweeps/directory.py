"""A sweep's directory: `sweep.json`, its `runs/`, and their outcomes under `results/`."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from lm import storage
from lm.config.specs import completed, plain
from lm.config.trust import stored_config
from lm.errors import UserError, require
from lm.experiment.configs import base_config
from lm.experiment.sweeps.law import Rungs
from lm.experiment.sweeps.plan import Settings, Variant
from lm.saved.directory import DATA_PATHS, differences, stray_files

FORMAT = 1
TUNING_SEED = 1000  # Above the first. A candidate that won by luck takes none of it into the table.
SHORTEST_ROUND = 1 / 16  # Of a run's steps. Any earlier, it is still warming up.

# With these a run that ran out of memory can be tried again. Data is compared by its content.
_FREE_KEYS = (
    *(*DATA_PATHS, "data.encoding", "data.former_reading"),
    *("mesh", "model.remat", "train.microbatches", "train.log_every"),
)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one run."""

    seed: int
    workdir: str
    status: Literal["waiting", "finished", "failed", "diverged", "stopped"] = "waiting"
    error: str = ""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    curves: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    # By figure: two runs' can be compared only if this text is the same for both.
    yardsticks: dict[str, str] = dataclasses.field(default_factory=dict)
    # By figure, if it counts right answers: how far one more would move it.
    grains: dict[str, float] = dataclasses.field(default_factory=dict)
    job: str = ""  # The name under which a launcher last had it.


class Entry(NamedTuple):
    """A variant, and what its runs begin from."""

    variant: Variant
    seed: int  # The first.
    config: dict[str, Any]  # Plain, and without the key that is tuned.
    data: dict[str, str]  # Hashes.


class Design(NamedTuple):
    """The content of `sweep.json`."""

    metric: str
    better: dict[str, str]  # "lower" or "higher", for each figure that may be the metric.
    seeds: int
    valid_bytes: int
    entries: list[Entry]
    commits: Mapping[str, str] = {}  # Of the models on the Hub, so that all runs have the same.
    halving: int = 0
    rungs: Rungs | None = None  # Of a ladder.

    @property
    def folds(self) -> int:
        return int(self.entries[0].config.get("data", {}).get("folds", 0))

    @property
    def runs(self) -> int:
        """Of each variant. Their seeds count up, and a run's seed chooses its fold."""
        return self.seeds * (self.folds or 1)

    @property
    def rounds(self) -> list[float]:
        """The shares of the steps after which halving stops some of the baseline's rivals."""
        if not self.halving or (rivals := len(self.entries) - 1) < 2:
            return []
        most = max(min(rivals, 1 / SHORTEST_ROUND), self.halving)
        powers = (self.halving**power for power in range(int(most).bit_length(), 0, -1))
        return [1 / power for power in powers if power <= most]

    def loss(self, outcome: "Outcome") -> float:
        """Its metric, with the sign that makes less better. Infinite if it has none."""
        sign = -1 if self.better[self.metric] == "higher" else 1
        return sign * outcome.figures.get(self.metric, sign * math.inf)


class Halving(NamedTuple):
    going: list[Entry]  # The rivals of the baseline that have not been stopped.
    share: float  # Of the steps, which they train to next. 1 once all rounds are over.
    stopped: dict[str, tuple[float, Outcome]]  # By name: the share, and the outcome there.


class SweepDirectory:
    def __init__(self, path: storage.PathLike):
        self.path = storage.as_path(path)
        self._file = self.path / "sweep.json"

    @property
    def has_begun(self) -> bool:
        return self.path.is_dir() and self._file.exists()

    def read(self) -> Design:
        require(self.has_begun, f"{self.path} is not a sweep: it has no sweep.json.")
        saved = storage.read_versioned(self._file, FORMAT)
        try:
            entries = list(map(_entry, saved["variants"]))
            better, metric = dict(saved["better"]), saved["metric"]
            if not entries or metric not in better:
                raise KeyError(metric if entries else "variants")
            sizes = int(saved["seeds"]), saved["valid_bytes"]
            commits, halving = dict(saved.get("commits", {})), int(saved.get("halving", 0))
            rungs = Rungs(**saved["rungs"]) if saved.get("rungs") else None
            return Design(metric, better, *sizes, entries, commits, halving, rungs)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self._file} is damaged ({error!r}). Restore it from a copy."
            ) from None

    def write(self, design: Design) -> None:
        record = design._replace(commits=dict(design.commits))._asdict()
        record["rungs"] = design.rungs and design.rungs._asdict()
        variants = [
            {
                **entry.variant._asdict(),
                "seed": entry.seed,
                "data": entry.data,
                "config": entry.config,
            }
            for entry in record.pop("entries")
        ]
        storage.write_json(self._file, {"format": FORMAT, **record, "variants": variants})

    def check(self, design: Design) -> None:
        """Refuses anything but an empty directory, or a sweep that `design` repeats or adds to."""
        if not self.has_begun:
            require(
                not self.path.exists() or (self.path.is_dir() and not stray_files(self.path)),
                f"{self.path} holds something that is not a sweep. Choose a new --workdir.",
            )
            return
        changes = _changes(self.read(), design)
        require(
            not changes,
            f"{self.path} holds a different sweep. A sweep can only gain seeds and values. "
            "Choose another --workdir, or mend these:\n  " + "\n  ".join(dict.fromkeys(changes)),
        )

    def outcome(self, settings: Settings, seed: int, share: float = 1) -> Outcome:
        """After that `share` of its steps."""
        file = self._result(settings, seed, share)
        workdir = str(self.path / "runs" / _folder(settings) / f"seed-{seed}")
        if not file.exists():
            return Outcome(seed, workdir)
        saved = storage.read_versioned(file, FORMAT)
        names = [field.name for field in dataclasses.fields(Outcome)][2:]
        require(
            all(isinstance(saved.get(n), type(getattr(Outcome(0, ""), n))) for n in names),
            f"{file} is damaged. Delete it, and lm sweep measures the run again.",
        )
        return Outcome(seed, workdir, **{name: saved[name] for name in names})

    def record(self, settings: Settings, outcome: Outcome, share: float = 1) -> None:
        saved = dataclasses.asdict(outcome)
        del saved["workdir"]  # So that the sweep can be moved.
        storage.write_json(self._result(settings, outcome.seed, share), {"format": FORMAT, **saved})

    def _result(self, settings: Settings, seed: int, share: float) -> Any:
        part = f"-at-1-in-{1 / share:.0f}" if share < 1 else ""
        return self.path / "results" / _folder(settings) / f"seed-{seed}{part}.json"

    def trials(self, entry: Entry) -> list[Outcome]:
        """The run of each candidate."""
        choices = entry.variant.choices if entry.variant.candidates else []
        return [self.outcome(settings, entry.seed + TUNING_SEED) for settings in choices]

    def chosen(self, entry: Entry, design: Design) -> Settings | None:
        """A variant's settings with its best candidate. None while there is no telling which."""
        if not (trials := self.trials(entry)):
            return entry.variant.settings
        losses = list(map(design.loss, trials))
        if min(losses) == math.inf or any(trial.status == "waiting" for trial in trials):
            return None
        return entry.variant.choices[losses.index(min(losses))]

    def halving(self, design: Design, rounds: int | None = None) -> Halving:
        """Successive halving (Jamieson and Talwalkar, 2016), as far as outcomes or `rounds` go."""
        going, stopped = design.entries[1:], dict[str, tuple[float, Outcome]]()
        for index, share in enumerate(design.rounds):
            runs = {e.variant.name: self.outcome(e.variant.settings, e.seed, share) for e in going}
            if index == rounds or any(run.status == "waiting" for run in runs.values()):
                return Halving(going, share, stopped)
            sound = [name for name, run in runs.items() if not run.error]
            sound.sort(key=lambda name: design.loss(runs[name]))
            kept = sound[: math.ceil(len(runs) / design.halving)]
            stopped |= {name: (share, run) for name, run in runs.items() if name not in kept}
            going = [entry for entry in going if entry.variant.name in kept]
        return Halving(going, 1, stopped)


def is_sweep(path: storage.PathLike) -> bool:
    return SweepDirectory(path).has_begun


def _entry(saved: dict[str, Any]) -> Entry:
    candidates = list(map(dict, saved["candidates"]))
    variant = Variant(str(saved["name"]), dict(saved["settings"]), candidates)
    return Entry(
        variant,
        int(saved["seed"]),
        stored_config(saved["config"], "The sweep", storage.as_path("."), False),
        dict(saved["data"]),
    )


def _changes(old: Design, new: Design) -> list[str]:
    changes, base = [], plain(base_config())
    if new.seeds < old.seeds:
        changes.append(f"--seeds: {old.seeds} there, {new.seeds} here")
    if new.valid_bytes != old.valid_bytes:
        changes.append(f"--valid_bytes: {old.valid_bytes} there, {new.valid_bytes} here")
    if old.halving and new.halving:  # Without it, a sweep finishes those that were stopped.
        for flag, then, now in [
            ("--halving", old.halving, new.halving),
            ("--metric, with --halving", old.metric, new.metric),
            ("variants, with --halving", len(old.entries), len(new.entries)),
        ]:
            changes += [f"{flag}: {then} there, {now} here"] * (then != now)
    elif new.halving:
        changes.append("--halving: here, and not there")
    for there in old.entries:
        here = next(
            (entry for entry in new.entries if _extends(entry.variant, there.variant)), None
        )
        if here is None:
            changes.append(f"{there.variant.name}: there, and not here or with other values")
            continue
        changes += differences(
            completed(there.config, base), completed(here.config, base), _FREE_KEYS
        )
        changes += [
            f"data.{k}: its content" for k in here.data if here.data[k] != there.data.get(k)
        ]
    return changes


def _extends(new: Variant, old: Variant) -> bool:
    return new.settings == old.settings and all(c in new.candidates for c in old.candidates)


def _folder(settings: Settings) -> str:
    """A name to read, and a hash that keeps apart the settings that would share one."""
    pairs = sorted(settings.items())
    words = "-".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs) or "baseline"
    digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', words)[:60].strip('.-')}-{digest}"
