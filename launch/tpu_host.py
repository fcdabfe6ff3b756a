"""What runs on each host of a Cloud TPU slice: install lm, train, and see the slice deleted."""

import re
from collections.abc import Mapping, Sequence

from lm.errors import UserError, require
from lm.launch import shell
from lm.launch.train import (
    EXIT_CRASHED,
    FINAL_STATUSES,
    HEARTBEAT_SECONDS,
    NO_PROGRESS,
    NOTES,
    bash_is_stuck,
    flag_value,
    patience_flags,
    train_command,
    workdir,
)

HOME = "/opt/lm"
_EXTRAS = "[tpu,gcs]"
_PYTHON = "venv/bin/python"
_PORT = 8476  # A slice's firewall opens this one, and may not open jax's default, 8482.
_SECONDS_TO_SAVE = 600
_SECONDS_UNTIL_DELETION = 300  # A launcher that is watching has read the status by then.

_SCRIPT = """\
#!/bin/bash
script=$(<"$0")
mkdir -p {home} && cd {home} || exit
exec >>log 2>&1

# At a shutdown, the service that runs startup scripts signals only its own process, and this one
# would hear nothing while there is a network to save over. So it moves to a service of its own.
if [[ $1 != as-service ]]; then
  systemctl is-active --quiet lm && exit
  printf '%s\\n' "$script" >host.sh
  systemd-run --unit=lm --collect --setenv=PATH="$PATH" \\
    --property=KillMode=mixed --property=TimeoutStopSec={seconds_to_save} \\
    --property=Wants=network-online.target --property=After=network-online.target \\
    /bin/bash "$PWD/host.sh" as-service && exit
  echo "Could not start a service. Training goes on here, and may not save at a shutdown."
fi

export HOME=$PWD
ulimit -n 65536 -l unlimited
{exports}
{wait_through_signals}

{is_stuck}

install_lm() {{
  # The TPU images' own Python can be older than lm needs; uv fetches a newer one.
  python3 -m pip install --upgrade --target tools uv &&
    tools/bin/uv venv --clear --python 3.12 venv &&
    {install} &&
    touch installed
}}

train() {{
  for ((restarts = 0; ; restarts++)); do
    status={crashed}
    if [[ -e installed ]] || install_lm; then
      trap 'shutting_down=1; kill -TERM $!' TERM
      {command} &
      wait_through_signals $!
      status=$?
      trap - TERM
    fi
    case $status in {final}) break ;; esac
    [[ $shutting_down ]] && exit
    echo "Attempt $((restarts + 1)) ended with status $status."
    ((restarts == {max_restarts})) && break
    is_stuck && echo "{no_progress}" && break
    sleep {seconds_to_notice}  # Until the others have missed our heartbeat, and ended too.
  done
  echo "$status" >status
}}

shutting_down=''
[[ -e status ]] || train  # This script runs again at every boot.

# The launcher may have been stopped, and a slice costs money until it is deleted.
gcloud storage cp log {notes}/"log-$HOSTNAME"
gcloud storage cp status {notes}/"status-$HOSTNAME"
for _ in {{1..12}}; do
  sleep {seconds_until_deletion}
  {delete} && break
done
"""


def startup_script(
    train_flags: Sequence[str],
    package: str,
    environment: Mapping[str, str],
    max_restarts: int,
    delete: Sequence[str],
) -> str:
    """`delete` is the command that deletes the slice."""
    command = train_command(_PYTHON, train_flags) + patience_flags(train_flags)
    environment = {"JAX_COORDINATOR_PORT": str(_PORT), **environment}
    heartbeat = flag_value(train_flags, "heartbeat_timeout") or str(HEARTBEAT_SECONDS)
    require(heartbeat.isdecimal(), f"--heartbeat_timeout={heartbeat} is not a number of seconds.")
    return _SCRIPT.format(
        home=shell.quote(HOME),
        seconds_to_save=_SECONDS_TO_SAVE,
        exports="".join(f"export {k}={shell.quote(v)}\n" for k, v in environment.items()),
        wait_through_signals=shell.WAIT_THROUGH_SIGNALS,
        is_stuck=bash_is_stuck(_PYTHON, workdir(train_flags)),
        install=_install_command(package),
        command=shell.join([*command, "--cluster=tpu"]),
        max_restarts=max_restarts,
        crashed=EXIT_CRASHED,
        final=" | ".join(map(str, (0, *FINAL_STATUSES))),
        no_progress=NO_PROGRESS,
        seconds_to_notice=int(heartbeat) + 15,
        notes=shell.quote(notes(workdir(train_flags))),
        seconds_until_deletion=_SECONDS_UNTIL_DELETION,
        delete=shell.join([*delete, "--async"]),
    )


def notes(directory: str) -> str:
    """Where each host leaves its log and its status, to outlive the slice."""
    return f"{directory.rstrip('/')}/{NOTES}"


def status_files(directory: str) -> str:
    return f"{notes(directory)}/status-*"


def status_command() -> str:
    """Prints one line, for `read_statuses`."""
    return f'echo "lm-status=$(cat {shell.quote(HOME)}/status 2>/dev/null)"'


def read_statuses(output: str) -> list[int | None]:
    """The exit status of each host that answered; None for one that is still at work."""
    return [int(digits) if digits else None for digits in re.findall(r"lm-status=(\d*)", output)]


def log_command() -> str:
    return f"tail -n 20 {shell.quote(HOME)}/log"


def _install_command(package: str) -> str:
    install = ["tools/bin/uv", "pip", "install", "--python", _PYTHON]
    if package.startswith("gs://") and package.endswith(".whl"):
        wheel = "./" + package.rpartition("/")[2]
        fetch = ["gcloud", "storage", "cp", package, wheel]
        return f"{shell.join(fetch)} &&\n    {shell.join([*install, wheel + _EXTRAS])}"
    if re.match(r"(git\+\w+|https|file)://", package):
        return shell.join([*install, f"lm-jax{_EXTRAS} @ {package}"])
    # Above all, no bare name: `lm` on a package index is somebody else's code.
    raise UserError(
        f"The TPU hosts cannot install --package={package!r}. Give a git+https:// URL of your "
        "clone, or build a wheel (python -m build), copy it to a bucket and give its gs:// path."
    )
