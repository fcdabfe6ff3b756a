"""A sweep's table, its verdicts and their caveats, from its directory alone, and without jax."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm import storage
from lm.experiment.sweeps.directory import Design, Entry, Outcome, SweepDirectory
from lm.experiment.sweeps.plan import Settings, describe
from lm.metrics import Interval, paired_interval
from lm.readable import short
from lm.saved.directory import overlap_caution

BUDGETS = ("parameters", "tokens", "flops", "seconds")
ERROR_RATE = 0.05  # The chance of any false verdict in a whole table.
ROUNDING = 1e-6  # Relative. A difference this small comes from the order of a float32 sum.
BUDGET_RATIO = 1.1  # Budgets that are further apart than this are not alike.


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
        result = _result(entry, design, directory)
        variants.append(_against(variants[0], result, design) if variants else result)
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


def _result(entry: Entry, design: Design, directory: SweepDirectory) -> VariantResult:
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


class Judgement(NamedTuple):
    verdict: str  # "better", "worse" or "cannot tell".
    difference: float | None = None
    interval: Interval | None = None


def confidence(comparisons: int) -> float:
    """Bonferroni's level. Unlike Holm's steps it gives intervals that agree with the verdicts."""
    return 1 - ERROR_RATE / max(comparisons, 1)


def judge(
    baseline: Sequence[float],
    other: Sequence[float],
    comparisons: int = 1,
    higher_is_better: bool = False,
    grain: float = 0.0,
) -> Judgement:
    """Student's paired test, of figures that are paired by seed.

    A figure that moves in steps of `grain`, as an accuracy does, can differ by the same amount at
    every seed by mere chance. So the differences are never taken to vary by less than one step.
    """
    if not len(baseline):
        return Judgement("cannot tell")
    difference = float(np.mean(np.subtract(other, baseline)))
    if len(baseline) < 2:
        return Judgement("cannot tell", difference)
    least = max(grain, ROUNDING * float(np.abs(baseline).mean()))
    interval = paired_interval(baseline, other, confidence(comparisons), least)
    if interval.low <= 0 <= interval.high:
        return Judgement("cannot tell", difference, interval)
    verdict = "better" if (difference > 0) == higher_is_better else "worse"
    return Judgement(verdict, difference, interval)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's 95% interval of one variant's mean. Verdicts do not use it."""
    return paired_interval([0.0] * len(values), values) if len(values) > 1 else None


def caveats(variants: Sequence[VariantResult], design: Design) -> Iterator[str]:
    baseline, *others = variants
    runs = [run for variant in variants for run in variant.runs]
    if waiting := sum(run.status == "waiting" for run in runs):
        yield (
            f"{waiting} of the {len(runs)} runs have not finished, so the verdicts may change. The "
            "same command goes on with them."
        )
    yield from _failures(variants)
    shares = {v.name: run.figures.get("valid_overlap") for v in variants for run in v.runs[:1]}
    for share in filter(None, dict.fromkeys(shares.values())):
        names = ", ".join(name for name in shares if shares[name] == share)
        yield f"{names}: {overlap_caution(share)}"
    if others and design.seeds == 1:
        yield "One seed cannot tell a difference from luck. Add more, as with --seeds=3."
    if strangers := [variant.name for variant in others if not variant.comparable]:
        yield (
            f"The baseline's {design.metric} cannot be compared with that of {', '.join(strangers)}"
            ": a tokenizer leaves out part of the text, or the data or the loss is not the same."
        )
    if fixed := [variant.name for variant in variants if _ignores_seed(variant, design.metric)]:
        yield (
            f"Every seed gave the same figure for {', '.join(fixed)}. That is exact for this "
            "validation data; lm compare tells how much it owes to the choice of data."
        )
    if twins := [variant.name for variant in others if variant.settings == baseline.settings]:
        yield f"{', '.join(twins)}: the baseline's own runs. For others, use --vary=seed=0,100."
    yield from _budgets(baseline, others)
    for variant in variants:
        yield from _tuning(variant, design.metric)


def _failures(variants: Sequence[VariantResult]) -> Iterator[str]:
    for variant in variants:
        seeds: dict[str, list[str]] = {}
        for run in variant.runs:
            if run.error:
                seeds.setdefault(f"{run.status}: {run.error}", []).append(str(run.seed))
        for how, numbers in seeds.items():
            yield f"{variant.name}, seed {', '.join(numbers)}, {how}"
        if count := sum(run.figures.get("rollbacks", 0) for run in variant.runs):
            yield (
                f"{variant.name} finished only after {count:.0f} rollback(s), which may have "
                "lowered its learning rate. Set recovery.max_rollbacks=0 to count that as diverged."
            )
    if variants[1:] and variants[0].verdict == "failed":
        yield "The others are compared with the baseline only at the seeds where it finished."


def _ignores_seed(variant: VariantResult, metric: str) -> bool:
    values = [run.figures[metric] for run in variant.runs if metric in run.figures]
    return len(values) > 1 and len(set(values)) == 1


def _budgets(baseline: VariantResult, others: Sequence[VariantResult]) -> Iterator[str]:
    for variant in others:
        ratios = [
            f"{own / usual:.3g} times the {title}"
            for title in ("parameters", "tokens", "FLOPs")
            if (own := getattr(variant, title.lower()))
            and (usual := getattr(baseline, title.lower()))
            and max(own / usual, usual / own) > BUDGET_RATIO
        ]
        if ratios:
            yield f"Budgets differ: {variant.name} has {' and '.join(ratios)} of the baseline."


def _tuning(variant: VariantResult, metric: str) -> Iterator[str]:
    key, trials = variant.tuned, variant.trials
    for value, trial in trials.items():
        if trial.error:
            yield f"{variant.name}, trying {key}={value}, {trial.status}: {trial.error}"
    if len({trial.yardsticks.get(metric) for trial in trials.values() if trial.figures}) > 1:
        yield f"{variant.name}: its values of {key} have no common yardstick, so none is the best."
    if key in variant.settings:
        try:
            numbers, best = list(map(float, trials)), float(variant.settings[key])
        except ValueError:  # Names have no order, and so no edge.
            return
        if best in (min(numbers), max(numbers)):
            yield f"{variant.name}: its best {key} is at the edge of those tried. Add one beyond."
