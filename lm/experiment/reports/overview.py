"""What a study comes to: its verdict, what went wrong, and how its runs differ."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm.config.specs import flatten
from lm.experiment.reports.studies import Run, Study, best_first
from lm.experiment.sweeps import Table
from lm.kinds import kind_of, show_for
from lm.readable import excerpt, short
from lm.saved.record import overlap_caution
from lm.ui.charts import Scale, percent
from lm.ui.panels import Listing, counted, number

_MOST_NAMED, _MOST_EVENTS = 3, 200
_LEADING = {
    "reward": "reward",
    "bits per byte": "bits per byte",
    "rouge1": "ROUGE-1",
    "bleu": "BLEU",
    "accuracy": "accuracy",
    "f1": "F1",
}
_OBJECTIVE = ("task.call", "task.label_smoothing", "distil.teacher", "data.mask_rate")


class Bar(NamedTuple):
    """A variant's difference from the baseline. Places are in percent."""

    centre: float | None
    interval: tuple[float, float] | None
    text: str


def headline(study: Study, figures: Mapping[str, str]) -> str:
    """`figures` are those of the first model, if it was loaded."""
    if study.table:
        return _sweep_headline(study.table)
    losses = {run.name: loss for run in study.runs if (loss := _best_loss(run)) is not None}
    if len(study.runs) == 1:
        [run] = study.runs
        known = [f"{title} {figures[key]}" for key, title in _LEADING.items() if key in figures]
        known = known or [f"loss {number(loss)}" for loss in losses.values()]
        where = "In validation" if run.record.fitted else "At its best in validation"
        return _state(run) + (f" {where}: {', '.join(known)}." if known else "")
    if len(losses) > 1 and not _incomparable(study.runs):
        name = min(losses, key=losses.__getitem__)
        so_far = "So far: " * any(run.status == "unfinished" for run in study.runs)
        return (
            f"{so_far}{excerpt(name, 60)} has the lowest validation loss, {number(losses[name])}."
        )
    return f"{tally(study)}."


def tally(study: Study) -> str:
    statuses = collections.Counter(run.status for run in study.runs)
    parts = (f"{count:,} {status}" for status, count in statuses.items())
    return f"{counted(len(study.runs), 'run')}: {', '.join(parts)}"


def cautions(study: Study) -> list[str]:
    found = list(study.table.warnings) if study.table else []
    shown = [run for group in study.groups for run in group.trained] if study.table else study.runs
    if not study.table and (share := max((run.record.overlap for run in shown), default=0.0)):
        found.append(overlap_caution(share))
    if differing := _incomparable(shown):
        found.append(f"These runs differ in their {differing}, so their raw losses do not compare.")
    elif len(study.groups) > 1 and not study.table:
        found.append("This is no test of a difference. For one, use lm sweep or lm compare.")
    return found


def troubles(study: Study) -> Iterator[tuple[Run, str]]:
    """Each run that diverged or cannot be read, with the cause. A sweep warns of its failures."""
    for run in study.runs:
        if run.error or (run.status == "diverged" and not study.table):
            events = run.record.events_of("diverged")
            logged = " ".join(f"From step {e['step']:,} {e['cause']}." for e in events)
            yield run, excerpt(logged or run.error or "Its last loss was not finite.", 600)


def differences_from_baseline(table: Table) -> tuple[float, list[Bar]]:
    """The place of no difference, and a bar for each variant."""
    sound = [variant for variant in table.variants if variant.verdict != "failed"]
    spans = [v.difference_interval or [v.difference or 0] for v in sound]
    scale = Scale.around(np.concatenate([[0], *spans]))

    def place(value: float) -> float:
        return percent(scale.share(value).clip(0, 1))

    bars = [Bar(None if table.variants[0].mean is None else place(0), None, "")]
    for variant in table.variants[1:]:
        difference, interval = variant.difference, variant.difference_interval
        if difference is None or variant.verdict == "failed":  # Its survivors were lucky.
            bars.append(Bar(None, None, ""))
        else:
            ends = interval and (place(interval[0]), place(interval[1]))
            bars.append(Bar(place(difference), ends, f"{difference:+.3g}"))
    return place(0), bars


def runs_listing(study: Study) -> Listing:
    rows = []
    for run in study.runs:
        record, loss = run.record, _best_loss(run)
        steps = f"{record.step:,}" if record.rows and not record.fitted else "-"
        if record.rows and record.steps and run.status != "finished":
            steps += f" of {record.steps:,}"
        spent = [short(value) for value in record.spent] if record.spent else ["-"] * 3
        rows.append([run.name, run.status, "-" if loss is None else number(loss), steps, *spent])
    header = "run", "status", "lowest validation loss", "steps", "tokens", "FLOPs", "seconds"
    caption = "The cost is that of the training steps, less any that were undone."
    return Listing("Runs", caption, header, rows)


def events_listing(study: Study) -> Listing:
    rows = []
    for run in study.runs:
        for e in run.record.events_of("rollback"):
            what = f"Rolled back to step {e['to']:,}, at {e['rate_factor']:g} times the rate"
            rows.append([run.name, f"{e['onset']:,}", f"{what}: {e['cause']}."])
        for e in run.record.events_of("damaged"):
            rows.append([run.name, f"{e['step']:,}", "The checkpoint was damaged."])
        if skipped := run.record.events_of("skipped"):
            what = (
                f"Skipped, as its gradient was not finite: {counted(len(skipped), 'step')} in all."
            )
            rows.append([run.name, f"{skipped[0]['step']:,}", what])
    caption = f"The first {_MOST_EVENTS} of {len(rows):,}." if len(rows) > _MOST_EVENTS else ""
    return Listing("Events", caption, ("run", "step", "event"), rows[:_MOST_EVENTS])


def settings_listings(study: Study) -> tuple[Listing, Listing, Listing]:
    """The config keys that differ, those of parts that only some runs have, and the rest."""
    settings = [(group.name, own) for group in study.groups if (own := group.settings)]
    names, differing, unshared, same = [name for name, _ in settings], {}, {}, []
    for key in sorted({key for _, own in settings for key in own}):
        row = [_setting(own[key]) if key in own else "-" for _, own in settings]
        if len(set(row)) == 1:
            same.append((key, row[0]))
        elif key.endswith(".call") or all(key in own for _, own in settings):
            differing[key] = row
        else:
            unshared[key] = row
    return (
        _by_key("Config keys that differ", names, differing),
        _by_key("Keys that only some have", names, unshared),
        Listing("Shared config" if len(names) > 1 else "Config", "", ("key", "value"), same),
    )


def _by_key(title: str, names: Sequence[str], values: dict[str, list[str]]) -> Listing:
    if 0 < len(values) < len(names):  # A long table is easier to read than a wide one.
        return Listing(title, "", ["", *values], list(zip(names, *values.values(), strict=True)))
    return Listing(title, "", ["key", *names], [[key, *row] for key, row in values.items()])


def _sweep_headline(table: Table) -> str:
    if table.scaling:
        growth = table.scaling.growth.value
        return f"The best size grows as the FLOPs to the power {growth:.2f}."
    ranked = [table.variants[place] for place in best_first(table)]
    better, worse, unclear = (
        [excerpt(variant.name, 60) for variant in ranked if variant.verdict == verdict]
        for verdict in ("better", "worse", "cannot tell")
    )
    so_far = "" if table.finished else "So far: "
    rest = f" Cannot tell for {_listed(unclear)}." if unclear else ""
    for names, how in (better, "better"), (worse, "worse"):
        if names:
            verb = "is" if len(names) == 1 else "are"
            return f"{so_far}{_listed(names)} {verb} {how} than the baseline.{rest}"
    if unclear:
        return f"{so_far}Cannot tell any variant from the baseline."
    return f"{so_far}No variant could be compared with the baseline."


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], counted(len(names) - _MOST_NAMED + 1, "other")]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _state(run: Run) -> str:
    record = run.record
    if run.status == "finished" and not record.steps and record.step:
        return f"Trained for {counted(record.step, 'step')}."
    if run.status == "finished":
        return "Fitted." if record.fitted else f"Finished {counted(record.step, 'step')}."
    if run.status == "diverged":
        return "Diverged."
    if not record.rows:
        return "Unfinished, with no step logged yet."
    return f"Unfinished, at step {record.step:,} of {record.steps:,}."


def _best_loss(run: Run) -> float | None:
    row = run.record.best_row
    loss = None if "valid_reward" in row else row.get("valid_loss")  # A policy's ranks nothing.
    return loss if isinstance(loss, int | float) and np.isfinite(loss) else None


def _incomparable(runs: Sequence[Run]) -> str:
    """What makes the losses of `runs` mean different things, if anything."""
    records = [run.record for run in runs if run.record.config]
    by_token = [r for r in records if show_for(kind_of(r.config["problem"]["call"])).LOSS_PER_TOKEN]
    measured: dict[str, set[object]] = {
        "validation data": {record.data.get("valid") for record in records},
        "tokenizer": {record.tokenizer for record in by_token},
        "objective": {tuple(flatten(r.config).get(k) or 0 for k in _OBJECTIVE) for r in records},
    }
    return " and ".join(name for name, kinds in measured.items() if len(kinds) > 1)


def _setting(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
