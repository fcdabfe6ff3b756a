"""Helpers that several test files share."""

import contextlib
import io
import logging
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parent.parent
LM = [sys.executable, "-m", "lm"]


def user_environment(**extra):
    """The environment of a user's shell: without the tests' four virtual devices."""
    merged = {**os.environ, "JAX_NUM_CPU_DEVICES": None, **extra}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_lm(*arguments, status=0, cwd=None, input=None, **environment):
    """Runs the command in a process of its own, and checks its exit status."""
    done = subprocess.run(
        [*LM, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        input=input,
        env=user_environment(**environment),
        timeout=600,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def call_lm(*arguments, status=0, input=""):
    """As `run_lm`, but in this process, which spares importing jax again."""
    from lm.cli import main

    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("lm")
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(logger.setLevel, logger.level)
        stack.enter_context(mock.patch.object(logger, "handlers", [main._Stderr()]))
        stdin = io.TextIOWrapper(io.BytesIO(input.encode()), "utf-8")
        stack.enter_context(mock.patch.multiple(sys, stdin=stdin, stdout=out, stderr=err))
        logger.setLevel(logging.INFO)
        returned = main._exit_status(list(map(str, arguments)))
    assert returned == status, err.getvalue()
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return subprocess.CompletedProcess(arguments, returned, out.getvalue(), err.getvalue())


def hub_model(name):
    """`hf:NAME`. Skips the test unless downloads were asked for."""
    if not os.environ.get("LM_HUB_TESTS"):
        pytest.skip(f"needs {name} from the hub: set LM_HUB_TESTS=1")
    return f"hf:{name}"


def data_file(name):
    """A real data file, such as `ptb/test.txt`. Skips the test if it is not there."""
    path = Path(os.environ.get("LM_DATA_DIR", "")) / name
    if not path.exists():
        pytest.skip(f"needs {name} under $LM_DATA_DIR")
    return path


def made_up_prose(lines, seed=0):
    """Sentences from a small grammar: enough structure for a model to learn in a few steps."""
    rng = random.Random(seed)
    nouns = ["cat", "river", "baker", "lamp", "storm", "child", "engine", "garden", "owl", "ship"]
    verbs = ["sees", "follows", "wakes", "finds", "carries", "warms", "hides"]
    adjectives = ["old", "quiet", "red", "small", "bright", "slow"]

    def phrase():
        return " ".join(["the", *rng.sample(adjectives, rng.randrange(3)), rng.choice(nouns)])

    return "".join(f"{phrase()} {rng.choice(verbs)} {phrase()} .\n" for _ in range(lines))


# A Transformer that trains in a moment. It has dropout, so that a resume must restore the keys too.
TINY = {
    "tokenizer.kind": "bytes",
    "data.context": 16,
    "model.width": 16,
    "model.layers": 1,
    "optimizer.name": "adamw",
    "train.batch_size": 4,
    "train.steps": 20,
    "train.log_every": 1,
    "train.eval_batches": 2,
}


def train_flags(workdir, corpus, config="text", **overrides):
    """The flags of `lm train` for a tiny run. In `overrides`, `__` stands for a dot."""
    keys = TINY | {"data.train": corpus} | {k.replace("__", "."): v for k, v in overrides.items()}
    return [f"--config={config}", f"--workdir={workdir}"] + [
        f"--config.{key}={value}" for key, value in keys.items()
    ]


def point_hub_client_at(server, cache, monkeypatch):
    """Makes `huggingface_hub` ask a `server` on loopback, and gives that address."""
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its tries.
    return address


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def resolved(config, workdir):
    """What `lm.train` would train in `workdir`, short of compiling it: a config and a plan."""
    from lm.experiment.run import read_data, resolve
    from lm.saved.directory import RunDirectory

    return resolve(*read_data(config), RunDirectory(workdir))


def planned_from(config, start):
    """The plan of the config's problem, with no adapters and no run."""
    from lm.config import build
    from lm.experiment.run import read_data
    from lm.problem import Setup

    config, data = read_data(config)
    return build(config.problem).plan(Setup.of(config), data, start)
