"""`lm launch`, and the flags of its launchers."""

import dataclasses
import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

from absl.flags import FlagValues

from lm import launch
from lm.errors import UserError, require, require_choice
from lm.ui.flags import define


class _Launcher(NamedTuple):
    options: Any  # A dataclass, whose fields are its flags.
    describe: Callable[..., str]
    launch: Callable[..., int]


_LAUNCHERS = {
    "local": _Launcher(launch.LocalOptions, launch.describe_local, launch.launch_local),
    "slurm": _Launcher(launch.SlurmOptions, launch.describe_slurm, launch.launch_slurm),
    "tpu": _Launcher(launch.TpuOptions, launch.describe_tpu, launch.launch_tpu),
    "k8s": _Launcher(launch.K8sOptions, launch.describe_k8s, launch.launch_k8s),
}

_HELP = {
    "accelerator_type": "The slice, such as v5litepod-16.",
    "cpus_per_task": "CPUs for each process.",
    "env": "NAME=VALUE, set in each process.",
    "gcloud": "A further flag for `gcloud compute tpus queued-resources create`.",
    "gpus_per_node": "GPUs on each node. Slurm also takes a type, as in a100:8.",
    "image": "A container image in which lm is installed.",
    "max_requeues": "How often the job may go back into the queue.",
    "max_restarts": "How often to restart after a failure.",
    "name": "The name of the job.",
    "namespace": "The namespace, if not kubectl's current one.",
    "node_selector": "LABEL=VALUE, which each pod's node must have.",
    "nodes": "How many nodes or pods.",
    "package": "Where the hosts get lm: a git+https:// URL, or a wheel's URL or gs:// path.",
    "partition": "The partition to submit to.",
    "processes": "How many processes. Default: one for each GPU, one for a TPU, or else two.",
    "project": "The Google Cloud project, if not gcloud's current one.",
    "python": "The interpreter that runs `-m lm train`.",
    "resource": "NAME=QUANTITY for each pod, such as memory=64Gi or google.com/tpu=4.",
    "runtime_version": "The TPU software version, such as v2-alpha-tpuv5-lite.",
    "save_seconds": "How long the run has to save, once it is told to stop.",
    "sbatch": "A further option for sbatch, as in --sbatch=--mem=64G.",
    "service_account": "The account that the processes run as.",
    "spot": "Use cheaper capacity that may be preempted.",
    "tasks_per_node": "Processes on each node. Default: one for each GPU, or one.",
    "time": "The time limit, after which the job is requeued, such as 12:00:00.",
    "volume": "CLAIM=PATH: mount a persistent volume claim in each pod.",
    "zone": "The zone, such as us-west4-a.",
}


def define_launch(flags: FlagValues) -> None:
    flags.set_gnu_getopt()  # Go on reading flags after the launcher's name.
    define(flags, "print", False, "Print what would be run or submitted, and stop.")
    define_options(flags)


def define_options(flags: FlagValues) -> None:
    for name, text in _HELP.items():
        fields = _fields_named(name)
        uses = ", ".join(launcher + _default(field) for launcher, field in fields.items())
        kind = next(iter(fields.values())).type
        kind = kind if kind in (int, str, bool) else str if kind == int | str else tuple
        define(flags, name, kind, f"{text} [{uses}]")


def run_launch(flags: FlagValues, arguments: list[str]) -> int:
    """Train with several processes, here or on a cluster.

    usage: lm launch local|slurm|tpu|k8s [FLAGS] [--print] --workdir=DIR [FLAGS OF lm train]
    """
    require(
        arguments and not arguments[0].startswith("-"),
        f"Name a launcher first: lm launch {'|'.join(_LAUNCHERS)} [FLAGS].",
    )
    name, *train_flags = arguments
    require_choice("launcher", name, _LAUNCHERS)
    launcher = _LAUNCHERS[name]
    fields = dataclasses.fields(launcher.options)
    _refuse_misspelt(train_flags, ["print", *(field.name for field in fields)])
    options = options_for(name, flags)
    if flags.print:
        print(launcher.describe(train_flags, options), end="")
        return 0
    return launcher.launch(train_flags, options)


def options_for(name: str | None, flags: FlagValues) -> Any:
    """The options of the launcher `name` from their flags, or None if there is no launcher."""
    if name is not None:
        require_choice("launcher", name, _LAUNCHERS)
    given = {flag: flags[flag].value for flag in _HELP if flags[flag].present}
    for flag in given:
        owners = _fields_named(flag)
        remedy = f"Leave it out for {name}." if name else "Add --launcher, or leave it out."
        require(name in owners, f"--{flag} is for {' and '.join(owners)}. {remedy}")
    if not name:
        return None
    if (gpus := str(given.get("gpus_per_node"))).isdecimal():
        given["gpus_per_node"] = int(gpus)
    fields = dataclasses.fields(_LAUNCHERS[name].options)
    missing = [f"--{f.name}" for f in fields if _is_required(f) and f.name not in given]
    require(not missing, f"`lm launch {name}` needs {', '.join(missing)}. See `lm launch --help`.")
    return _LAUNCHERS[name].options(**given)


def _refuse_misspelt(train_flags: list[str], own: list[str]) -> None:
    """`lm train` would refuse these too, but only after the wait in a queue."""
    for flag in train_flags:
        key = flag.partition("=")[0]
        near = difflib.get_close_matches(key.lstrip("-"), own, n=1, cutoff=0.8)
        if near and key.startswith("--"):
            raise UserError(f"Unknown flag {key}. Did you mean --{near[0]}?")


def _fields_named(name: str) -> dict[str, dataclasses.Field[Any]]:
    """The launchers that have an option of this name, and its field in each."""
    return {
        launcher_name: field
        for launcher_name, launcher in _LAUNCHERS.items()
        for field in dataclasses.fields(launcher.options)
        if field.name == name
    }


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING


def _default(field: dataclasses.Field[Any]) -> str:
    return ": required" if _is_required(field) else f": {field.default}" if field.default else ""
