"""What a command does when memory, storage or its compilation cache fails it."""

import errno
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm.cli.failures import explain
from support import call_lm, made_up_prose, train_flags, user_environment


def test_weights_too_large_for_memory_name_the_settings(tmp_path):
    (tmp_path / "text.txt").write_text(made_up_prose(200))
    huge = {"model__width": 2**24, "tokenizer__kind": "bytes"}
    done = call_lm("train", *train_flags(tmp_path / "run", tmp_path / "text.txt", **huge), status=2)
    assert "ran out of memory" in done.stderr and "mesh.fsdp" in done.stderr


@pytest.mark.parametrize("library", [np, jnp])
def test_so_does_one_array(library):
    with pytest.raises((MemoryError, jax.errors.JaxRuntimeError)) as caught:
        jax.block_until_ready(library.ones((2**25, 2**25)))
    message, status = explain(caught.value)
    assert "ran out of memory" in message and "model." in message and status == 2


def test_a_cache_that_cannot_be_written_costs_one_line(tmp_path):
    (tmp_path / "file").touch()  # Unlike permissions, this stops the superuser too.
    script = (
        "import logging; logging.basicConfig(); logging.getLogger('lm').setLevel('INFO')\n"
        "from lm.cli.compilation import use_cache; use_cache()\n"
        "import jax; print(jax.numpy.arange(4).sum())"
    )
    environment = user_environment(
        LM_CACHE_DIR=tmp_path / "file/cache",
        JAX_COMPILATION_CACHE_DIR=None,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=None,
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert done.stdout == "6\n"
    [line] = done.stderr.splitlines()
    assert "damaged or read-only" in line


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((name, 1) for name in ("EIO", "ESTALE", "ETIMEDOUT", "ECONNRESET", "ENOTCONN")),
        *((name, 2) for name in ("ENOENT", "EACCES", "EROFS", "ENOSPC", "ENOMEM")),
    ],
)
def test_only_a_failure_of_storage_that_may_pass_is_tried_again(name, status):
    code = getattr(errno, name)
    message, found = explain(OSError(code, os.strerror(code), "/shared/run"))
    assert found == status and message
    assert status == 2 or "another path" not in message


def test_the_compilation_cache_loses_its_oldest_programs(tmp_path):
    (folder := tmp_path / "compiled").mkdir()
    for age, name in enumerate(["recent", "older", "oldest"]):
        (folder / f"jit_{name}-cache").write_bytes(bytes(40_000))
        os.utime(folder / f"jit_{name}-cache", (1000 - age, 1000 - age))
    script = "from lm.cli.compilation import use_cache; use_cache(); import jax; jax.numpy.ones(3)"
    environment = user_environment(
        LM_CACHE_DIR=tmp_path,
        LM_CACHE_GB="0.0007",
        JAX_COMPILATION_CACHE_DIR=None,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=None,
    )
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    names = {file.name for file in folder.iterdir()}
    assert names > {"jit_recent-cache"} and not any("old" in name for name in names)
