import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.launch import K8sOptions, describe_k8s, launch_k8s
from lm.saved.directory import stray_files
from lm.storage import as_path

REQUIRED = {"name": "run", "image": "example.invalid/lm:1"}


def jobset(*flags, workdir="gs://bucket/run", **options):
    options = K8sOptions(**REQUIRED | options)
    return json.loads(describe_k8s([f"--workdir={workdir}", *flags], options))


def job(manifest):
    (replicated,) = manifest["spec"]["replicatedJobs"]
    return replicated["template"]["spec"]


def pod(manifest):
    return job(manifest)["template"]["spec"]


def as_started(manifest, index):
    """The command and environment of one pod, after the kubelet's expansion of `$$` and `$(X)`."""
    (container,) = pod(manifest)["containers"]
    environment = {}

    def expand(text):
        pattern = r"\$\$|\$\(([^)]*)\)"
        return re.sub(pattern, lambda m: "$" if m[0] == "$$" else environment.get(m[1], m[0]), text)

    for entry in container["env"]:
        environment[entry["name"]] = expand(entry["value"]) if "value" in entry else str(index)
    return list(map(expand, container["command"])), environment


def test_pods_get_the_text_and_find_each_other(awkward):
    command, _ = as_started(jobset(*awkward, nodes=4), index=3)
    assert command == [
        *["python", "-m", "lm.launch.pod"],
        *["python", "-m", "lm", "train", "--workdir=gs://bucket/run", *awkward],
        "--connect_timeout=1800",
        *["--coordinator=run-train-0-0.run:8476", "--num_processes=4", "--process_id=3"],
    ]


def test_the_users_own_timeout_is_kept():
    command, _ = as_started(jobset("--connect_timeout", "5"), index=0)
    assert "--connect_timeout=1800" not in command


@given(st.lists(st.sampled_from(["$", "(", ")", "$(A)", "$(LM_INDEX)", "\n"])).map("".join))
def test_nothing_is_expanded(text):
    command, environment = as_started(jobset(f"--x={text}", env=["A=1", f"B={text}"]), index=0)
    assert (command[8], environment["B"]) == (f"--x={text}", text)


def test_only_what_a_restart_can_cure_is_restarted():
    manifest = jobset(max_restarts=5, nodes=2)
    (pod_rule,) = job(manifest)["podFailurePolicy"]["rules"]
    assert pod_rule["action"] == "FailJob"
    assert pod_rule["onExitCodes"] == {"operator": "In", "values": [2, 3, 130]}
    policy = manifest["spec"]["failurePolicy"]
    (rule,) = policy["rules"]
    assert (rule["action"], rule["onJobFailureReasons"]) == ("FailJobSet", ["PodFailurePolicy"])
    assert (policy["maxRestarts"], job(manifest)["backoffLimit"]) == (5, 0)
    assert pod(manifest)["restartPolicy"] == "Never"  # A pod failure policy requires it.


@pytest.fixture
def start_pod(train):
    """Starts the manifest's own command, as the kubelet would after so many restarts."""

    def start(plan, restarts):
        place = {"workdir": f"{Path.cwd()}/run", "volume": [f"c={Path.cwd()}"]}
        manifest = jobset(*train.flags(plan)[1:], python=train.python, **place)
        command, environment = as_started(manifest, index=0)
        (container,) = pod(manifest)["containers"]
        (name,) = (e["name"] for e in container["env"] if "restart-attempt" in str(e))
        environment = os.environ | environment | {name: str(restarts)}
        return subprocess.Popen([sys.executable, *command[1:]], env=environment)

    return start


@pytest.mark.parametrize(
    ("plan", "statuses"),
    [
        ("1/abort/1", [1, 134, 2]),
        ("1/1/+1/1/1/1", [1, 1, 1, 1, 1, 2]),
        ("1/75/75/1/0", [1, 75, 75, 1, 0]),
    ],
)
def test_a_pod_ends_a_run_that_is_stuck(start_pod, plan, statuses):
    assert [start_pod(plan, n).wait(30) for n in range(len(statuses))] == statuses


def test_pods_that_are_killed_whole_count_and_a_new_jobset_begins_afresh(start_pod, train):
    for restarts in range(3):
        wrapper = start_pod("hang", restarts)
        child = train.wait_for(restarts + 1)[-1]["pid"]
        wrapper.kill(), wrapper.wait(), os.kill(child, signal.SIGKILL)
    assert (start_pod("0", 3).wait(30), len(train.calls())) == (2, 3)
    assert start_pod("0", 0).wait(30) == 0
    assert not stray_files(as_path("run"))  # So the run may begin there.


def test_an_evicted_pod_saves(start_pod, train):
    wrapper = start_pod("train", 0)
    train.wait_for(1)
    wrapper.terminate()
    assert (wrapper.wait(30), train.signals()) == (75, [[signal.SIGTERM]])


def test_resources_and_volumes_reach_the_pod():
    options = {"gpus_per_node": 8, "resource": ["memory=1Gi"], "node_selector": ["a.b/c=d"]}
    spec = pod(jobset(workdir="/data/run", volume=["shared=/data/"], **options))
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"memory": "1Gi", "nvidia.com/gpu": "8"}
    assert spec["nodeSelector"] == {"a.b/c": "d"}
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/data/"]["persistentVolumeClaim"] == {"claimName": "shared"}


def test_kubectl_gets_what_is_printed(program):
    program("kubectl", '[[ $* == "create -f -" ]] && cat >submitted')
    assert launch_k8s(["--workdir=gs://bucket/run"], K8sOptions(**REQUIRED)) == 0
    assert json.loads(Path("submitted").read_text()) == jobset()


def test_a_name_leaves_room_for_the_pods_names():
    assert (
        len(
            jobset("--config.train.batch_size=10", name="a" * 47, nodes=10)["metadata"]["name"]
            + "-train-0-9-abcde"
        )
        == 63
    )
    with pytest.raises(UserError, match="up to 46"):
        jobset(name="a" * 47, nodes=11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "My_run"}, "lower-case"),
        ({"workdir": "run"}, "lost with its pod"),
        ({"workdir": "/database/run", "volume": ["shared=/data"]}, "lost with its pod"),
        ({"volume": ["shared=data"]}, "absolute"),
        ({"env": ["NAME"]}, "NAME=VALUE"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        jobset(**options)
