"""Runs `lm launch slurm` against a real Slurm of two nodes, both on this machine's loopback.

    apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
    sudo .venv/bin/python scripts/check_slurm.py [CHECK ...]

The daemons live in network, process and mount namespaces of their own, so nothing can reach them,
they can reach nothing, and they end with this script.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AWKWARD = 'it\'s "$HOME" $(id) `id` %j 100%% \\ é\r\n#SBATCH --hold\n'
SLURM_CONF = """\
ClusterName=loopback
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={state}/munge.socket,cred_expire=10
StateSaveLocation={state}
SlurmdSpoolDir={state}/%n
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/%n.pid
SlurmctldLogFile={state}/slurmctld.log
SlurmdLogFile={state}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeHostname=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:a100:2
NodeName=node2 NodeHostname=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=2 Gres=gpu:a100:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def run(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, cwd=cwd).stdout


def wait_until(condition: Callable[[], object], seconds: float = 400) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Timed out."
        time.sleep(0.2)


def start_slurm(state: Path) -> None:
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Or AI_ADDRCONFIG resolves nothing.
    run("hostname", "node1")
    (state / "hosts").write_text("127.0.0.1 localhost node1 node2\n")
    run("mount", "--bind", state / "hosts", "/etc/hosts")
    run("mungekey", f"--keyfile={state}/munge.key")
    files = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    run("munged", "--force", f"--socket={state}/munge.socket", *files)
    (state / "slurm.conf").write_text(SLURM_CONF.format(state=state))
    gpus = (f"Name=gpu Type=a100 File=/dev/{stand_in}\n" for stand_in in ("null", "zero"))
    (state / "gres.conf").write_text("".join(gpus))
    os.environ["SLURM_CONF"] = str(state / "slurm.conf")
    run("slurmctld")
    for node in ("node1", "node2"):
        (state / node).mkdir()
        run("slurmd", "-N", node)
    wait_until(lambda: run("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle", 60)


class Job:
    """A job of one task on each node, submitted from `directory`."""

    def __init__(self, directory: Path, *flags: str) -> None:
        self.directory = directory
        launch = [sys.executable, "-m", "lm", "launch", "slurm", "--nodes=2", "--workdir=run"]
        self.id = run(*launch, *flags, cwd=directory).split()[-1]

    def show(self) -> str:
        return run("scontrol", "show", "job", self.id)

    def expect(self, state: str, status: int | None, requeues: int) -> None:
        wait_until(lambda: self.id not in run("squeue", "--noheader", "--format=%i").split())
        shown = dict(re.findall(r"(\w+)=(\S*)", self.show()))
        assert (shown["JobState"], shown["Restarts"]) == (state, str(requeues)), shown
        assert status is None or shown["ExitCode"] == f"{status}:0", shown

    def calls(self) -> list[list[str]]:
        return [json.loads(f.read_text())["argv"] for f in self.directory.glob("*.json")]

    def saves(self) -> int:
        return len(list(self.directory.glob("*.signals")))


def fake_job(directory: Path, plan: str, *flags: str) -> Job:
    python = directory / "python"
    fake = shlex.join([sys.executable, str(ROOT / "tests/launch/fake_train.py")])
    python.write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
    python.chmod(0o755)
    return Job(directory, f"--python={python}", f"--record={directory}", f"--plan={plan}", *flags)


def text_passes_through(directory: Path) -> None:
    directory = directory / "it's 100%j $HOME"
    directory.mkdir()
    name = "a \"b\" #c 'd' \\e $f %j"
    job = fake_job(directory, "0,0", f"--config.data.train={AWKWARD}", f"--name={name}")
    job.expect("COMPLETED", 0, requeues=0)
    assert [call[-2] for call in job.calls()] == [f"--config.data.train={AWKWARD}"] * 2
    assert f"JobName={name}\n" in job.show()
    assert "Process 1 exits with 0." in (directory / f"slurm-{job.id}.out").read_text()


def crash_restarts_in_place(directory: Path) -> None:
    job = fake_job(directory, "1,abort/0,0")
    job.expect("COMPLETED", 0, requeues=0)
    assert len(job.calls()) == 4


def restarts_are_bounded(directory: Path) -> None:
    job = fake_job(directory, "abort,hang/1,1", "--max_restarts=1")
    job.expect("FAILED", 1, requeues=0)
    assert len(job.calls()) == 4


def crashes_with_no_progress_are_final(directory: Path) -> None:
    job = fake_job(directory, "1,1", "--max_restarts=20")
    job.expect("FAILED", 1, requeues=0)
    assert len(job.calls()) == 6


def each_gpu_gets_a_task(directory: Path) -> None:
    """jax gives a node's Nth task its Nth GPU, so each task must see both."""
    python = directory / "python"
    python.write_text(
        '#!/bin/sh\necho "$SLURM_LOCALID $CUDA_VISIBLE_DEVICES" >$SLURM_PROCID.task\n'
    )
    python.chmod(0o755)
    for gpus in ("--gpus_per_node=a100:2", "--sbatch=--gres=gpu:a100:2", "--sbatch=--gpus=a100:4"):
        Job(directory, f"--python={python}", gpus).expect("COMPLETED", 0, requeues=0)
        tasks = sorted(directory.glob("*.task"))
        assert sorted(task.read_text() for task in tasks) == ["0 0,1\n"] * 2 + ["1 0,1\n"] * 2
        for task in tasks:
            task.unlink()


def user_error_is_final(directory: Path) -> None:
    job = fake_job(directory, "abort,2")
    job.expect("FAILED", 2, requeues=0)
    assert len(job.calls()) == 2


def user_error_is_final_beside_a_hung_peer(directory: Path) -> None:
    job = fake_job(directory, "hang,2")
    job.expect("FAILED", 2, requeues=0)
    assert len(job.calls()) == 2


def scancel_saves_and_stops(directory: Path) -> None:
    job = fake_job(directory, "train,train", "--saving=3")
    wait_until(lambda: len(job.calls()) == 2)
    run("scancel", job.id)
    job.expect("CANCELLED", None, requeues=0)
    assert (len(job.calls()), job.saves()) == (2, 2)


def time_limit_saves_and_requeues(directory: Path) -> None:
    job = fake_job(directory, "train,train/train,train/0,0", "--time=2", "--save_seconds=59")
    job.expect("COMPLETED", 0, requeues=2)
    assert (len(job.calls()), job.saves()) == (6, 4)


def real_run_survives_a_requeue(directory: Path) -> None:
    steps = 300
    (directory / "text.txt").write_text("".join(f"{n} and {n * n}\n" for n in range(5000)))
    settings = {
        "data.train": "text.txt",
        "data.context": 32,
        "tokenizer.kind": "bytes",
        "model.width": 32,
        "model.layers": 1,
        "train.batch_size": 4,
        "train.steps": steps,
        "train.log_every": 1,
    }
    job = Job(directory, "--config=text", *(f"--config.{k}={v}" for k, v in settings.items()))
    metrics = directory / "run/metrics.jsonl"
    wait_until(lambda: (metrics.exists() and metrics.read_text()) or "=FAILED" in job.show())
    run("scancel", "--batch", "--signal=USR1", job.id)  # What Slurm sends before the time limit.
    job.expect("COMPLETED", 0, requeues=1)
    saved = re.search(r"Saved step (\d+)", (directory / f"slurm-{job.id}.out").read_text())
    assert saved and 0 < int(saved[1]) < steps
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [row["step"] for row in rows if "grad_norm" in row] == list(range(1, steps + 1))


CHECKS = {
    check.__name__: check
    for check in (
        text_passes_through,
        crash_restarts_in_place,
        restarts_are_bounded,
        crashes_with_no_progress_are_final,
        each_gpu_gets_a_task,
        user_error_is_final,
        user_error_is_final_beside_a_hung_peer,
        scancel_saves_and_stops,
        time_limit_saves_and_requeues,
        real_run_survives_a_requeue,
    )
}


def main() -> None:
    names = sys.argv[1:] or list(CHECKS)
    if os.geteuid() != 0 or not set(names) <= set(CHECKS):
        sys.exit(f"{__doc__}\nChecks: {', '.join(CHECKS)}")
    if not os.environ.get("LM_INSIDE_NAMESPACES"):
        os.environ["LM_INSIDE_NAMESPACES"] = "1"
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        # The shell stays as process 1, to reap what the daemons leave behind.
        os.execvp("unshare", [*unshare, "bash", "-c", '"$@"; exit', "-", *sys.orig_argv])
    with tempfile.TemporaryDirectory(prefix="lm-slurm-", ignore_cleanup_errors=True) as temporary:
        state = Path(temporary)
        os.environ |= {"LM_CACHE_DIR": str(state / "cache"), "JAX_PLATFORMS": "cpu"}
        directory = state
        try:
            start_slurm(state)
            print(run("sinfo", "--version"), end="")
            for name in names:
                directory = state / name
                directory.mkdir()
                CHECKS[name](directory)
                print(f"ok  {name}", flush=True)
        except (AssertionError, OSError, subprocess.CalledProcessError):
            for log in [*state.glob("[sn]*.log"), *directory.rglob("slurm-*.out")]:
                print(f"--- {log.name}", *log.read_text().splitlines()[-20:], sep="\n")
            raise


if __name__ == "__main__":
    main()
