"""Sends a run's metrics to Weights & Biases.

The client runs in a process of its own, which is this module. So however it fails or hangs,
training goes on. It reads the arguments of `wandb.init` and then the rows, as JSON Lines.
"""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lm import storage
from lm.errors import import_extra

FILE, FORMAT = "wandb.json", 1
LAST_WAIT, HURRIED_WAIT = 30.0, 5.0  # Seconds for the last rows, after the last step or a stop.

Row = Mapping[str, Any]

_log = logging.getLogger(__name__)


def require_client() -> None:
    if not importlib.util.find_spec("wandb"):  # Importing it would take a second.
        import_extra("wandb", "wandb")


@contextlib.contextmanager
def tracked(
    config: Mapping[str, Any], workdir: storage.PathLike
) -> Iterator[Callable[[Row], None]]:
    """A hook for `train`, which continues the record of the run in `workdir` or begins one."""
    folder, lines = storage.as_path(workdir), queue.SimpleQueue[str]()
    try:
        earlier = []
        if not storage.exists(folder / FILE):
            storage.write_json(folder / FILE, {"format": FORMAT, "id": uuid.uuid4().hex[:16]})
            earlier = storage.read_rows(folder / "metrics.jsonl")
        start = {key: value or None for key, value in config["wandb"].items()} | {
            "id": storage.read_versioned(folder / FILE, FORMAT)["id"],
            "name": config["wandb"]["name"] or "/".join(folder.parts[-2:]),
            "dir": os.fspath(storage.cache_dir() if storage.is_remote(folder) else folder),
            "config": config,
        }
        client = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # So that it outlives a Ctrl-C, and sends the last rows.
        )
    except Exception as error:
        _log.warning("Weights & Biases is left out, and training goes on: %s", error)
        client = None
    if client is None:
        yield lambda row: None
        return
    wait = HURRIED_WAIT

    def hook(row: Row) -> None:
        nonlocal wait
        lines.put(json.dumps(row) + "\n")
        wait = LAST_WAIT if row.get("step") == config["train"]["steps"] else HURRIED_WAIT

    threading.Thread(target=_feed, args=(client, lines), daemon=True).start()
    try:
        for row in (start, *earlier):
            hook(row)
        yield hook
    finally:
        lines.put("")
        try:
            client.wait(wait)
        except subprocess.TimeoutExpired:
            _log.warning(
                "Weights & Biases did not finish in %g seconds. metrics.jsonl has every row.", wait
            )
        finally:
            client.kill()
            client.wait()


def _feed(client: subprocess.Popen[bytes], lines: queue.SimpleQueue[str]) -> None:
    """In a thread, since writing waits for a client that has stopped reading."""
    assert client.stdin is not None
    with contextlib.suppress(OSError), client.stdin as pipe:
        for line in iter(lines.get, ""):
            pipe.write(line.encode())
            pipe.flush()


def _send(messages: Iterator[dict[str, Any]]) -> None:
    with import_extra("wandb", "wandb").init(**next(messages), resume="allow") as run:
        # The client drops a step that it has passed, as those after a rollback are. So its own
        # count only rises, and the charts go by the row's.
        run.define_metric("*", step_metric="step")
        for row in messages:
            run.log(row, step=max(row["step"], run.step), commit=True)


if __name__ == "__main__":
    try:
        _send(map(json.loads, sys.stdin))
    except Exception as error:
        sys.exit(f"warning: Weights & Biases failed, and training goes on: {error}")
