"""A sweep through the launchers, under stand-ins for the schedulers."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from lm.experiment.sweeps import read_sweep
from lm.launch import Jobs, LocalOptions
from support import call_lm, made_up_prose, run_lm, train_flags

SWEEP = ["sweep", "--config=text:ngram", "--config.data.train=text.txt", "--seeds=2", "--json"]
SWEEP += ["--config.tokenizer.kind=chars", "--vary=model.order=1,3"]


@pytest.fixture(autouse=True)
def text(program):
    Path("text.txt").write_text(made_up_prose(100))
    Path("queue").mkdir()


def slurm(program):
    """Each job is a file in `queue/`. Gives the launcher's flags, and how to read a job's own."""
    name = "[[ $s =~ --job-name=([-a-z0-9]+) ]]"
    program("sbatch", f's=$(cat); {name}; echo "$s" >queue/${{BASH_REMATCH[1]}}; echo Submitted')
    program("squeue", "[[ -e queue/${2#--name=} ]] && echo 7; exit 0")

    def train_flags(job):
        [line] = [line for line in job.splitlines() if " -m lm train " in line]
        words = shlex.split(line)
        return words[words.index("train") + 1 : words.index("--cluster=slurm")]

    return ["--launcher=slurm"], train_flags


def k8s(program):
    name = '[[ $s =~ \\"name\\":\\ \\"(mine-[a-z0-9]+) ]]'
    create = f's=$(cat); {name}; echo "$s" >queue/${{BASH_REMATCH[1]}}; echo created'
    ended = """echo '{"status": {"terminalState": "Failed"}}'"""
    get = f"if [[ -e queue/$3 ]]; then cat queue/$3; elif [[ -e $3 ]]; then {ended}; fi"
    program("kubectl", f"if [[ $1 == create ]]; then {create}; else {get}; fi")

    def train_flags(job):
        pod = json.loads(job)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
        command = pod["spec"]["containers"][0]["command"]
        return [word for word in command if word.startswith(("--config", "--workdir"))]

    return ["--launcher=k8s", "--name=mine", "--image=lm", f"--volume=c={Path.cwd()}"], train_flags


@pytest.mark.parametrize("scheduler", [slurm, k8s])
def test_queued_runs_are_collected_by_the_same_command(program, scheduler):
    flags, train_flags = scheduler(program)

    def sweep():
        return json.loads(call_lm(*SWEEP, "--workdir=sweep", *flags).stdout)

    def end(job, trained=True):
        if trained:
            call_lm("train", *train_flags(job.read_text()))
        job.rename(job.name)

    def statuses():
        return sorted(run.status for v in read_sweep("sweep").variants for run in v.runs)

    assert not sweep()["finished"]
    jobs = sorted(Path("queue").iterdir())
    end(jobs[0]), end(jobs[1]), end(jobs[2], trained=False)
    sweep()
    assert statuses() == ["failed", "finished", "finished", "waiting"]
    assert list(Path("queue").iterdir()) == [jobs[3]]  # Nothing was submitted twice.
    sweep()
    [again] = set(Path("queue").iterdir()) - set(jobs)
    end(again), end(jobs[3])
    launched, here = sweep(), json.loads(call_lm(*SWEEP, "--workdir=here").stdout)
    assert launched["finished"]
    for key in ("verdict", "mean", "parameters"):
        assert [v[key] for v in launched["variants"]] == [v[key] for v in here["variants"]]


@pytest.mark.parametrize(("status", "ending"), [(2, 1), (130, 130)])
def test_a_local_run_that_fails_or_is_interrupted(program, status, ending):
    python = program("python", f"echo run >>calls; exit {status}")
    flags = "--launcher=local", "--processes=1", f"--python={python}"
    done = call_lm(*SWEEP, "--workdir=sweep", *flags, status=ending)
    assert Path("calls").read_text().count("run") == (4 if status == 2 else 1)
    assert ("ended with status 2" in done.stdout) == (status == 2)


def neural(*flags):
    return ["sweep", *train_flags("sweep", "text.txt", train__batch_size=6), "--seeds=1", *flags]


def test_a_sweep_is_checked_against_the_launchers_devices(program):
    """This process has four devices, which neither the mesh nor the batch fits."""
    flags = [*slurm(program)[0], "--gpus_per_node=3"]
    refused = call_lm(*neural(*flags, "--vary=mesh.fsdp=3,4"), status=2)
    assert "With mesh.fsdp=4: This launch has 3 GPU device(s)." in refused.stderr
    refused = call_lm(*neural(*flags, "--config.mesh.fsdp=3", "--vary=model.norm=x"), status=2)
    assert "With model.norm=x:" in refused.stderr  # The model is still traced.
    assert not Path("sweep").exists() and not list(Path("queue").iterdir())
    call_lm(*neural(*flags, "--vary=mesh.fsdp=3,1"))
    assert len(list(Path("queue").iterdir())) == 2


def test_a_sweep_leaves_the_accelerators_to_its_runs(program):
    """There is no such platform as `absent`, so a sweep that started it would fail."""
    real = shlex.quote(sys.executable)
    python = program("python", f'echo "$JAX_PLATFORMS" >given; JAX_PLATFORMS=cpu exec {real} "$@"')
    flags = "--launcher=local", "--processes=1", f"--python={python}", "--config.train.steps=2"
    done = run_lm(*neural(*flags, "--json", "--config.model.layers=0"), JAX_PLATFORMS="absent")
    assert json.loads(done.stdout)["variants"][0]["mean"] > 0
    assert Path("given").read_text() == "absent\n"


def test_a_local_run_leaves_stdout_to_the_table(program, capfd):
    options = LocalOptions(processes=1, python=program("python", "echo summary"))
    assert Jobs(options).start("job", ["--workdir=run"]) == 0
    assert capfd.readouterr() == ("", "summary\n")
