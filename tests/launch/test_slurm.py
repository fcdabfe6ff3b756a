"""The batch script under stand-ins. scripts/check_slurm.py runs it under Slurm itself."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from lm.errors import UserError
from lm.launch import SlurmOptions, describe_slurm, launch_slurm

SRUN = """
while [[ $1 == --* ]]; do shift; done
for task in 0 1; do SLURM_PROCID=$task "$@" & tasks+=($!); done
echo "${tasks[@]}" >tasks
highest=0
for task in "${tasks[@]}"; do wait $task; status=$?; ((status > highest)) && highest=$status; done
exit $highest
"""


@pytest.fixture
def start(train, program, monkeypatch):
    program("srun", SRUN)
    program("sleep", "")
    program("scancel", '[[ $* == "--signal=TERM 7" ]] && kill -TERM $(cat tasks)')
    program("scontrol", 'echo "$@" >>scontrol.log')
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def start(plan, *flags, max_restarts=1):
        options = SlurmOptions(python=train.python, max_restarts=max_restarts)
        Path("job.sh").write_text(describe_slurm([*train.flags(plan), *flags], options))
        return subprocess.Popen(["bash", "job.sh"])

    return start


def requeued():
    log = Path("scontrol.log")
    return log.exists() and log.read_text() == "requeue 7\n"


def directives(*flags, **options):
    script = describe_slurm(["--workdir=run", *flags], SlurmOptions(**options))
    assert "\r" not in script  # sbatch refuses a script with DOS line ends.
    return [line[8:] for line in script.splitlines() if line.startswith("#SBATCH ")]


def test_tasks_get_the_text(start, train, awkward):
    assert start("0,0", *awkward).wait(30) == 0
    expected = ["-m", "lm", "train", *train.flags("0,0"), *awkward, "--cluster=slurm"]
    assert [call["argv"] for call in train.calls()] == [expected] * 2
    assert directives(*awkward) == directives()


@pytest.mark.parametrize(
    ("plan", "status", "attempts"),
    [("abort,1/0,0", 0, 2), ("1,1", 1, 2), ("abort,2", 2, 1), ("3,1", 3, 1), ("75,abort", 75, 1)],
)
def test_a_status_decides_what_follows(start, train, plan, status, attempts):
    assert start(plan).wait(30) == status
    assert len(train.calls()) == 2 * attempts
    assert requeued() == (status == 75)


@pytest.mark.parametrize(("plan", "attempts"), [("1,abort", 3), ("1,1/+1,1/1,1", 4)])
def test_crashes_with_no_new_checkpoint_end_the_job(start, train, plan, attempts):
    assert start(plan, max_restarts=20).wait(60) == 1
    assert len(train.calls()) == 2 * attempts


def test_requeues_with_no_new_checkpoint_end_the_job(start):
    plan = "75,75/75,75/+75,75/75,75"
    assert [start(plan).wait(30) for _ in range(5)] == [75, 75, 75, 75, 1]
    assert Path("scontrol.log").read_text() == "requeue 7\n" * 4
    assert not list(Path().glob(".lm-*"))


def test_the_warning_saves_and_requeues(start, train):
    job = start("train,train")
    train.wait_for(2)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 75
    assert train.signals() == [[signal.SIGTERM]] * 2
    assert requeued()


def test_requeues_are_bounded(start, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "100")
    assert start("75,75").wait(30) == 75
    assert not requeued()


def test_a_cancelled_job_saves_and_stays_cancelled(start, train):
    job = start("train,train")
    for pid in [job.pid, *(call["pid"] for call in train.wait_for(2))]:
        os.kill(pid, signal.SIGTERM)
    job.wait(30)
    assert len(train.signals()) == 2
    assert not requeued()


def test_there_is_a_task_for_each_gpu():
    options = {"nodes": 3, "gpus_per_node": 8, "time": "1-0", "sbatch": ['--comment=a "b" #c']}
    asked = directives("--config.train.batch_size=24", **options)
    assert {"--ntasks=24", "--ntasks-per-node=8", "--gpus-per-node=8", "--time=1-0"} < set(asked)
    assert {"--requeue", "--signal=B:USR1@120", "--open-mode=append"} < set(asked)
    assert asked[-1] == r'"--comment=a \"b\" #c"'


@pytest.mark.parametrize(
    ("options", "tasks", "gpus"),
    [
        ({"gpus_per_node": "a100:8"}, 8, ["--gpus-per-node=a100:8"]),
        ({"sbatch": ["--gres=gpu:a100:8"]}, 8, ["--gres=gpu:a100:8"]),
        ({"sbatch": ["--gres=tmp:9G,gpu:a:1,gpu:b:3"]}, 4, ["--gres=tmp:9G,gpu:a:1,gpu:b:3"]),
        ({"sbatch": ["--gres=gpu:a100"]}, 1, ["--gres=gpu:a100"]),
        ({"sbatch": ["--gres=gpumem:8"]}, 1, ["--gres=gpumem:8"]),
        ({"sbatch": ["--gpus-per-node=4"], "tasks_per_node": 4}, 4, ["--gpus-per-node=4"]),
        ({"sbatch": ["--gpus=h100:8"]}, 4, ["--gpus-per-node=h100:4", "--gpus=h100:8"]),
        ({"sbatch": ["-G16"]}, 8, ["--gpus-per-node=8", "-G16"]),
    ],
)
def test_each_gpu_gets_a_task_however_it_is_asked_for(options, tasks, gpus):
    asked = directives(nodes=2, **options)
    assert {f"--ntasks={2 * tasks}", f"--ntasks-per-node={tasks}"} < set(asked)
    assert [option for option in asked if option.startswith(("--g", "-G"))] == gpus


def test_gpus_may_be_asked_for_in_the_environment(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:4")
    assert "--ntasks=4" in directives()


def test_sbatch_gets_what_is_printed(program, capsys):
    program("sbatch", "cat >submitted; echo Submitted batch job 7")
    assert launch_slurm(["--workdir=run"], SlurmOptions()) == 0
    assert Path("submitted").read_text() == describe_slurm(["--workdir=run"], SlurmOptions())
    assert capsys.readouterr().out == "Submitted batch job 7\n"


def test_a_refusal_is_passed_on(program):
    program("sbatch", "echo invalid partition >&2; exit 1")
    with pytest.raises(UserError, match="invalid partition"):
        launch_slurm(["--workdir=run"], SlurmOptions())


@pytest.mark.parametrize(
    "time", ["4", "3:01", "0:3:1", "0-1", "0-0:4", "0-0:3:1", "0", "UNLIMITED"]
)
def test_slurms_times_are_read(time):
    assert f"--time={time}" in directives(time=time)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"time": t}, "no time to train") for t in ["3", "2:60", "0:3:0", "0-0:3", "0-0:2:60"]),
        ({"time": "2h"}, "Cannot read --time"),
        ({"gpus_per_node": 8, "tasks_per_node": 1}, "one GPU"),
        ({"sbatch": ["--gres=gpu:8"], "tasks_per_node": 1}, "one GPU"),
        ({"sbatch": ["--gres=gpu:8"], "gpus_per_node": 4}, "for 4 and for 8 GPUs"),
        ({"sbatch": ["--gpus=3"], "nodes": 2}, "evenly"),
        ({"sbatch": ["--gpus-per-task=1"]}, "would not find"),
        ({"sbatch": ["--tres-per-task=gres/gpu:1"]}, "would not find"),
        ({"sbatch": ["-N2"]}, "sets sbatch's --nodes itself"),
        *(({"gpus_per_node": gpus}, "Cannot read") for gpus in ["a100", "8:a100", -1]),
        ({"sbatch": ["mem=4G"]}, "not an option"),
        ({"name": "a\ntouch hacked"}, "on one line"),
        ({"nodes": 0}, "--nodes is 0"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        directives(**options)
