"""The processes of a run: joining, agreeing, the lock on its directory, and signals to stop."""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import jax
from etils import epath
from jax._src import distributed  # jax has no public door to its key-value store.
from jax._src.clusters import k8s_cluster
from jax.experimental.compilation_cache import compilation_cache

from lm import locks, storage, xla
from lm.errors import EXIT_USER_ERROR, Unavailable, UserError, import_extra, require, require_choice

# The names of jax's detectors. That of Kubernetes is read from it, as jax 0.10 leaves it empty.
CLUSTERS = {"slurm": "slurm", "tpu": "gcetpu", "k8s": k8s_cluster.K8sCluster.name}
_PATIENCE_MS = 7 * 24 * 3600 * 1000  # Preparing data can take days; heartbeats notice a death.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LOCK_FILE = locks.RUN_FILE

_rounds = itertools.count()
_held: set[tuple[str, int]] = set()

Result = TypeVar("Result")


class SharedError(UserError):
    """Raised in every process at once, so that they can all leave in good order."""


def join(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    cluster: str | None = None,
    heartbeat_timeout: int = 100,
    connect_timeout: int = 300,
    has_begun: Callable[[], bool] = lambda: False,
) -> None:
    """Connects to the others, if any are named. Call it before jax computes anything.

    If they have not all met after `connect_timeout` seconds, this ends the process. A run that
    `has_begun` has had its processes meet before, so a failure may pass, and the status is 1.
    For a new run the likely cause is a wrong address or a closed port, and the status is 2.
    """
    given = (coordinator, num_processes, process_id)
    if cluster is None and given == (None, None, None):
        return
    require(min(heartbeat_timeout, connect_timeout) >= 1, "A timeout must be at least 1 second.")
    bind_address = None
    failure = Unavailable if has_begun() else UserError
    if cluster is None:
        if coordinator is None or num_processes is None or process_id is None:
            raise UserError("Give --coordinator, --num_processes and --process_id together.")
        bind_address = _prepare(coordinator, num_processes, process_id, failure)
    else:
        require_choice("cluster", cluster, CLUSTERS)
        if cluster == "k8s":
            import_extra("kubernetes", "k8s")
    # jax's own service would swallow SIGTERM. The trainer shares the signal through its step.
    jax.config.update("jax_enable_preemption_service", False)

    def give_up() -> None:
        address = distributed.global_state.coordinator_address or f"the {cluster} cluster"
        print(
            f"error: The processes did not all meet at {address} within {connect_timeout} s. Check "
            "that each one was started and can reach that address, or raise --connect_timeout.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(EXIT_USER_ERROR if failure is UserError else 1)

    # At its own timeout jax aborts, with no exception to catch and no address in its message.
    watchdog = threading.Timer(connect_timeout, give_up)
    watchdog.start()
    try:
        jax.distributed.initialize(
            *given,
            cluster_detection_method=CLUSTERS[cluster] if cluster else "deactivate",
            coordinator_bind_address=bind_address,
            initialization_timeout=connect_timeout + 30,
            heartbeat_timeout_seconds=heartbeat_timeout,
            shutdown_timeout_seconds=600,
        )
    except (ValueError, RuntimeError, KeyError) as error:
        # The first and the last are how jax says that the scheduler's variables are not set.
        raise (failure if isinstance(error, RuntimeError) else UserError)(
            f"Could not join {coordinator or f'the {cluster} cluster'}: {error}. Start through "
            "`lm launch`, or give --coordinator, --num_processes and --process_id."
        ) from error
    finally:
        watchdog.cancel()


def start_devices() -> None:
    """All call it together, before one waits for another or compiles anything.

    jax writes its compilation cache from process 0 alone. On GPUs, XLA shares out its autotuning,
    so a process that misses the cache waits a day for one that hit it, with healthy heartbeats.
    Even a shared folder cannot promise that all hit, so several GPU processes use none. Other
    devices keep a cache that all can see; one that they cannot saves no time.
    """
    jax.devices()
    if distributed.global_state.num_processes == 1:
        return
    views = exchange(None if xla.platform() == "gpu" else _cached_programs())
    if None in views or len(set(views)) > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # jax remembers whether the cache is in use.


def has_joined() -> bool:
    """Whether this process was started as part of a cluster, even as its only one."""
    return jax.distributed.is_initialized()


def leave() -> None:
    """Waits until every process leaves too. Without this the others would abort."""
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()


def is_leader() -> bool:
    return distributed.global_state.process_id == 0


def exchange(value: Any) -> list[Any]:
    """Each process's JSON `value`, in order. It returns once all have called it."""
    state = distributed.global_state
    if state.client is None:
        return [value]
    prefix = f"lm/{next(_rounds)}"
    state.client.key_value_set(f"{prefix}/{state.process_id}", json.dumps(value))
    keys = (f"{prefix}/{process}" for process in range(state.num_processes))
    return [json.loads(state.client.blocking_key_value_get(key, _PATIENCE_MS)) for key in keys]


def on_all(work: Callable[[], Result]) -> Result:
    """Runs `work` everywhere and waits for all. A `UserError` in one is raised in each."""
    if distributed.global_state.client is None:
        return work()
    try:
        result, message = work(), None
    except UserError as error:
        message = str(error)
    for process, failure in enumerate(exchange(message)):
        if failure is not None:
            raise SharedError(f"In process {process}: {failure}")
    return result


def on_leader(work: Callable[[], Result]) -> Result:
    """Runs `work` in process 0 while the others wait. All get its result, which must be JSON."""
    return exchange(on_all(lambda: work() if is_leader() else None))[0]


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a request that the trainer answers between steps.

    `signal` is the number of the one received, or 0. A second Ctrl-C interrupts at once.
    Inside another, it gives that one, so that a signal just before or after the steps is not lost.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        outer = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(outer, StopRequest):
            return outer
        if threading.current_thread() is threading.main_thread():
            self._replaced = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


@contextlib.contextmanager
def run_lock(workdir: storage.PathLike) -> Iterator[None]:
    """Makes `workdir`, and keeps a second run out of it. All enter together. It may be nested.

    Process 0 holds the lock, which ends with its owner, however that dies.
    """
    folder = storage.as_path(workdir)
    holder = str(folder), threading.get_ident()
    with contextlib.ExitStack() as stack:

        def acquire() -> None:
            if holder not in _held:
                with _explained(folder):
                    stack.enter_context(locks.hold(folder / LOCK_FILE))
                _held.add(holder)
                stack.callback(_held.remove, holder)

        require(
            # gcsfs would delete whatever matches the pattern.
            not (storage.is_remote(folder) and set("*?[#") & set(str(folder))),
            f"{folder} would be read as a pattern or a URL. Choose a --workdir without * ? [ #.",
        )
        on_leader(acquire)
        yield


def confirm_lock(workdir: storage.PathLike) -> None:
    """Call it before a write. A run that stalled may have been taken for dead, and must stop."""
    folder = storage.as_path(workdir)
    require(
        not locks.is_lost(folder / LOCK_FILE),
        f"Another run has taken over {folder} while this one was silent, or {LOCK_FILE} was "
        "deleted. This one stops without saving. If no other is running, run the command again.",
    )


@contextlib.contextmanager
def _explained(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except locks.Busy:
        raise UserError(
            f"{folder} is locked: another run is using it. Wait for it or stop it, or choose "
            "another --workdir."
        ) from None
    except Exception as error:  # A bucket's refusal has no type of its own.
        missing = isinstance(error, FileNotFoundError)
        if storage.is_remote(folder) and (missing or storage.is_refusal(error)):
            raise UserError(
                f"Cannot write to the work directory {folder}. Check that the bucket exists, and "
                "that your credentials may read, create and delete its objects."
            ) from error
        if isinstance(error, OSError) and error.errno in storage.LASTING:
            raise UserError(
                f"Cannot write to the work directory {folder}: {error.strerror}. Choose one that "
                "is not read-only and has room, with --workdir."
            ) from error
        raise


def _cached_programs() -> str | None:
    """A hash of the names in the compilation cache, or None if this process has no use of it."""
    settings = jax.config.values
    if not (settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]):
        return None
    try:
        folder = storage.as_path(settings["jax_compilation_cache_dir"])
        names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    except Exception:  # As in jax, no trouble with the cache may cost more than time.
        return None
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def _prepare(
    coordinator: str, num_processes: int, process_id: int, failure: type[Exception]
) -> str | None:
    """Checks the three flags. A loopback coordinator keeps all sockets on loopback."""
    host, _, port = coordinator.rpartition(":")
    require(
        host and port.isdecimal() and 0 < int(port) < 65536,
        f"--coordinator={coordinator} is not an address. Write it as HOST:PORT.",
    )
    require(
        0 <= process_id < num_processes,
        f"--process_id={process_id} is out of range. With --num_processes={num_processes} it "
        "must be at least 0 and below that.",
    )
    local = host == "localhost" or host.startswith("127.")
    if process_id == 0:
        try:
            socket.create_server((host if local else "", int(port))).close()
        except OSError as error:
            raise (failure if error.errno == errno.EADDRINUSE else UserError)(
                f"Cannot listen at {coordinator}: {error.strerror}. Choose another port."
            ) from error
    if not local:
        return None
    bindings = jax._src.lib._jax  # CPU collectives have no public setting for their address.
    pinned = functools.partial(bindings.make_gloo_tcp_collectives, hostname="127.0.0.1")
    bindings.make_gloo_tcp_collectives = pinned
    return coordinator
