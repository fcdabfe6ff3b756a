"""Joining other processes, and agreeing with them. With one process all this is trivial."""

import errno
import functools
import hashlib
import itertools
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import distributed  # jax has no public door to its key-value store.
from jax._src.clusters import k8s_cluster
from jax.experimental.compilation_cache import compilation_cache

from lm import storage, xla
from lm.errors import (
    EXIT_USER_ERROR,
    Unavailable,
    UserError,
    import_extra,
    require,
    require_choice,
)

# The names of jax's detectors. That of Kubernetes is read from it, as jax 0.10 leaves it empty.
CLUSTERS = {"slurm": "slurm", "tpu": "gcetpu", "k8s": k8s_cluster.K8sCluster.name}
_PATIENCE_MS = 7 * 24 * 3600 * 1000  # Preparing data can take days; heartbeats notice a death.
_rounds = itertools.count()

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
