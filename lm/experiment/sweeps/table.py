"""A sweep's table, from its directory alone: finished or not, and without jax."""

import dataclasses
import statistics
from collections.abc import Sequence

from lm import storage
from lm.experiment.sweeps.caveats import caveats
from lm.experiment.sweeps.directory import Design, Entry, Outcome, SweepDirectory
from lm.experiment.sweeps.plan import Settings, describe
from lm.experiment.sweeps.verdicts import confidence, judge, mean_interval
from lm.metrics import Interval
from lm.readable import short

BUDGETS = ("parameters", "tokens", "flops", "seconds")


@dataclasses.dataclass(frozen=True)
class VariantResult:
    """One variant. Its figures are means over the runs that have finished."""

    name: str
    settings: Settings  # With the candidate that was chosen, if a key is tuned.
    verdict: str  # "baseline", "better", "worse", "cannot tell" or "failed".
    mean: float | None
    interval: Interval | None
    difference: float | None  # From the baseline, paired by seed.
    difference_interval: Interval | None  # Corrected for the number of comparisons.
    comparable: bool  # Whether it was measured by the baseline's yardstick.
    parameters: float | None
    tokens: float | None
    flops: float | None
    seconds: float | None
    figures: dict[str, float]  # All that could have been the metric.
    runs: list[Outcome]
    tuned: str  # The key that is tuned, if one is.
    trials: dict[str, Outcome]  # By each candidate's value.


@dataclasses.dataclass(frozen=True)
class Table:
    workdir: str
    metric: str
    higher_is_better: bool
    seeds: int
    confidence: float  # Of each difference's interval.
    finished: bool
    warnings: list[str]
    variants: list[VariantResult]  # The first is the baseline.

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows of text for people to read. Nothing in them is escaped."""
        others = [name for v in self.variants for name in v.figures if name != self.metric]
        others = list(dict.fromkeys(others))
        header = ["variant", "runs", self.metric, "95% interval", "difference"]
        header += [f"{100 * self.confidence:.4g}% interval", "verdict", *others]
        rows = [
            [
                *(_title(v), _tally(v.runs), _figure(v.mean), _span(v.interval)),
                *(_figure(v.difference, "+"), _span(v.difference_interval, "+"), v.verdict),
                *(_figure(v.figures.get(name)) for name in others),
                *("-" if (x := getattr(v, name)) is None else short(x) for name in BUDGETS),
            ]
            for v in self.variants
        ]
        return [*header, "parameters", "tokens", "FLOPs", "seconds"], rows


def read_sweep(workdir: storage.PathLike) -> Table:
    directory = SweepDirectory(workdir)
    return tabulate(directory.read(), directory)


def tabulate(design: Design, directory: SweepDirectory) -> Table:
    variants: list[VariantResult] = []
    for entry in design.entries:
        standing = _standing(entry, design, directory)
        variants.append(_against(variants[0], standing, design) if variants else standing)
    runs = [run for v in variants for run in (*v.runs, *v.trials.values())]
    return Table(
        str(directory.path),
        design.metric,
        design.better[design.metric] == "higher",
        design.seeds,
        confidence(len(variants) - 1),
        all(run.status != "waiting" for run in runs),
        list(caveats(variants, design)),
        variants,
    )


def _standing(entry: Entry, design: Design, directory: SweepDirectory) -> VariantResult:
    variant, trials = entry.variant, directory.trials(entry)
    chosen = directory.chosen(entry, design)
    settings = variant.settings if chosen is None else chosen
    runs = [directory.outcome(settings, entry.seed + index) for index in range(design.seeds)]
    if chosen is None:
        hopeless = all(trial.status in ("failed", "diverged") for trial in trials)
        state = ("failed", "No candidate finished.") if hopeless else ("waiting", "")
        runs = [Outcome(run.seed, run.workdir, *state) for run in runs]  # type: ignore[arg-type]
    means = {name: _mean(runs, name) for name in (*design.better, *BUDGETS)}
    return VariantResult(
        name=variant.name,
        settings=settings,
        # The runs that survive are the lucky ones, so they do not speak for a variant.
        verdict="failed" if any(run.error for run in runs) else "baseline",
        mean=means[design.metric],
        interval=mean_interval(_values(runs, design.metric)),
        difference=None,
        difference_interval=None,
        comparable=True,
        **{name: means[name] for name in BUDGETS},
        figures={name: x for name in design.better if (x := means[name]) is not None},
        runs=runs,
        tuned=next((key for candidate in variant.candidates for key in candidate), ""),
        trials={v: t for c, t in zip(variant.candidates, trials, strict=True) for v in c.values()},
    )


def _against(baseline: VariantResult, other: VariantResult, design: Design) -> VariantResult:
    metric = design.metric
    pairs = [
        pair
        for pair in zip(baseline.runs, other.runs, strict=True)
        if all(metric in run.figures for run in pair)
    ]
    comparable = all(a.yardsticks.get(metric) == b.yardsticks.get(metric) for a, b in pairs)
    pairs = pairs if comparable else []
    verdict, difference, interval = judge(
        [first.figures[metric] for first, _ in pairs],
        [second.figures[metric] for _, second in pairs],
        len(design.entries) - 1,
        design.better[metric] == "higher",
        max((first.grains.get(metric, 0.0) for first, _ in pairs), default=0.0),
    )
    return dataclasses.replace(
        other,
        verdict="failed" if other.verdict == "failed" else verdict,
        difference=difference,
        difference_interval=interval,
        comparable=comparable,
    )


def _values(runs: Sequence[Outcome], name: str) -> list[float]:
    return [run.figures[name] for run in runs if name in run.figures]


def _mean(runs: Sequence[Outcome], name: str) -> float | None:
    return statistics.mean(values) if (values := _values(runs, name)) else None


def _title(variant: VariantResult) -> str:
    chosen = {key: value for key, value in variant.settings.items() if key == variant.tuned}
    return f"{variant.name} {describe(chosen)}" if chosen else variant.name


def _tally(runs: Sequence[Outcome]) -> str:
    statuses = [run.status for run in runs]
    ended = [f"{n} {status}" for status in ("diverged", "failed") if (n := statuses.count(status))]
    return ", ".join([f"{statuses.count('finished')} of {len(runs)}", *ended])


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.4{'f' if abs(value) < 1e6 else 'g'}}"


def _span(interval: Interval | None, sign: str = "") -> str:
    return "-" if interval is None else " to ".join(_figure(end, sign) for end in interval)
