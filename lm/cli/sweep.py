"""The commands that set runs side by side."""

import itertools
import logging
import statistics
from typing import TYPE_CHECKING

from absl.flags import FlagValues

import lm
from lm import errors
from lm.cli import launch
from lm.cli.train import set_up_process
from lm.launch import Jobs
from lm.ui import output
from lm.ui.flags import (
    config_overrides,
    define,
    define_config,
    define_json,
    define_trust,
    positional,
)
from lm.ui.output import print_json, print_text

if TYPE_CHECKING:
    from lm.experiment.reports.ranking import ListedRun
    from lm.experiment.sweeps import Table

_PEER_FLAGS = ("--coordinator", "--num_processes", "--process_id", "--cluster")
_MOST_COLUMNS = 5  # Of settings.
_CLOSING = {"(": ")", "[": "]"}

_log = logging.getLogger(__name__)


def define_sweep(flags: FlagValues) -> None:
    define_config(flags, "demo")
    define_json(flags)
    define_trust(flags)
    text = "The sweep's directory. The same command again goes on with it."
    define(flags, "workdir", str, text, required=True)
    define(flags, "vary", (), "KEY=V1,V2: the values to try, with the baseline's first.")
    define(flags, "tune", (), "KEY=V1,V2: each variant uses its own best of these.")
    define(flags, "seeds", int, "Runs of each variant. Default: the config's, 3, or 1 a fold.")
    define(flags, "samples", 0, "Try so many random points. A value may then be LOW..HIGH.")
    define(flags, "folds", 0, "Cross-validate, on so many folds of data.train.")
    define(flags, "halving", int, "Train in rounds, and let only the best one in so many go on.")
    define(flags, "flops", (), "For --config=scaling: a budget to give advice for, such as 1e15.")
    define(flags, "metric", str, "The figure that decides. Default: by the kind of model.")
    define(flags, "valid_bytes", int, "The most validation text to score. Default: 500,000.")
    define(flags, "plot", str, "Also draw the sweep in this .png, .svg or .pdf file.")
    define(flags, "dry_run", False, "Only check every variant, and show the table as it stands.")
    define(flags, "launcher", str, "local, slurm, tpu or k8s: train through `lm launch`.")
    formats = ["text", "json", "csv", "latex"]
    define(flags, "format", "text", "Of the table.", choices=formats)
    launch.define_options(flags)


def run_sweep(flags: FlagValues, arguments: list[str]) -> int:
    """Trains variants of a config over several seeds, and says which are better than the first.

    usage: lm sweep --config=C --workdir=DIR [--vary=KEY=V1,V2 ...] [--seeds=N] [--config.KEY=VALUE]
    """
    from lm.experiment.sweeps.plot import plot_sweep
    from lm.ui.figures import check_plot

    for flag in (argument.partition("=")[0] for argument in arguments):
        errors.require(flag not in _PEER_FLAGS, f"For a sweep, give --launcher in place of {flag}.")
    overrides = config_overrides(flags, arguments)
    vary, tune = _grid("vary", flags.vary), _grid("tune", flags.tune)
    agreed = not (flags.json and flags["format"].present and flags.format != "json")
    errors.require(agreed, f"Give --json or --format={flags.format}, not both.")
    options = launch.options_for(flags.launcher, flags)
    if flags.plot:
        check_plot(flags.plot)
    mesh = {key: value for key, value in overrides.items() if key.startswith("mesh.")}
    set_up_process(
        flags.config, mesh | {"init": ""}, None, flags.trust_code, alone=not flags.launcher
    )
    table = lm.sweep(
        flags.config,
        flags.workdir,
        vary,
        flags.seeds,
        overrides=overrides,
        samples=flags.samples,
        tune=tune,
        folds=flags.folds,
        halving=flags.halving,
        flops=_numbers(flags.flops),
        metric=flags.metric,
        valid_bytes=flags.valid_bytes,
        launcher=options and Jobs(options),
        trust_code=flags.trust_code,
        dry_run=flags.dry_run,
    )
    print_sweep(table, "json" if flags.json else flags.format)
    if flags.plot:
        plot_sweep(table, flags.plot)
    statuses = {run.status for variant in table.variants for run in variant.runs}
    if statuses == {"diverged"}:
        return errors.EXIT_DIVERGED
    return 0 if statuses & {"finished", "waiting"} else 1


def _numbers(texts: list[str]) -> list[float]:
    try:
        return [float(number) for text in texts for number in text.split(",")]
    except ValueError:
        raise errors.UserError(f"--flops takes numbers, such as 1e15, not {texts[-1]}.") from None


def _grid(flag: str, texts: list[str]) -> dict[str, list[str]]:
    grid = {}
    for text in texts:
        key, equals, values = text.partition("=")
        errors.require(
            key and equals and values,
            f"Write --{flag}={text} as --{flag}=KEY=V1,V2, such as --{flag}=model.layers=2,4.",
        )
        key = key.removeprefix("config.")
        errors.require(key not in grid, f"--{flag} names {key} twice. List its values in one.")
        grid[key] = _split(values)
    return grid


def _split(text: str) -> list[str]:
    """Cuts at the commas outside brackets and double quotes, and drops quotes around a value."""
    values, awaited = [""], list[str]()
    for character in text:
        if character == "," and not awaited:
            values.append("")
            continue
        values[-1] += character
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif '"' not in awaited and (character in _CLOSING or character == '"'):
            awaited.append(_CLOSING.get(character, '"'))
    errors.require(not awaited, f"{text} lacks a closing {''.join(awaited[-1:])}.")
    stripped = map(str.strip, values)
    return [value[1:-1] if value[:1] == value[-1:] == '"' else value for value in stripped]


def print_sweep(table: "Table", format: str) -> None:
    from lm.experiment.sweeps.formats import to_csv, to_json, to_latex, to_text

    if format == "json":
        output.print_json(to_json(table))
    elif format == "text":
        for part in to_text(table):
            if isinstance(part, str):
                output.print_text(output.visible(part))
            else:
                output.print_table(part[1], part[0])
    else:
        print(to_csv(table) if format == "csv" else to_latex(table), end="")
    for warning in table.warnings:
        if format == "text":
            output.print_text(f"warning: {output.visible(warning)}")
        else:
            _log.warning("%s", warning)


def define_runs(flags: FlagValues) -> None:
    flags.set_gnu_getopt()
    define_json(flags)


def run_runs(flags: FlagValues, arguments: list[str]) -> None:
    """List and rank runs, with the state of each, its main metric and the settings that differ.

    usage: lm runs [DIR ...]
    """
    found = lm.runs(positional(flags, arguments) or ["runs"])
    if flags.json:
        for run in found:
            print_json(run._asdict())
        return
    for place, (group, runs) in enumerate(itertools.groupby(found, lambda run: run.group)):
        print_text("\n" * bool(place) + output.visible(group))
        _print_runs(list(runs))


def _print_runs(runs: "list[ListedRun]") -> None:
    # As a flag would spell them: a table's numbers are rounded, and a rate of 1e-5 must not be.
    settings = [{key: str(x) or '""' for key, x in run.settings.items()} for run in runs]
    keys = sorted({key for own in settings for key in own})
    if len(keys) > _MOST_COLUMNS:
        usual = {key: statistics.mode(own[key] for own in settings if key in own) for key in keys}
        unusual = ((f"{k}={x}" for k, x in own.items() if x != usual[k]) for own in settings)
        keys = ["settings, where they are not the commonest"]
        settings = [{keys[0]: " ".join(own)} for own in unusual]
    rows = []
    for run, own in zip(runs, settings, strict=True):
        step = f"{run.step}/{run.steps}" if run.steps else run.step or None
        rows.append([run.name, run.state, step, run.value, *map(own.get, keys)])
    output.print_table(rows, ["run", "state", "step", runs[0].metric, *keys])


def define_report(flags: FlagValues) -> None:
    from lm.experiment.reports.page import MODELS

    flags.set_gnu_getopt()  # Go on reading flags after the directories.
    define(flags, "output", "report.html", "A new file, or an earlier report to replace.")
    text = "The most models to load, for samples, errors and maps. 0 is quickest."
    define(flags, "models", MODELS, text, lower_bound=0)
    define_trust(flags)
    define_json(flags)


def run_report(flags: FlagValues, arguments: list[str]) -> None:
    """Write one HTML page about runs and sweeps. It works offline, and they may still be going.

    usage: lm report DIR ... --output=FILE
    """
    lm.report(positional(flags, arguments), flags.output, flags.models, flags.trust_code)
    print_json({"output": flags.output}) if flags.json else print_text(f"Wrote {flags.output}.")
