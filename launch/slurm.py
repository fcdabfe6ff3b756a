"""A Slurm job that saves before its time limit and puts itself back in the queue."""

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Sequence

from lm.errors import EXIT_RESTART, UserError, require
from lm.launch import shell
from lm.launch.checks import Devices, check_run, cpu_devices, require_at_least
from lm.launch.train import (
    EXIT_CRASHED,
    FINAL_STATUSES,
    NO_PROGRESS,
    bash_is_stuck,
    train_command,
    workdir,
)

_SIGNAL_JITTER = 60  # Slurm may send its warning this many seconds early.

_SHORT_OPTIONS = {"-G": "--gpus", "-N": "--nodes", "-n": "--ntasks"}
_GPU_VARIABLES = {
    "SBATCH_GRES": "--gres",
    "SBATCH_GPUS": "--gpus",
    "SBATCH_GPUS_PER_NODE": "--gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "--gpus-per-task",
}
# jax gives a node's Nth task the Nth GPU that it sees, so each task must see them all.
_BINDING = ("--gpus-per-task", "--gpus-per-socket", "--ntasks-per-gpu", "--gpu-bind")

_SCRIPT = """\
#!/bin/bash
{directives}

{wait_through_signals}

# srun's own status is the highest of its tasks', in which a crash hides the error that caused it.
# So each task reports its own.
task() {{
  trap 'kill -TERM $!' TERM
  "$@" &
  wait_through_signals $!
  status=$?
  echo "Task $SLURM_PROCID ended with status $status."
  ((status == 0)) || sleep 3  # Let the others end by themselves before srun kills them.
  exit $status
}}

{is_stuck}
counted=.lm-failures-$SLURM_JOB_ID  # Carries the count across a requeue.
[[ -e $counted ]] && read -r failures failed_at <"$counted" && rm "$counted"

reported() {{ grep -q "Task [0-9]* ended with status $1\\.$" "$reports"; }}

out_of_time='' ended_by_slurm='' stuck=''
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'ended_by_slurm=1' TERM  # Cancelled, or preempted and requeued by Slurm itself.
reports=$(mktemp) || exit
trap 'rm -f "$reports"' EXIT

for ((restarts = 0; ; restarts++)); do
  {srun} \\
    bash -c "$(declare -f wait_through_signals task); task \\"\\$@\\"" task \\
    {command} >"$reports" &
  wait_through_signals $!
  status=$?
  cat "$reports"
  ((status == 0)) && exit 0
  for final in {final}; do
    reported $final && exit $final
  done
  is_stuck && stuck=1
  if [[ $ended_by_slurm ]]; then
    exit $status
  elif [[ $stuck ]]; then
    echo "{no_progress}" >&2
    [[ $out_of_time ]] && echo "It ran out of time before it could save. Raise --time." >&2
    exit {crashed}
  elif [[ $out_of_time ]] || reported {restart}; then
    if ((${{SLURM_RESTART_COUNT:-0}} >= {max_requeues})); then
      echo "Giving up after {max_requeues} requeues (--max_requeues). Submit again to go on." >&2
      exit {restart}
    fi
    echo "Requeueing job $SLURM_JOB_ID." >&2
    echo "$failures $failed_at" >"$counted"
    scontrol requeue "$SLURM_JOB_ID"
    exit {restart}
  elif ((restarts == {max_restarts})); then
    echo "The run failed. Giving up after $restarts restarts (--max_restarts)." >&2
    exit {crashed}
  fi
  echo "The run failed. Restart $((restarts + 1)) of {max_restarts}." >&2
done
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    name: str = "lm"
    nodes: int = 1
    gpus_per_node: int | str = 0  # A number, or TYPE:NUMBER.
    tasks_per_node: int = 0  # 0 is one for each GPU, or one if there is none.
    cpus_per_task: int = 0  # 0 leaves it to Slurm, as does an empty time or partition.
    time: str = ""
    partition: str = ""
    save_seconds: int = 120
    max_restarts: int = 3
    max_requeues: int = 100
    sbatch: Sequence[str] = ()
    python: str = sys.executable

    def __post_init__(self) -> None:
        require_at_least(1, nodes=self.nodes, save_seconds=self.save_seconds)
        require_at_least(0, tasks_per_node=self.tasks_per_node)
        require_at_least(0, cpus_per_task=self.cpus_per_task, max_restarts=self.max_restarts)
        require_at_least(0, max_requeues=self.max_requeues)
        gpus = _gpus_per_node(self)
        require(
            not gpus or self.tasks_per_node in (0, gpus),
            "Under Slurm, jax gives each task one GPU. Leave --tasks_per_node out.",
        )
        limit = _seconds(self.time) if self.time else 0  # To Slurm, 0 is no limit.
        require(
            not 0 < limit <= self.save_seconds + _SIGNAL_JITTER,
            f"--time={self.time} leaves no time to train: the job is told to save up to "
            f"{self.save_seconds + _SIGNAL_JITTER} seconds before its end. Raise --time, or lower "
            "--save_seconds.",
        )

    def devices(self) -> Devices:
        """Those that the tasks will have between them."""
        tasks = self.nodes * _tasks_per_node(self)
        return Devices(tasks, "GPU") if _gpus_per_node(self) else cpu_devices(tasks, os.environ)


def describe_slurm(train_flags: Sequence[str], options: SlurmOptions) -> str:
    """The batch script, which `sbatch` takes as it is."""
    command = [*train_command(options.python, train_flags), "--cluster=slurm"]
    directives = "\n".join(map(_directive, _sbatch_options(options)))
    check_run(train_flags, options.devices())
    # No limit on the wait after a task has succeeded: task 0 goes on to evaluate the model.
    srun = ["srun", "--kill-on-bad-exit=1", "--wait=0"]
    if options.cpus_per_task:  # Some releases of srun do not inherit it from the job.
        srun.append(f"--cpus-per-task={options.cpus_per_task}")
    return _SCRIPT.format(
        directives=directives,
        wait_through_signals=shell.WAIT_THROUGH_SIGNALS,
        srun=shell.join(srun),
        command=shell.join(command),
        is_stuck=bash_is_stuck(options.python, workdir(train_flags)),
        no_progress=NO_PROGRESS,
        max_restarts=options.max_restarts,
        max_requeues=options.max_requeues,
        restart=EXIT_RESTART,
        crashed=EXIT_CRASHED,
        final=" ".join(map(str, FINAL_STATUSES)),
    )


def launch_slurm(train_flags: Sequence[str], options: SlurmOptions) -> int:
    """Submits the job, and prints sbatch's answer."""
    print(submit_slurm(train_flags, options), end="")
    return 0


def submit_slurm(train_flags: Sequence[str], options: SlurmOptions) -> str:
    return shell.call(["sbatch"], stdin=describe_slurm(train_flags, options))


def _sbatch_options(options: SlurmOptions) -> list[str]:
    tasks_per_node, gpus = _tasks_per_node(options), options.gpus_per_node
    if total := _further_options(options).get("--gpus"):  # Or Slurm may spread them unevenly.
        gpus = gpus or re.sub(r"\d+$", str(tasks_per_node), total)
    values = {
        "job-name": options.name,
        "nodes": options.nodes,
        "ntasks": options.nodes * tasks_per_node,
        "ntasks-per-node": tasks_per_node,
        "gpus-per-node": gpus,
        "cpus-per-task": options.cpus_per_task,
        "time": options.time,
        "partition": options.partition,
        "signal": f"B:USR1@{options.save_seconds}",
        "open-mode": "append",  # Or each requeue would empty the log.
    }
    given = [f"--{name}={value}" for name, value in values.items() if value]
    return [*given, "--requeue", *options.sbatch]


def _tasks_per_node(options: SlurmOptions) -> int:
    return options.tasks_per_node or _gpus_per_node(options) or 1


def _gpus_per_node(options: SlurmOptions) -> int:
    """However they are asked for: by our flag, or by any of sbatch's options or variables."""
    further = _further_options(options)
    for name, value in further.items():
        binds = name in _BINDING or (name in ("--tres-per-task", "--tres-bind") and "gpu" in value)
        require(
            not binds or value.endswith("none"),
            f"With sbatch's {name}, jax would not find each task's GPU. Ask for them with "
            "--gpus_per_node=[TYPE:]NUMBER.",
        )
        require(
            name not in ("--nodes", "--ntasks", "--ntasks-per-node"),
            f"The launcher sets sbatch's {name} itself. Use --nodes and --tasks_per_node.",
        )
    total = _count("--gpus", further.get("--gpus", "0"))
    require(
        total % options.nodes == 0,
        f"sbatch's --gpus={total} cannot be spread evenly over {options.nodes} nodes. Ask for them "
        "with --gpus_per_node=[TYPE:]NUMBER.",
    )
    # A generic resource is NAME[:TYPE][:COUNT].
    resources = (item.removeprefix("gres/") for item in further.get("--gres", "").split(","))
    gpus = (item for item in resources if item.partition(":")[0] == "gpu")
    counts = {
        _count("--gpus_per_node", str(options.gpus_per_node)),
        _count("--gpus-per-node", further.get("--gpus-per-node", "0")),
        sum(int(n) if (n := item.rpartition(":")[2]).isdecimal() else 1 for item in gpus),
        total // options.nodes,
    } - {0}
    require(
        len(counts) <= 1,
        f"The job asks for {' and for '.join(map(str, sorted(counts)))} GPUs on each node. Ask "
        "once, with --gpus_per_node, and see that no SBATCH_ variable asks too.",
    )
    return max(counts, default=0)


def _further_options(options: SlurmOptions) -> dict[str, str]:
    """The values of `--sbatch` by long name. As in sbatch, the environment takes precedence."""
    found = {}
    for option in options.sbatch:
        if match := re.fullmatch(r"(--[-\w]+|-\w)[= ]?(.*)", option):
            found[_SHORT_OPTIONS.get(match[1], match[1])] = match[2]
    return found | {name: os.environ[v] for v, name in _GPU_VARIABLES.items() if os.environ.get(v)}


def _count(option: str, gpus: str) -> int:
    """Reads `8`, `a100:8` and `a100:4,v100:4`."""
    items = [re.fullmatch(r"(?:[^:\s]+:)?(\d+)", item) for item in gpus.split(",")]
    require(all(items), f"Cannot read {option}={gpus}. Write a number, or one such as a100:8.")
    return sum(int(item[1]) for item in items if item)


def _directive(option: str) -> str:
    """sbatch splits a directive by rules of its own: quotes and backslashes, but no expansion."""
    require(
        option.startswith("-") and option.isprintable(),
        f"{option!r} is not an option of sbatch on one line. Write it like --sbatch=--mem=64G.",
    )
    if shlex.quote(option) != option:
        option = '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
    return f"#SBATCH {option}"


def _seconds(time: str) -> int:
    """Reads Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if time.lower() in ("infinite", "unlimited"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise UserError(f"Cannot read --time={time!r}. Write minutes, H:M:S or D-H:M:S.")
    parts = [int(part) for part in re.split("[-:]", time)]
    units = [86400, 3600, 60, 1] if "-" in time else [3600, 60, 1] if len(parts) == 3 else [60, 1]
    return sum(part * unit for part, unit in zip(parts, units, strict=False))
