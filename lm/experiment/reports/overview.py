"""What a study comes to: its verdict, what went wrong, and how its runs differ."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm.experiment.reports.ranking import CONTENT, caution, incomparable, keys_that_differ, rank
from lm.experiment.reports.studies import Run, Study, best_first
from lm.experiment.sweeps import Table
from lm.readable import excerpt, short
from lm.saved.record import overlap_caution
from lm.ui.charts import Scale, percent
from lm.ui.panels import Listing, counted, number

_LONGEST_NAME, _MOST_EVENTS = 40, 200
_LEADING = {
    "reward": "reward",
    "bits per byte": "bits per byte",
    "rouge1": "ROUGE-1",
    "bleu": "BLEU",
    "accuracy": "accuracy",
    "f1": "F1",
}


class Bar(NamedTuple):
    """A variant's difference from the baseline. Places are in percent."""

    centre: float | None
    interval: tuple[float, float] | None
    text: str


def headline(study: Study, figures: Mapping[str, str]) -> str:
    """`figures` are those of the first model, if it was loaded."""
    if study.table:
        return _sweep_headline(study.table)
    ranking = rank(study)
    scored = [(run, x) for run, x in ranking.values if x is not None]
    if len(study.runs) == 1:
        [run] = study.runs
        known = [f"{title} {figures[key]}" for key, title in _LEADING.items() if key in figures]
        known = known or [f"{ranking.title} {number(value)}" for _, value in scored]
        where = "In validation" if run.record.fitted else "At its best in validation"
        return _state(run) + (f" {where}: {', '.join(known)}." if known else "")
    if len(scored) > 1 and not ranking.obstacle:
        (run, value), most = scored[0], "highest" if ranking.better == "higher" else "lowest"
        so_far = " so far" * any(run.status == "unfinished" for run in study.runs)
        ties = sum(other == value for _, other in scored)
        who = f"{ties} runs share" if ties > 1 else f"{excerpt(run.name, 60)} has"
        return f"{who} the {most} validation {ranking.title}{so_far}, {number(value)}."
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
    if (ranking := rank(study)).obstacle:
        return [*found, caution(ranking)]
    if differing := incomparable(shown):
        found.append(f"These runs differ in their {differing}, so their raw losses do not compare.")
    if len(study.groups) > 1 and not study.table:
        found.append("This is no test of a difference. For one, use lm sweep or lm compare.")
    return found


def troubles(study: Study) -> Iterator[tuple[Run, str]]:
    """Each run that diverged or cannot be read, with the cause. A sweep warns of its failures."""
    for run in study.runs:
        if run.error or (run.status == "diverged" and not study.table):
            events = run.record.events_of("diverged")
            logged = " ".join(f"From step {e['step']:,} {e['cause']}." for e in events)
            yield run, excerpt(logged or run.error or "Its last loss was not finite.", 600)


def differences_from_baseline(table: Table) -> tuple[float, list[Bar], list[tuple[float, str]]]:
    """The place of no difference, a bar for each variant, and the ticks of their axis."""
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
    ticks = scale.ticks()
    if len(ticks) > 4:  # They must fit a phone.
        ticks = ticks[int(np.abs(ticks).argmin()) % 2 :: 2]
    return place(0), bars, [(place(tick), short(tick, 7)) for tick in ticks]


def runs_listing(study: Study) -> Listing:
    rows, ranking = [], rank(study)
    for run, value in ranking.values:
        record = run.record
        steps = f"{record.step:,}" if record.rows and not record.fitted else "-"
        if record.rows and record.steps and run.status != "finished":
            steps += f" of {record.steps:,}"
        spent = [short(value) for value in record.spent] if record.spent else ["-"] * 3
        rows.append([run.name, run.status, "-" if value is None else number(value), steps, *spent])
    header = "run", "status", ranking.title, "steps", "tokens", "FLOPs", "seconds"
    caption = (
        f"By {ranking.title} at the best checkpoint, where {ranking.better} is better. The cost is "
        "that of the training steps, less any that were undone."
    )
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
    """The config keys that tell the runs apart, others that only some runs have, and the rest."""
    groups = [group for group in study.groups if group.settings]
    names, (differing, unshared) = [group.name for group in groups], keys_that_differ(study)
    settings = [group.settings | {CONTENT: group.content} for group in groups]

    def rows(keys: Sequence[str]) -> dict[str, list[str]]:
        return {k: [_setting(own[k]) if k in own else "-" for own in settings] for k in keys}

    shared = sorted(groups[0].settings.keys() - {*differing, *unshared}) if groups else []
    same = [(key, _setting(settings[0][key])) for key in shared]
    return (
        _by_key("Config keys that differ", names, rows(differing)),
        _by_key("Keys that only some have", names, rows(unshared)),
        Listing("Shared config" if len(names) > 1 else "Config", "", ("key", "value"), same),
    )


def sweep_listings(table: Table) -> list[Listing]:
    """Its table, with all that follows the verdict apart, so that both parts fit a page."""
    header, rows = table.cells()
    end = header.index("verdict") + 1 if "verdict" in header else len(header)
    parts = {"Results": range(1, end), "Other figures and cost": range(end, len(header))}
    return [
        Listing(title, "", *_columns(header, rows, [0, *places]))
        for title, places in parts.items()
        if places
    ]


def _columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], places: Sequence[int]
) -> tuple[list[str], list[list[str]]]:
    return [header[i] for i in places], [[row[i] for i in places] for row in rows]


def _by_key(title: str, names: Sequence[str], values: dict[str, list[str]]) -> Listing:
    if 0 < len(values) < len(names):  # A long table is easier to read than a wide one.
        return Listing(title, "", ["", *values], list(zip(names, *values.values(), strict=True)))
    return Listing(title, "", ["key", *names], [[key, *row] for key, row in values.items()])


def _sweep_headline(table: Table) -> str:
    if table.scaling:
        growth = table.scaling.growth.value
        return f"The best size grows as the FLOPs to the power {growth:.2f}."
    ranked, rivals = [table.variants[place] for place in best_first(table)], len(table.variants) - 1
    so_far = "" if table.finished else " so far"
    for how in ("better", "worse"):
        if names := [variant.name for variant in ranked if variant.verdict == how]:
            is_one = len(names) == 1
            is_named = (
                is_one and len(names[0]) <= _LONGEST_NAME and (how == "better" or rivals == 1)
            )
            who = names[0] if is_named else f"{len(names):,} of {counted(rivals, 'variant')}"
            rest = ", and none is better" if how == "worse" and len(names) < rivals else ""
            return f"{who} {'is' if is_one else 'are'} {how} than the baseline{so_far}{rest}."
    if any(variant.verdict == "cannot tell" for variant in ranked):
        return f"No variant is clearly better or worse than the baseline{so_far}."
    return f"No variant could be compared with the baseline{so_far}."


def _state(run: Run) -> str:
    record = run.record
    if run.status == "finished" and not record.steps and record.step:
        return f"Trained for {counted(record.step, 'step')}."
    if run.status == "finished":
        return "Fitted." if record.fitted else f"Finished {counted(record.step, 'step')}."
    if run.status in ("diverged", "damaged"):
        return f"{run.status.capitalize()}."
    if not record.rows:
        return "Unfinished, with no step logged yet."
    return f"Unfinished, at step {record.step:,} of {record.steps:,}."


def _setting(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
