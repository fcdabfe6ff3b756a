"""What a reader must know before quoting a sweep's verdicts."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lm.experiment.sweeps.directory import Design

if TYPE_CHECKING:
    from lm.experiment.sweeps.table import VariantResult

BUDGET_RATIO = 1.1  # Budgets that are further apart than this are not alike.


def caveats(variants: Sequence["VariantResult"], design: Design) -> Iterator[str]:
    baseline, *others = variants
    runs = [run for variant in variants for run in variant.runs]
    if waiting := sum(run.status == "waiting" for run in runs):
        yield (
            f"{waiting} of the {len(runs)} runs have not finished, so the verdicts may change. The "
            "same command goes on with them."
        )
    yield from _failures(variants)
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


def _failures(variants: Sequence["VariantResult"]) -> Iterator[str]:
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


def _ignores_seed(variant: "VariantResult", metric: str) -> bool:
    values = [run.figures[metric] for run in variant.runs if metric in run.figures]
    return len(values) > 1 and len(set(values)) == 1


def _budgets(baseline: "VariantResult", others: Sequence["VariantResult"]) -> Iterator[str]:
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


def _tuning(variant: "VariantResult", metric: str) -> Iterator[str]:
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
