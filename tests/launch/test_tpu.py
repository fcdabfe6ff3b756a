import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lm.errors import UserError
from lm.launch import TpuOptions, describe_tpu, launch_tpu, tpu, tpu_host

WORKDIR = "gs://bucket/run"
FULL = "FAILED with 8 There is no more capacity in the zone"
# `gcloud storage`, with the hosts' notes in ./bucket.
STORAGE = """
case "$1 $2 $3" in
  "storage cp gs://"*) exec touch "host/$4" ;;
  "storage cp "*) exec cp "host/$3" "bucket/${4#gs://bucket/run/*/}" ;;
  storage*) exec "$2" bucket/${3#gs://bucket/run/*/} ;;
esac
"""
REQUIRED = {
    "name": "run",
    "zone": "zone",
    "accelerator_type": "v5litepod-16",
    "runtime_version": "v2-alpha-tpuv5-lite",
    "package": "git+https://example.invalid/lm.git@v1",
}


def options(**changes):
    return TpuOptions(**REQUIRED | changes)


def launch(*flags, **changes):
    return launch_tpu([f"--workdir={WORKDIR}", *flags], options(**changes))


def cloud(**changes):
    """What the stand-in gcloud knows."""
    file = Path("cloud.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return json.loads(file.read_text())


def changes_made():
    return [call for call in cloud()["calls"] if call in ("create", "delete")]


def between_polls(monkeypatch, action):
    monkeypatch.setattr(tpu, "time", SimpleNamespace(sleep=lambda _: action()))


@pytest.fixture(autouse=True)
def stand_ins(program, train, tmp_path, monkeypatch):
    fake = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_gcloud.py"))])
    program("gcloud", f'cd {shlex.quote(str(tmp_path))}\n{STORAGE}\nexec {fake} "$@"')
    lists = {name: [] for name in ("calls", "states", "answers", "refusals")}
    Path("cloud.json").write_text(json.dumps({"resource": None} | lists))
    Path("bucket").mkdir()
    make_venv = f"mkdir -p venv/bin; cp {shlex.quote(train.python)} venv/bin/python"
    uv = program("fake-uv", f'if [[ $1 == venv ]]; then {make_venv}; else echo "$5" >>asked; fi')
    program("python3", f"mkdir -p tools/bin; cp {shlex.quote(uv)} tools/bin/uv")
    program("sleep", "(($1 < 300)) || kill $PPID")  # The launcher deletes the slice before that.
    monkeypatch.setattr(tpu_host, "HOME", str(tmp_path / "host"))
    monkeypatch.setattr(tpu, "_POLL_SECONDS", 0)


def boot():
    return subprocess.Popen(["bash", "startup.sh"])


def request(train, plan, *flags, **changes):
    """Runs what `--print` prints."""
    printed = describe_tpu([*train.flags(plan, WORKDIR), *flags], options(**changes))
    subprocess.run(["bash", "-c", printed], check=True)


def test_a_run_from_request_to_deletion(train, awkward, monkeypatch):
    cloud(states=["WAITING_FOR_RESOURCES", "ACTIVE", "ACTIVE"])
    happenings = iter([lambda: None, lambda: boot().wait(30)])
    between_polls(monkeypatch, lambda: next(happenings)())
    flags = [*train.flags("0", WORKDIR), *awkward]
    extras = {"env": [f"LM_{i}={text}" for i, text in enumerate(awkward)], "gcloud": ["--reserved"]}
    assert launch_tpu(flags, options(spot=True, project="p", **extras)) == 0
    (call,) = train.calls()
    assert call["argv"] == ["-m", "lm", "train", *flags, "--connect_timeout=1800", "--cluster=tpu"]
    assert [call["env"][f"LM_{i}"] for i in range(len(awkward))] == awkward
    assert call["env"]["JAX_COORDINATOR_PORT"] == "8476"
    assert changes_made() == ["create", "delete"]


@pytest.mark.parametrize(
    ("plan", "status", "attempts"), [("75/abort/0", 0, 3), ("1", 1, 3), ("2", 2, 1), ("3", 3, 1)]
)
def test_a_host_restarts_only_what_a_restart_can_cure(train, awkward, plan, status, attempts):
    request(train, plan, *awkward, max_restarts=2)
    boot().wait(30)
    boot().wait(30)  # A finished run stays finished.
    assert Path("host/status").read_text() == f"{status}\n"
    assert [call["argv"][6:-2] for call in train.calls()] == [awkward] * attempts


def test_a_host_saves_at_shutdown_and_resumes_at_boot(train):
    request(train, "train/0")
    host = boot()
    train.wait_for(1)
    host.terminate()
    host.wait(30)
    assert (train.signals(), len(train.calls())) == ([[signal.SIGTERM]], 1)
    boot().wait(30)
    assert Path("host/status").read_text() == "0\n"


def test_a_host_trains_in_a_service_that_hears_of_a_shutdown(train, program):
    """The startup script's own service would signal no process of ours."""
    program("systemd-run", 'printf "%s\\n" "$@" >../unit')
    request(train, "train")
    assert (boot().wait(30), train.calls()) == (0, [])
    unit = Path("unit").read_text().splitlines()
    assert {"--property=KillMode=mixed", "--property=After=network-online.target"} < set(unit)
    Path("startup.sh").unlink()  # As the guest agent does.
    service = subprocess.Popen([word for word in unit if not word.startswith("--")], cwd="/")
    train.wait_for(1)
    service.terminate()  # Under KillMode=mixed, only the main process gets it.
    service.wait(30)
    assert train.signals() == [[signal.SIGTERM]]


def test_a_host_gives_up_when_no_new_checkpoint_appears(train, program):
    program("sleep", "(($1 < 300)) || kill $PPID; echo $1 >>../slept")
    request(train, "1/abort/75", "--heartbeat_timeout=40")
    boot().wait(30)
    assert len(train.calls()) == 3
    assert "no new checkpoint" in Path("host/log").read_text()
    assert Path("slept").read_text().split()[:2] == ["55", "55"]  # Longer than the heartbeat.


@pytest.mark.parametrize("status", [0, 3])
def test_hosts_delete_a_slice_that_the_launcher_does_not(train, program, monkeypatch, status):
    program("sleep", "")
    Path("bucket/status-of-an-earlier-slice").write_text("2\n")
    cloud(states=["ACTIVE"], answers=[None])  # SSH does not reach them.
    between_polls(monkeypatch, lambda: boot().wait(30))
    assert launch_tpu(train.flags(str(status), WORKDIR), options()) == status
    assert changes_made() == ["create", "delete"]
    (log,) = Path("bucket").glob("log-*")
    assert f"exits with {status}" in log.read_text()


def test_a_failed_install_ends_the_run(train, program):
    program("python3", "exit 1")
    request(train, "0")
    boot().wait(30)
    assert (Path("host/status").read_text(), train.calls()) == ("1\n", [])


@pytest.mark.parametrize(
    ("package", "asked"),
    [
        ("git+ssh://example.invalid/lm", "lm-jax[tpu,gcs] @ git+ssh://example.invalid/lm"),
        ("gs://b/$x y/lm_jax-1-py3-none-any.whl", "./lm_jax-1-py3-none-any.whl[tpu,gcs]"),
    ],
)
def test_a_host_installs_only_the_users_package(train, package, asked):
    request(train, "1/0", package=package)
    boot().wait(30)
    assert Path("host/asked").read_text() == f"{asked}\n"


@pytest.mark.parametrize(
    ("states", "answers", "status", "made"),
    [
        (["SUSPENDING", "SUSPENDED by SERVICE", "ACTIVE"], [["0"]], 0, ["create", "delete"] * 2),
        (["SUSPENDED by SERVICE"] * 2, [], 75, ["create", "delete"] * 2),
        (["SUSPENDED by USER"], [], 1, ["create"]),
        (["FAILED"], [], 1, ["create", "delete"]),
        ([None, *["ACTIVE"] * 3], [None, ["0", ""], ["0", "0"]], 0, ["create", "delete"]),
        (["SUSPENDED by SERVICE", *[FULL] * 3, "ACTIVE"], [["0"]], 0, ["create", "delete"] * 5),
        ([FULL, "ACTIVE"], [["0"]], 0, ["create", "delete"] * 2),
        (["FAILED with 8 Quota limit exceeded"], [], 1, ["create", "delete"]),
        (
            ["SUSPENDED by SERVICE", "FAILED with 3 No such version"],
            [],
            1,
            ["create", "delete"] * 2,
        ),
        (["ACTIVE"], [["", "1"]], 1, ["create", "delete"]),
        (["ACTIVE"], [["", "2"]], 2, ["create", "delete"]),
        (["ACTIVE"], [["75", "134"]], 1, ["create", "delete"]),
    ],
)
def test_the_watch(states, answers, status, made):
    lines = [hosts and "".join(f"lm-status={host}\n" for host in hosts) for hosts in answers]
    cloud(states=states, answers=lines)
    assert launch(max_restarts=1) == status
    assert (changes_made(), cloud()["states"]) == (made, [])


def test_a_request_that_is_refused_at_once():
    cloud(refusals=["Invalid zone"])
    with pytest.raises(UserError, match="Invalid zone"):
        launch()
    # For want of capacity, or after a preemption, it is made again.
    refusals = ["There is no more capacity", "", "Quota limit exceeded"]
    cloud(refusals=refusals, states=["SUSPENDED by SERVICE", "ACTIVE"], answers=["lm-status=0"])
    assert (launch(), cloud()["refusals"], cloud()["resource"]) == (0, [], None)


def test_only_the_same_command_takes_up_an_interrupted_watch(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    cloud(states=["ACTIVE"] * 5)
    between_polls(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        launch()
    with pytest.raises(UserError, match="did not make it"):
        launch("--config.seed=1")
    with pytest.raises(UserError, match="did not make it"):
        launch(accelerator_type="v5litepod-8")
    assert changes_made() == ["create"]
    cloud(answers=["lm-status=0"])
    assert launch() == 0
    assert changes_made() == ["create", "delete"]


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        *(([], {"package": p}, "cannot install") for p in ["lm", "lm-jax==1", "dist/lm.whl"]),
        (["--workdir=run"], {}, "gs:// path"),
        ([], {"accelerator_type": "v5litepod-32"}, "multiple of 32"),
        ([], {"name": "Run"}, "lower-case"),
        ([], {"env": ["A;B=1"]}, "NAME=VALUE"),
        ([], {"gcloud": ["--labels=a=b"]}, "to the launcher"),
    ],
)
def test_bad_options_are_refused_before_any_call(flags, changes, message):
    with pytest.raises(UserError, match=message):
        launch(*flags, **changes)
    assert not cloud()["calls"]
