import contextlib
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from jax._src import hardware_utils, xla_bridge

from lm.errors import UserError
from lm.launch import LocalOptions, describe_local, launch_local, local
from lm.launch.train import bash_is_stuck, saved_step
from lm.training import Checkpoints
from support import LM


def launch(train, plan, *flags, **options):
    options = LocalOptions(python=train.python, **options)
    return launch_local([*train.flags(plan), *flags], options)


@contextlib.contextmanager
def launched(train, plan):
    """The command in a process group of its own, as a shell would start it."""
    command = [*LM, "launch", "local", f"--python={train.python}", *train.flags(plan)]
    with subprocess.Popen(command, process_group=0) as launcher:
        try:
            train.wait_for(2)
            yield launcher
        finally:
            launcher.kill()


def test_processes_get_the_text_and_find_each_other(train, awkward):
    awkward.append("--config.train.batch_size=3")
    assert launch(train, "0", *awkward, processes=3) == 0
    calls = train.calls()
    address = calls[0]["env"]["JAX_COORDINATOR_BIND_ADDRESS"]
    assert address.startswith("127.0.0.1:")
    shared = ["-m", "lm", "train", *train.flags(), *awkward, f"--coordinator={address}"]
    assert [call["argv"] for call in calls] == [
        [*shared, "--num_processes=3", f"--process_id={index}"] for index in range(3)
    ]


def test_what_is_printed_runs(train, awkward):
    script = describe_local([*train.flags(), *awkward], LocalOptions(python=train.python))
    assert not train.calls()
    subprocess.run(["bash", "-c", script], check=True)
    assert [call["argv"][6:-3] for call in train.calls()] == [awkward] * 2


@pytest.mark.parametrize(
    ("plan", "status", "attempts"),
    [
        ("1,abort/75,75/0,0", 0, 3),
        ("0,1/0,0", 0, 2),
        ("1,1", 1, 3),
        ("75,75", 75, 3),
        ("abort,2", 2, 1),
        ("3,1", 3, 1),
        ("130,abort", 130, 1),
    ],
)
def test_only_what_a_restart_can_cure_is_restarted(train, plan, status, attempts):
    assert launch(train, plan, max_restarts=2) == status
    assert len(train.calls()) == 2 * attempts


@pytest.mark.parametrize(("plan", "attempts"), [("1", 3), ("75/abort/1", 3), ("1/1/+1/+1/1", 6)])
def test_failures_with_no_new_checkpoint_end_the_run(train, plan, attempts):
    assert launch(train, plan, processes=1, max_restarts=20) == 1
    assert len(train.calls()) == attempts


def test_the_saved_step_is_that_of_the_newest_whole_checkpoint():
    assert saved_step("run") == -1
    for name in ("9", "10", "11", "11.pending", "fitted"):
        os.makedirs(f"run/checkpoints/{name}")
    assert saved_step("run") == Checkpoints("run").steps()[-1] == 10
    script = f"{bash_is_stuck(sys.executable, 'run')}; is_stuck; echo $failed_at"  # As in a job.
    assert subprocess.check_output(["bash", "-c", script], text=True) == "10\n"


def test_each_attempt_has_a_fresh_port(train, monkeypatch):
    monkeypatch.setattr(local, "_free_port", iter([1001, 1002]).__next__)
    launch(train, "1,1/0,0")
    assert [call["argv"][-3][-4:] for call in train.calls()] == ["1001", "1001", "1002", "1002"]


def test_a_hung_peer_of_a_crashed_process_is_ended(train, monkeypatch):
    monkeypatch.setattr(local, "_SECONDS_AFTER_CRASH", 0.1)
    assert launch(train, "hang,1/0,0") == 0
    with pytest.raises(ProcessLookupError):
        os.kill(train.calls()[0]["pid"], 0)


def test_a_killed_worker_is_replaced(train):
    with launched(train, "train,train/0,0") as launcher:
        os.kill(train.calls()[1]["pid"], signal.SIGKILL)
        assert launcher.wait(30) == 0


@pytest.mark.parametrize(
    ("sent", "heard", "status"),
    [
        (signal.SIGTERM, signal.SIGTERM, 75),
        (signal.SIGINT, signal.SIGINT, 130),
        (signal.SIGHUP, signal.SIGTERM, 75),
    ],
)
def test_a_signal_to_the_group_reaches_each_process_once(train, sent, heard, status):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    try:
        with launched(train, "train,train") as launcher:
            os.killpg(launcher.pid, sent)  # As a terminal does.
            assert launcher.wait(30) == status
    finally:
        signal.signal(signal.SIGHUP, before)
    assert train.signals() == [[heard]] * 2
    assert len(train.calls()) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_children_die_with_a_killed_launcher(train):
    with launched(train, "hang,hang") as launcher:
        children = [os.pidfd_open(call["pid"]) for call in train.calls()]
        launcher.kill()
    for child in children:
        assert select.select([child], [], [], 10)[0]
        os.close(child)


def test_a_script_keeps_its_signal_handlers_and_may_use_a_thread(train):
    before = signal.getsignal(signal.SIGINT)
    assert launch(train, "0,0") == 0
    assert signal.getsignal(signal.SIGINT) is before
    with ThreadPoolExecutor() as pool:
        assert pool.submit(launch, train, "0,0").result() == 0


@pytest.fixture
def four_gpus(program, monkeypatch):
    program("nvidia-smi", 'for i in 0 1 2 3; do echo "GPU $i: NVIDIA H100 (UUID: GPU-$i)"; done')
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("environment", "processes", "devices"),
    [
        ({}, 0, ["0", "1", "2", "3"]),
        ({}, 2, ["0,1", "2,3"]),
        ({"CUDA_VISIBLE_DEVICES": "3, GPU-1,-1,2"}, 0, ["0", "1"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, 0, [None, None]),
        ({"JAX_PLATFORMS": "cpu"}, 0, [None, None]),
    ],
)
def test_no_gpu_is_shared(train, four_gpus, monkeypatch, environment, processes, devices):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    launch(train, "0", processes=processes)
    assert [call["env"].get("JAX_LOCAL_DEVICE_IDS") for call in train.calls()] == devices


def test_one_process_takes_a_tpu(train, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    chips = 4, hardware_utils.TpuVersion.v5e
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: chips)
    assert (launch(train, "0", "--config.mesh.fsdp=4"), len(train.calls())) == (0, 1)
    with pytest.raises(UserError, match="all of this machine's TPU"):
        launch(train, "0", processes=2)


def test_a_script_that_holds_the_gpus_is_refused(train, four_gpus, monkeypatch):
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: True)
    monkeypatch.setattr(xla_bridge, "default_backend", lambda: "gpu")
    with pytest.raises(UserError, match="already taken the GPU"):
        launch(train, "0")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert launch(train, "0") == 0


def test_more_processes_than_gpus_are_refused(train, four_gpus):
    with pytest.raises(UserError, match="shows 4"):
        launch(train, "0", processes=5)
