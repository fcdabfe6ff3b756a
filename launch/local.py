"""Several processes on this machine, restarted together after a failure."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from lm.errors import EXIT_INTERRUPTED, EXIT_RESTART, UserError, require
from lm.launch import die_with_parent, shell
from lm.launch.checks import Devices, check_run, cpu_devices, require_at_least
from lm.launch.train import (
    FINAL_STATUSES,
    MAX_FAILURES,
    NO_PROGRESS,
    peer_flags,
    run_status,
    saved_step,
    shell_status,
    train_command,
    workdir,
)

_log = logging.getLogger(__name__)

# How long the others may take to end by themselves, once one process has saved or has crashed.
_SECONDS_AFTER_SAVE = 60.0
_SECONDS_AFTER_CRASH = 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalOptions:
    processes: int = 0  # 0 is one for each GPU, one for a TPU, or else two.
    max_restarts: int = 3
    python: str = sys.executable

    def __post_init__(self) -> None:
        require_at_least(0, processes=self.processes, max_restarts=self.max_restarts)

    def devices(self) -> Devices:
        """Those that the processes will have between them."""
        return _share_out(self)[1]


@dataclasses.dataclass(frozen=True)
class _Worker:
    command: list[str]
    environment: dict[str, str]  # Added to the launcher's own.


def describe_local(train_flags: Sequence[str], options: LocalOptions) -> str:
    """The commands of one attempt, as bash."""
    processes, devices = _checked(train_flags, options)
    lines = [
        " ".join([*(f"{k}={v}" for k, v in w.environment.items()), shell.join(w.command), "&"])
        for w in _plan(train_flags, options.python, processes, devices)
    ]
    return "\n".join([*lines, "wait\n"])


def launch_local(
    train_flags: Sequence[str], options: LocalOptions, stdout: int | None = None
) -> int:
    """Trains until the run ends, fails for good or is signalled; returns `lm train`'s status."""
    require(shutil.which(options.python), f"Cannot run {options.python}. Correct --python.")
    processes, devices = _checked(train_flags, options)
    _require_unclaimed(devices)
    failed_at = []  # The newest checkpoint after each failure.
    with _caught_signals() as signals:
        for restarts in itertools.count():
            workers = _plan(train_flags, options.python, processes, devices)
            statuses = _attempt(workers, signals, stdout)
            status = run_status(statuses)
            if status == 0 or status in FINAL_STATUSES:
                break
            if signals:
                return EXIT_INTERRUPTED if signal.SIGINT in signals else EXIT_RESTART
            ended = f"The processes ended with statuses {statuses}."
            if restarts == options.max_restarts:
                _log.warning("%s Giving up after %d restarts (--max_restarts).", ended, restarts)
                break
            failed_at.append(saved_step(workdir(train_flags)))
            if failed_at[-MAX_FAILURES:] == failed_at[-1:] * MAX_FAILURES:
                _log.warning("%s %s", ended, NO_PROGRESS)
                break
            _log.warning("%s Restart %d of %d.", ended, restarts + 1, options.max_restarts)
    return status


def _checked(train_flags: Sequence[str], options: LocalOptions) -> tuple[int, Devices]:
    train_command(options.python, train_flags)
    processes, devices = _share_out(options)
    check_run(train_flags, devices)
    return processes, devices


def _share_out(options: LocalOptions) -> tuple[int, Devices]:
    """How many processes there will be, and their devices."""
    if gpus := _count_gpus():
        processes = options.processes or gpus
        require(
            processes <= gpus,
            f"Each of {processes} processes needs a GPU of its own, and this machine shows {gpus}. "
            "Lower --processes, or set JAX_PLATFORMS=cpu.",
        )
        return processes, Devices(gpus // processes * processes, "GPU")
    if tpus := _count_tpus():
        require(
            options.processes <= 1,
            "One process takes all of this machine's TPU. Leave --processes out, or set "
            "JAX_PLATFORMS=cpu.",
        )
        return 1, Devices(tpus, "TPU")
    processes = options.processes or 2
    return processes, cpu_devices(processes, os.environ, alone=processes == 1)


def _require_unclaimed(devices: Devices) -> None:
    """Once jax has started an accelerator it keeps it: all of a TPU, and most of a GPU's memory."""
    from jax._src import xla_bridge  # Any public way to ask would start the devices.

    on_demand = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
    shared = devices.kind == "CPU" or (devices.kind == "GPU" and on_demand)
    require(
        shared
        or not xla_bridge.backends_are_initialized()
        or xla_bridge.default_backend() == "cpu",
        f"This process has already taken the {devices.kind} that the run needs. Launch from a new "
        'one, or begin this one with jax.config.update("jax_platforms", "cpu").',
    )


def _plan(
    train_flags: Sequence[str], python: str, processes: int, devices: Devices
) -> list[_Worker]:
    command = train_command(python, train_flags)
    share = devices.count // processes if devices.kind == "GPU" else 0
    address = f"127.0.0.1:{_free_port()}"
    workers = []
    for index in range(processes):
        # Unless told otherwise, jax listens on every interface.
        environment = {"JAX_COORDINATOR_BIND_ADDRESS": address}
        if share:
            own = range(index * share, (index + 1) * share)
            environment["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, own))
        workers.append(_Worker(command + peer_flags(address, processes, index), environment))
    return workers


def _attempt(workers: Sequence[_Worker], signals: list[int], stdout: int | None) -> list[int]:
    """Runs the workers once, and returns their statuses."""
    wrapper = [sys.executable, "-I", "-S", die_with_parent.__file__, str(os.getpid())]
    children: list[subprocess.Popen[bytes]] = []
    try:
        for worker in workers:
            # In a session of its own, a child hears a terminal's Ctrl-C only once: from us.
            child = subprocess.Popen(
                wrapper + worker.command,
                env=os.environ | worker.environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                start_new_session=True,
            )
            children.append(child)
        _watch(children, signals)
    finally:
        for child in children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    return [shell_status(child.wait()) for child in children]


def _watch(children: Sequence[subprocess.Popen[bytes]], signals: list[int]) -> None:
    """Forwards signals until all children have ended, or the rest have had time enough to."""
    forwarded, deadline = 0, math.inf
    while None in (codes := [child.poll() for child in children]):
        if deadline == math.inf and any(codes):
            saved = EXIT_RESTART in codes or EXIT_INTERRUPTED in codes
            deadline = time.monotonic() + (_SECONDS_AFTER_SAVE if saved else _SECONDS_AFTER_CRASH)
        if time.monotonic() > deadline:
            return
        if forwarded < len(signals):
            for child in children:
                child.send_signal(signals[forwarded])
            forwarded += 1
        time.sleep(0.05)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """A growing list of the signals to forward. A closed terminal counts as SIGTERM."""
    caught: list[int] = []

    def note(number: int, _frame: object) -> None:
        caught.append(signal.SIGTERM if number == signal.SIGHUP else number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Not under nohup.
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield caught


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _count_tpus() -> int:
    """The TPU devices that jax would see, from the PCI bus."""
    from jax._src import hardware_utils

    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return 0
    chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return int(chips) * (2 if chips and version.name in ("v3", "tpu7x") else 1)


def _count_gpus() -> int:
    """The NVIDIA GPUs that jax would see."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return 0
    try:
        present = sum(
            line.startswith("GPU ") for line in shell.call(["nvidia-smi", "-L"]).split("\n")
        )
    except UserError:
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    # CUDA reads the list up to its first invalid entry, such as -1.
    valid = itertools.takewhile(
        lambda name: int(name) < present if name.isdecimal() else name.startswith(("GPU-", "MIG-")),
        map(str.strip, visible.split(",")),
    )
    return len(list(valid))
