"""When a restart is in vain: the run has failed several times from the same checkpoint.

An exit status cannot tell. A lost host and a fault that will recur both end in 1, or in an abort.
"""

from lm import storage
from lm.launch import shell

MAX_FAILURES = 3
NO_PROGRESS = f"Giving up: the run has failed {MAX_FAILURES} times in a row with no new checkpoint."

# The launchers' own folder in a work directory. The suffix lets a run begin beside it.
NOTES = f"launcher{storage.PARTIAL_SUFFIX}"

_PRINT_STEP = "import sys, lm.launch.restarts as r; print(r.saved_step(sys.argv[1]))"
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


def saved_step(workdir: str) -> int:
    """That of the newest whole checkpoint, or -1. Unlike `Checkpoints`, this imports no jax."""
    try:
        names = {child.name for child in storage.children(storage.as_path(workdir) / "checkpoints")}
    except Exception:  # Whatever a bucket's client raises, it is for `lm train` to explain.
        return -1
    return max((int(n) for n in names if n.isdecimal() and f"{n}.pending" not in names), default=-1)


def bash_is_stuck(python: str, workdir: str) -> str:
    """Defines the bash function `is_stuck`, and its variables `failures` and `failed_at`."""
    print_step = shell.join([python, "-c", _PRINT_STEP, workdir])
    return _COUNT_FAILURE.format(print_step=print_step, most=MAX_FAILURES)
