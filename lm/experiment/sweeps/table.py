"""A sweep's table, its verdicts and their caveats, from its directory alone, and without jax."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm import storage
from lm.experiment.sweeps.directory import Design, Entry, Halving, Outcome, SweepDirectory
from lm.experiment.sweeps.law import FEWEST_POINTS, Law, Scaling, cautions, fit_law, scaling_of
from lm.experiment.sweeps.plan import Settings, describe
from lm.metrics import paired_interval
from lm.metrics.intervals import Interval
from lm.readable import as_html, short
from lm.saved.record import overlap_caution

BUDGETS = ("parameters", "tokens", "flops", "seconds")
COUNTED = ("accuracy", "f1", "recall_at_1")  # Figures that move in steps of one right answer.
ERROR_RATE = 0.05  # The chance of any false verdict in a whole table.
ROUNDING = 1e-6  # Relative. A difference this small comes from the order of a float32 sum.
BUDGET_RATIO = 1.1  # Budgets that are further apart than this are not alike.


@dataclasses.dataclass(frozen=True)
class VariantResult:
    """One variant. Its figures are means over the runs that have finished."""

    name: str
    settings: Settings  # With the candidate that was chosen, if a key is tuned.
    verdict: str = ""  # "baseline", "better", "worse", "cannot tell", "failed" or "stopped".
    mean: float | None = None
    interval: Interval | None = None
    difference: float | None = None  # From the baseline, paired by seed.
    difference_interval: Interval | None = None  # Corrected for the number of comparisons.
    comparable: bool = True  # Whether it was measured by the baseline's yardstick.
    parameters: float | None = None
    tokens: float | None = None
    flops: float | None = None
    seconds: float | None = None
    figures: dict[str, float] = dataclasses.field(default_factory=dict)  # All possible metrics.
    runs: list[Outcome] = dataclasses.field(default_factory=list)
    tuned: str = ""  # The key that is tuned, if one is.
    trials: dict[str, Outcome] = dataclasses.field(default_factory=dict)  # By each one's value.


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
    folds: int = 0
    data: str = ""  # The file that the runs were scored on, if not their validation data or folds.
    best: str = ""  # The name of the variant that leads in validation, if any is sound.
    scaling: Scaling | None = None  # A ladder's, once enough of it has finished.

    @property
    def ranked(self) -> list[int]:
        """The places of the variants, best first. Those that failed or were stopped come last."""
        sign = -1 if self.higher_is_better else 1

        def order(place: int) -> tuple[bool, bool, float, float]:
            v = self.variants[place]
            last = v.runs[0].figures if v.verdict == "stopped" else {}
            mean = last.get("so_far", sign * math.inf) if v.mean is None else v.mean
            return v.verdict == "failed", not v.comparable, -last.get("share", 1), sign * mean

        return sorted(range(len(self.variants)), key=order)

    @property
    def best_run(self) -> str:
        """The directory of the best variant's first run. The best seed would only be lucky."""
        runs = (run for v in self.variants if v.name == self.best for run in v.runs)
        return next((run.workdir for run in runs if run.status == "finished"), "")

    @property
    def measured_on(self) -> str:
        if self.data:
            return f"on {self.data}"
        return f"in {self.folds}-fold cross-validation" if self.folds else "in validation"

    def _repr_html_(self) -> str:
        header, rows = self.cells()
        title = f"{self.metric} {self.measured_on}:"
        return as_html([title, (header, rows), *self.warnings])

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows of text for people to read. Nothing in them is escaped."""
        if self.scaling:
            header = ["variant", "runs", "parameters", "tokens", self.metric, "by the law"]
            return header, [_rung(variant, self.scaling.fitted) for variant in self.variants]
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


def read_sweep(workdir: storage.PathLike, flops: Sequence[float] = ()) -> Table:
    """For a ladder, `flops` are the budgets to give advice for."""
    directory = SweepDirectory(workdir)
    return tabulate(directory.read(), directory, flops)


def tabulate(design: Design, directory: SweepDirectory, flops: Sequence[float] = ()) -> Table:
    halving = directory.halving(design)
    variants = [_gathered(entry, design, directory, halving) for entry in design.entries]
    return summarise(variants, design, str(directory.path), flops)


def summarise(
    gathered: Sequence[VariantResult], design: Design, workdir: str, flops: Sequence[float] = ()
) -> Table:
    """The table of these variants' runs, whatever they say of their means and verdicts."""
    baseline, *others = (_with_means(variant, design) for variant in gathered)
    variants = [baseline, *(_against(baseline, other, design) for other in others)]
    runs = [run for v in variants for run in (*v.runs, *v.trials.values())]
    scaling, warnings = None, list(caveats(variants, design))
    if design.rungs:
        scaling = _scaling(variants, design, flops)
        warnings += cautions(scaling, design.rungs, [variant.mean for variant in variants])
    table = Table(
        workdir,
        design.metric,
        design.better[design.metric] == "higher",
        design.seeds,
        confidence(len(variants) - 1),
        all(run.status != "waiting" for run in runs),
        warnings,
        variants,
        design.folds,
        scaling=scaling,
    )
    leader = variants[table.ranked[0]]
    is_sound = leader.mean is not None and leader.verdict != "failed" and leader.comparable
    return dataclasses.replace(table, best=leader.name if is_sound else "")


def _gathered(
    entry: Entry, design: Design, directory: SweepDirectory, halving: Halving
) -> VariantResult:
    variant, trials = entry.variant, directory.trials(entry)
    chosen = directory.chosen(entry, design)
    settings = variant.settings if chosen is None else chosen
    runs = [directory.outcome(settings, entry.seed + index) for index in range(design.runs)]
    if chosen is None:
        hopeless = all(trial.status in ("failed", "diverged") for trial in trials)
        state = ("failed", "No candidate finished.") if hopeless else ("waiting", "")
        runs = [Outcome(run.seed, run.workdir, *state) for run in runs]  # type: ignore[arg-type]
    if variant.name in halving.stopped:
        share, last = halving.stopped[variant.name]
        figures = {"share": share, "so_far": last.figures.get(design.metric, math.nan)}
        runs = [last if last.error else Outcome(last.seed, last.workdir, "stopped", "", figures)]
    return VariantResult(
        variant.name,
        settings,
        runs=runs,
        tuned=next((key for candidate in variant.candidates for key in candidate), ""),
        trials={v: t for c, t in zip(variant.candidates, trials, strict=True) for v in c.values()},
    )


def _with_means(variant: VariantResult, design: Design) -> VariantResult:
    runs = variant.runs
    means: dict[str, Any] = {name: _mean(runs, name) for name in (*design.better, *BUDGETS)}
    values = _by_fold([run for run in runs if design.metric in run.figures], design)
    verdict = "stopped" if runs[0].status == "stopped" else "baseline"
    return dataclasses.replace(
        variant,
        # The runs that survive are the lucky ones, so they do not speak for a variant.
        verdict="failed" if any(run.error for run in runs) else verdict,
        mean=means[design.metric],
        interval=mean_interval(values, design.folds),
        **{name: means[name] for name in BUDGETS},
        figures={name: x for name in design.better if (x := means[name]) is not None},
    )


def _by_fold(runs: Sequence[Outcome], design: Design) -> list[float]:
    """The runs' metric or, with folds, its mean in each: a further seed is no further data."""
    if not design.folds:
        return _values(runs, design.metric)
    folds = ([r for r in runs if r.seed % design.folds == fold] for fold in range(design.folds))
    return [statistics.mean(_values(own, design.metric)) for own in folds if own]


def _scaling(
    variants: Sequence[VariantResult], design: Design, flops: Sequence[float]
) -> Scaling | None:
    assert design.rungs
    points = [(v.parameters, v.tokens, v.mean) for v in variants[:-1] if v.tokens]
    if len(points) < FEWEST_POINTS:
        return None
    # The held-out run is predicted even before it has finished.
    last, rungs = variants[-1], design.rungs
    size = last.parameters or float(np.polyval(rungs.counts, int(last.settings["model.width"])))
    tokens = last.tokens or rungs.budgets[-1] / 6 / size
    return scaling_of(fit_law(*np.array(points).T), rungs, size, tokens, last.mean, flops)


def _rung(v: VariantResult, law: Law) -> list[str]:
    sizes = [short(size) if size else "-" for size in (v.parameters, v.tokens)]
    fitted = float(law.loss(v.parameters, v.tokens)) if v.parameters and v.tokens else None
    return [_title(v), _tally(v.runs), *sizes, _figure(v.mean), _figure(fitted)]


def _against(baseline: VariantResult, other: VariantResult, design: Design) -> VariantResult:
    metric = design.metric
    pairs = [
        pair
        for pair in zip(baseline.runs, other.runs, strict=False)  # One that was stopped has one.
        if all(metric in run.figures for run in pair)
    ]
    comparable = all(a.yardsticks.get(metric) == b.yardsticks.get(metric) for a, b in pairs)
    pairs = pairs if comparable else []
    verdict, difference, interval = judge(
        _by_fold([first for first, _ in pairs], design),
        _by_fold([second for _, second in pairs], design),
        len(design.entries) - 1,
        design.better[metric] == "higher",
        max((first.grains.get(metric, 0.0) for first, _ in pairs), default=0.0),
        design.folds,
    )
    return dataclasses.replace(
        other,
        verdict=verdict if other.verdict == "baseline" else other.verdict,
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
    if statuses == ["stopped"]:
        return "{so_far:.4f} at {share:.0%}".format(**runs[0].figures)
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
    folds: int = 0,
) -> Judgement:
    """Student's paired test, of figures that are paired by seed, or else by one of `folds`.

    A figure that moves in steps of `grain`, as an accuracy does, can differ by the same amount at
    every seed by mere chance. So the differences are never taken to vary by less than one step.
    """
    if not len(baseline):
        return Judgement("cannot tell")
    difference = float(np.mean(np.subtract(other, baseline)))
    if len(baseline) < 2:
        return Judgement("cannot tell", difference)
    least = max(grain, ROUNDING * float(np.abs(baseline).mean()))
    interval = _widened(
        paired_interval(baseline, other, confidence(comparisons), least), len(baseline), folds
    )
    if interval.low <= 0 <= interval.high:
        return Judgement("cannot tell", difference, interval)
    verdict = "better" if (difference > 0) == higher_is_better else "worse"
    return Judgement(verdict, difference, interval)


def mean_interval(values: Sequence[float], folds: int = 0) -> Interval | None:
    """Student's 95% interval of one variant's mean. Verdicts do not use it."""
    if len(values) < 2:
        return None
    return _widened(paired_interval([0.0] * len(values), values), len(values), folds)


def _widened(interval: Interval, count: int, folds: int) -> Interval:
    """Nadeau and Bengio's (2003) correction for folds, which share training data.

    Their mean has `1 / count + 1 / (folds - 1)` of the variance among them.
    """
    if not folds:
        return interval
    centre, reach = sum(interval) / 2, (interval.high - interval.low) / 2
    reach *= math.sqrt(1 + count / (folds - 1))
    return Interval(centre - reach, centre + reach)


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
    for variant in variants:
        yield from _tuning(variant, design.metric)
    if design.rungs:  # Its variants are no rivals.
        return
    if others and design.runs == 1:
        yield "One seed cannot tell a difference from luck. Add more, as with --seeds=3."
    if strangers := [variant.name for variant in others if not variant.comparable]:
        yield (
            f"The baseline's {design.metric} cannot be compared with that of {', '.join(strangers)}"
            ": a tokenizer leaves out part of the text, or the data or the loss is not the same."
        )
    fixed = [variant.name for variant in variants if _ignores_seed(variant, design.metric)]
    if fixed and not design.folds:
        yield (
            f"Every seed gave the same figure for {', '.join(fixed)}. That is exact for this "
            "validation data; lm compare tells how much it owes to the choice of data."
        )
    if twins := [variant.name for variant in others if variant.settings == baseline.settings]:
        yield f"{', '.join(twins)}: the baseline's own runs. For others, use --vary=seed=0,100."
    if "data.limit" not in baseline.settings:  # A learning curve's are meant to differ.
        yield from _budgets(baseline, others)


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
