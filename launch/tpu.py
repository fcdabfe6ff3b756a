"""A Cloud TPU queued resource: requested again after a preemption, deleted when the run ends.

The hosts train by themselves, from a startup script, and delete the slice if nobody else does. The
launcher only watches, so it can be stopped, and the same command takes up the watch again.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import pathlib
import re
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from lm.accelerators import tpu_devices
from lm.errors import EXIT_RESTART, UserError, require
from lm.launch import shell, tpu_host
from lm.launch.checks import (
    Devices,
    check_run,
    parse_environment,
    require_at_least,
    require_dns_label,
)
from lm.launch.train import EXIT_CRASHED, run_status, workdir

_log = logging.getLogger(__name__)

_LABEL = "lm-launch"
_POLL_SECONDS = 60.0
_LONGEST_WAIT = 15  # Polls, between two requests that fail for want of capacity.
_RESOURCE_EXHAUSTED = 8
_TRANSIENT_CODES = (_RESOURCE_EXHAUSTED, 10, 13, 14)  # Also ABORTED, INTERNAL and UNAVAILABLE.


class _Refused(UserError):
    """A request has failed and is gone: `at_once`, or else in the queue, with a gRPC `code`."""

    def __init__(self, message: str, at_once: bool = False, code: int | None = None):
        super().__init__(message)
        self.at_once, self.code = at_once, code
        # A quota that is too low has the same code as a full zone.
        exhausted = code == _RESOURCE_EXHAUSTED or re.search("capacity|stockout", message, re.I)
        self.lacks_capacity = bool(exhausted) and "quota" not in message.lower()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuOptions:
    name: str
    zone: str
    accelerator_type: str
    runtime_version: str
    package: str
    project: str = ""
    spot: bool = False
    service_account: str = ""
    env: Sequence[str] = ()  # NAME=VALUE
    gcloud: Sequence[str] = ()  # More flags for `queued-resources create`.
    max_restarts: int = 20

    def __post_init__(self) -> None:
        require_dns_label(self.name, longest=63)
        require_at_least(0, max_restarts=self.max_restarts)
        for flag in self.gcloud:
            require(
                flag.startswith("--") and not flag.startswith(("--labels", "--metadata-from-file")),
                f"Cannot pass {flag!r} to gcloud. Write flags like --gcloud=--reserved, and leave "
                "--labels and --metadata-from-file to the launcher.",
            )

    def devices(self) -> Devices:
        """Those of the slice."""
        return Devices(tpu_devices(self.accelerator_type), "TPU")


def describe_tpu(train_flags: Sequence[str], options: TpuOptions) -> str:
    """Bash that writes the startup script and requests the slice, but does not watch it."""
    script = _startup_script(train_flags, options)
    path = f"{options.name}-startup.sh"
    create = shell.join(_create_command(options, script, path))
    return f"cat >{path} <<'END_OF_SCRIPT'\n{script}END_OF_SCRIPT\n{create}\n"


def launch_tpu(train_flags: Sequence[str], options: TpuOptions) -> int:
    """Requests the slice and watches it until the run ends; returns `lm train`'s status."""
    script = _startup_script(train_flags, options)
    existing = _find(options)
    require(
        existing is None or _label(existing) == _digest(options, script),
        f"The queued resource {options.name} exists, and this command did not make it. "
        "Choose another --name, or delete it.",
    )
    try:
        return _see_through(options, script, workdir(train_flags), existing is not None)
    except (KeyboardInterrupt, UserError):
        _log.warning(
            "If %s exists, it goes on and costs money until the run ends. Run this command again "
            "to watch it, or end it with: %s",
            options.name,
            shell.join(_delete_command(options)),
        )
        raise


def _see_through(options: TpuOptions, script: str, directory: str, exists: bool) -> int:
    """Requests the slice again each time that it is lost, and deletes it at the end."""
    restarts = 0
    while True:
        try:
            status = _run_on_slice(options, script, directory, exists)
        except _Refused as refusal:
            if not restarts and refusal.at_once:  # gcloud objects to the flags, or to the user.
                raise
            _log.warning("%s", refusal)
            # After a preemption the same request has worked before, so it is worth another try.
            if not restarts or not (refusal.at_once or refusal.code in _TRANSIENT_CODES):
                return EXIT_CRASHED
            time.sleep(_POLL_SECONDS)
            status = EXIT_RESTART
        else:
            if status is None:
                return _status_left_behind(options, directory)
            shell.call(_delete_command(options))
            _log.info("Deleted %s.", options.name)
        if status != EXIT_RESTART or restarts == options.max_restarts:
            return status
        exists, restarts = False, restarts + 1
        _log.warning("Requesting the slice again: %d of %d.", restarts, options.max_restarts)


def _run_on_slice(options: TpuOptions, script: str, directory: str, exists: bool) -> int | None:
    """As `_watch`. It asks until there is capacity, since the wait costs nothing."""
    polls = 1
    while True:
        try:
            if not exists:
                with contextlib.suppress(UserError):  # Usually there are none.
                    shell.call(["gcloud", "storage", "rm", tpu_host.status_files(directory)])
                _create(options, script)
            return _watch(options)
        except _Refused as refusal:
            if not refusal.lacks_capacity:
                raise
            _log.warning("%s Asking again in %d minute(s).", refusal, polls)
        time.sleep(polls * _POLL_SECONDS)
        exists, polls = False, min(2 * polls, _LONGEST_WAIT)


def _watch(options: TpuOptions) -> int | None:
    """Waits for the run's status: EXIT_RESTART if the slice was lost, None if it was deleted."""
    shown = ""
    while True:
        try:
            resource = _find(options)
            state: dict[str, Any] = resource["state"] if resource else {"state": "DELETING"}
            if state["state"] != shown:
                shown = state["state"]
                _log.info("%s is %s.", options.name, shown)
            if shown == "DELETING" or (shown == "SUSPENDED" and _by_user(state)):
                return None
            if shown == "SUSPENDED":
                return EXIT_RESTART
            if shown == "FAILED":
                shell.call(_delete_command(options))
                break
            if shown == "ACTIVE" and (status := _status_of_hosts(options)) is not None:
                return status
        except UserError as error:  # A host that is rebooting, say: the run itself may be well.
            _log.warning("%s", error)
        time.sleep(_POLL_SECONDS)
    failure = state.get("failedData", {}).get("error", {})
    raise _Refused(f"The request failed: {json.dumps(failure)}.", code=failure.get("code"))


def _by_user(state: dict[str, Any]) -> bool:
    return state.get("stateInitiator") == "USER"


def _status_of_hosts(options: TpuOptions) -> int | None:
    statuses = tpu_host.read_statuses(_on_all_hosts(options, tpu_host.status_command()))
    # A host that has given up never comes back, so the others would wait for it in vain.
    if not statuses or (None in statuses and not any(statuses)):
        return None
    _log.info("The hosts' logs end:\n%s", _on_all_hosts(options, tpu_host.log_command()))
    return _final(statuses)


def _status_left_behind(options: TpuOptions, directory: str) -> int:
    """For a slice that the launcher did not delete. If its hosts did, they have said why."""
    statuses: list[int | None] = []
    with contextlib.suppress(UserError):
        read = ["gcloud", "storage", "cat", tpu_host.status_files(directory)]
        statuses = [int(word) for word in shell.call(read).split()]
    if not statuses:
        _log.warning("%s was deleted by somebody else before the run ended.", options.name)
        return EXIT_CRASHED
    _log.info("The hosts have deleted the slice. Their logs are in %s.", tpu_host.notes(directory))
    return _final(statuses)


def _final(statuses: Sequence[int | None]) -> int:
    status = run_status([status for status in statuses if status is not None])
    return EXIT_CRASHED if status == EXIT_RESTART else status  # The hosts ran out of restarts.


def _startup_script(train_flags: Sequence[str], options: TpuOptions) -> str:
    environment = parse_environment(options.env)
    script = tpu_host.startup_script(
        train_flags, options.package, environment, options.max_restarts, _delete_command(options)
    )
    require(
        workdir(train_flags).startswith("gs://"),
        f"--workdir={workdir(train_flags)} would be lost with the TPU's hosts. Use a gs:// path.",
    )
    check_run(train_flags, options.devices(), own_files=True)
    return script


def _create(options: TpuOptions, script: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "startup.sh")
        path.write_text(script, encoding="utf-8")
        try:
            shell.call(_create_command(options, script, str(path)))
        except UserError as error:
            # The answer may have been lost, and not the request. Then the watch will find it.
            left = _find(options)
            if left is None or _label(left) != _digest(options, script):
                raise _Refused(str(error), at_once=True) from error


def _create_command(options: TpuOptions, script: str, path: str) -> list[str]:
    flags = [
        f"--node-id={options.name}",
        f"--accelerator-type={options.accelerator_type}",
        f"--runtime-version={options.runtime_version}",
        f"--metadata-from-file=startup-script={path}",
        f"--labels={_LABEL}={_digest(options, script)}",  # So that we delete only what we made.
    ]
    if options.spot:
        flags.append("--spot")
    if options.service_account:
        flags.append(f"--service-account={options.service_account}")
    return _gcloud(options, "queued-resources", "create", options.name, *flags, *options.gcloud)


def _delete_command(options: TpuOptions) -> list[str]:
    return _gcloud(options, "queued-resources", "delete", options.name, "--force")


def _find(options: TpuOptions) -> dict[str, Any] | None:
    # Unlike `describe`, `list` does not fail alike for a missing resource and a lost connection.
    listed = json.loads(shell.call(_gcloud(options, "queued-resources", "list", "--format=json")))
    return next((r for r in listed if r["name"].endswith(f"/{options.name}")), None)


def _label(resource: dict[str, Any]) -> str | None:
    nodes = resource.get("tpu", {}).get("nodeSpec") or [{}]
    return nodes[0].get("node", {}).get("labels", {}).get(_LABEL)


def _digest(options: TpuOptions, script: str) -> str:
    request = [options.accelerator_type, options.runtime_version, options.spot, script]
    return hashlib.sha256(json.dumps(request).encode()).hexdigest()[:16]


def _on_all_hosts(options: TpuOptions, command: str) -> str:
    flags = ["--worker=all", f"--command={command}"]
    if "--internal-ips" in options.gcloud:
        flags.append("--internal-ip")
    return shell.call(_gcloud(options, "tpu-vm", "ssh", options.name, *flags))


def _gcloud(options: TpuOptions, *words: str) -> list[str]:
    project = [f"--project={options.project}"] if options.project else []
    return ["gcloud", "compute", "tpus", *words, f"--zone={options.zone}", *project, "--quiet"]
