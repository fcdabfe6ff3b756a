"""`python -m lm.launch.pod COMMAND...` runs `lm train` in a pod, and ends a run that is stuck.

Kubernetes can only count restarts, and a pod remembers nothing. So each pod counts its failures in
the work directory, and after too many it exits with a status that the JobSet does not restart.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from lm import storage
from lm.errors import EXIT_RESTART, EXIT_USER_ERROR
from lm.launch.train import (
    FINAL_STATUSES,
    MAX_FAILURES,
    NO_PROGRESS,
    NOTES,
    flag_value,
    saved_step,
    shell_status,
    workdir,
)


def main(command: Sequence[str]) -> int:
    # A container's first process hears only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_RESTART))
    directory = workdir(command)
    note = f"{directory.rstrip('/')}/{NOTES}/pod-{flag_value(command, 'process_id')}.json"
    step = saved_step(directory)
    is_new_jobset = os.environ.get("LM_RESTARTS") == "0"
    failures = 0 if is_new_jobset else _read_failures(note, step)
    if failures < MAX_FAILURES:
        # Counted in advance, because a container that runs out of memory is killed whole.
        _write_failures(note, step, failures + 1)
        status, evicted = _run(command)
        if evicted or status in (0, EXIT_RESTART, *FINAL_STATUSES):
            _write_failures(note, step, failures)
            return status
        if failures + 1 < MAX_FAILURES or saved_step(directory) != step:
            return status
    print(f"error: {NO_PROGRESS}", file=sys.stderr)
    return EXIT_USER_ERROR


def _read_failures(note: str, step: int) -> int:
    # Any trouble with the work directory is for `lm train` to explain, here and below.
    with contextlib.suppress(Exception):
        noted = json.loads(storage.as_path(note).read_bytes())
        return int(noted["failures"]) if noted["step"] == step else 0
    return 0


def _write_failures(note: str, step: int, failures: int) -> None:
    with contextlib.suppress(Exception):
        storage.write_json(note, {"step": step, "failures": failures})


def _run(command: Sequence[str]) -> tuple[int, bool]:
    """The command's status, and whether it was told to stop."""
    child, told = subprocess.Popen(command), []

    def forward(number: int, _frame: object) -> None:
        told.append(number)
        child.send_signal(number)

    signal.signal(signal.SIGTERM, forward)
    return shell_status(child.wait()), bool(told)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
