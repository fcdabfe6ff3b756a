"""What a launcher knows of `lm train`: its command line, its statuses, and when to restart it."""

from collections.abc import Collection, Sequence

from lm import storage
from lm.errors import EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_RESTART, EXIT_USER_ERROR, require
from lm.launch import shell
from lm.training.manifest import CheckpointFiles

FINAL_STATUSES = (EXIT_USER_ERROR, EXIT_DIVERGED, EXIT_INTERRUPTED)  # A restart cures none.
EXIT_CRASHED = 1
HEARTBEAT_SECONDS = 100  # The default of --heartbeat_timeout.

_SET_BY_LAUNCHERS = ("cluster", "coordinator", "num_processes", "process_id")
# An exit status cannot tell a lost host from a fault that will recur: both end in 1, or in an
# abort. So a run is given up when it has failed so many times from the same checkpoint.
MAX_FAILURES = 3
NO_PROGRESS = f"Giving up: the run has failed {MAX_FAILURES} times in a row with no new checkpoint."

# The launchers' own folder in a work directory. The suffix lets a run begin beside it.
NOTES = f"launcher{storage.PARTIAL_SUFFIX}"

_PRINT_STEP = f"import sys, {__name__} as t; print(t.saved_step(sys.argv[1]))"
_COUNT_FAILURE = """\
# Counts a failure, and succeeds if too many in a row have left the same newest checkpoint.
is_stuck() {{
  local step
  step=$({print_step} 2>/dev/null)
  [[ $step == "$failed_at" ]] || failures=0
  failed_at=$step
  ((++failures >= {most}))
}}
failures=0 failed_at=''"""


def train_command(python: str, train_flags: Sequence[str]) -> list[str]:
    """The command that all processes share. A launcher appends the flags that connect them."""
    for name in _SET_BY_LAUNCHERS:
        require(
            flag_value(train_flags, name) is None,
            f"The launcher sets --{name} itself. Leave it out, and see `lm launch --help`.",
        )
    require("--" not in train_flags, "Leave out `--`: write the flags of `lm train` as they are.")
    require(
        workdir(train_flags),
        "A launched run needs a directory to resume from after a restart. Add --workdir=DIR.",
    )
    return [python, "-m", "lm", "train", *train_flags]


def peer_flags(coordinator: str, processes: int, process_id: int | str) -> list[str]:
    return [
        f"--coordinator={coordinator}",
        f"--num_processes={processes}",
        f"--process_id={process_id}",
    ]


def patience_flags(train_flags: Sequence[str]) -> list[str]:
    """For clouds, whose hosts come up minutes apart. A timeout would end the run for good."""
    return [] if flag_value(train_flags, "connect_timeout") else ["--connect_timeout=1800"]


def workdir(train_flags: Sequence[str]) -> str:
    return flag_value(train_flags, "workdir") or ""


def shell_status(returncode: int) -> int:
    """A child's status as a shell would give it: 128 + N for signal N."""
    return returncode if returncode >= 0 else 128 - returncode


def run_status(statuses: Collection[int]) -> int:
    """One status for all processes. A stated reason outranks the crashes it causes in peers."""
    for reason in (*FINAL_STATUSES, EXIT_RESTART):
        if reason in statuses:
            return reason
    return EXIT_CRASHED if any(statuses) else 0


def is_set(flags: Sequence[str], name: str) -> bool:
    """Reads a Boolean flag as absl does."""
    found = False
    for flag in flags:
        key, equals, value = flag.partition("=")
        if key in (f"--{name}", f"-{name}", f"--no{name}", f"-no{name}"):
            found = key.lstrip("-") == name and (not equals or value.lower() in ("true", "t", "1"))
    return found


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """Reads `--name=value` or `--name value` as absl does: the last one counts."""
    found = None
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        key, equals, value = flag.partition("=")
        if key in (f"--{name}", f"-{name}"):
            found = value if equals else following
    return found


def saved_step(workdir: str) -> int:
    """That of the newest whole checkpoint, or -1."""
    try:
        return max(CheckpointFiles(workdir).steps(), default=-1)
    except Exception:  # Whatever a bucket's client raises, it is for `lm train` to explain.
        return -1


def bash_is_stuck(python: str, workdir: str) -> str:
    """Defines the bash function `is_stuck`, and its variables `failures` and `failed_at`."""
    print_step = shell.join([python, "-c", _PRINT_STEP, workdir])
    return _COUNT_FAILURE.format(print_step=print_step, most=MAX_FAILURES)
