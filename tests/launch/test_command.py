import json
import os
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lm.launch import shell
from support import call_lm, run_lm


def test_launcher_flags_are_picked_out_from_anywhere(train, awkward):
    own = ["--python", train.python, "--processes=1"]
    call_lm("launch", "local", *train.flags(), *own, *awkward, "--max_restarts=0")
    (call,) = train.calls()
    assert call["argv"][3:-3] == [*train.flags(), *awkward]


def test_print_submits_nothing_and_starts_no_device(program):
    program("kubectl", "touch called")
    flags = ["k8s", "--print", "--name=a", "--image=b", "--env=A=1,2", "--workdir", "gs://b/r"]
    done = run_lm("launch", *flags, JAX_PLATFORMS="absent")  # Starting any device would raise.
    assert json.loads(done.stdout)["kind"] == "JobSet"
    assert '"value": "1,2"' in done.stdout
    assert not os.path.exists("called")


@pytest.mark.parametrize("arguments", [["lm", "launch", "--help"], ["lm.launch.pod", "bash", ":"]])
def test_help_and_a_pods_wrapper_import_no_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", *arguments, "--workdir=run"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "lm.launch" in imported and "jax" not in imported


def test_the_package_runs_as_the_command():
    command = [sys.executable, "-m", "lm.launch", "slurm", "--workdir=run", "--print"]
    assert subprocess.check_output(command).startswith(b"#!/bin/bash\n#SBATCH")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workdir=run", "Name a launcher"),
        ("slurn --workdir=run", "Did you mean slurm?"),
        ("local", "Add --workdir"),
        ("local --workdir=run --cluster=slurm", "sets --cluster itself"),
        ("local --workdir=run --nodes=2", "is for slurm and k8s"),
        ("local --workdir=run --python=missing", "Cannot run missing"),
        ("slurm --workdir=run --gpus-per-node=2", "Did you mean --gpus_per_node?"),
        ("slurm --workdir=run", "sbatch is not on the PATH"),
        ("k8s --workdir=gs://b/r", "needs --name, --image"),
        ("k8s --workdir=gs://b/r --name=a --image=b --gpus_per_node=a100:8", "--node_selector"),
        ("slurm --workdir=run --gpus_per_node=a100:8 --nodes=4", "has 32 GPU device(s)"),
    ],
)
def test_mistakes_get_one_message(arguments, message):
    done = call_lm("launch", *arguments.split(), status=2)
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


@given(st.lists(st.binary().filter(lambda word: b"\0" not in word) | st.just("é\n'".encode())))
@example([b"\\x41\na", b"$'\\", b""])
def test_bash_reads_back_any_quoted_bytes(words):
    line = shell.join(["printf", r"%s\0", "first", *map(os.fsdecode, words)])
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).split(b"\0")[1:-1] == words
