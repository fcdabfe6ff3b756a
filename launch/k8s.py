"""A Kubernetes JobSet: one pod for each process, all restarted together after a failure."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from lm.errors import require
from lm.launch import shell
from lm.launch.checks import (
    Devices,
    check_run,
    cpu_devices,
    parse_environment,
    parse_pairs,
    require_at_least,
    require_dns_label,
)
from lm.launch.train import FINAL_STATUSES, patience_flags, peer_flags, train_command, workdir
from lm.storage import is_remote

_JOB = "train"
_PORT = 8476
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_RESTARTS_FIELD = "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"
_ACCELERATORS = {"nvidia.com/gpu": "GPU", "amd.com/gpu": "GPU", "google.com/tpu": "TPU"}
_TPU_LABEL = "cloud.google.com/gke-tpu-accelerator"


@dataclasses.dataclass(frozen=True, kw_only=True)
class K8sOptions:
    name: str
    image: str
    nodes: int = 1
    gpus_per_node: int = 0
    resource: Sequence[str] = ()  # NAME=QUANTITY
    node_selector: Sequence[str] = ()  # LABEL=VALUE
    volume: Sequence[str] = ()  # CLAIM=PATH
    env: Sequence[str] = ()  # NAME=VALUE
    namespace: str = ""
    service_account: str = ""
    save_seconds: int = 120
    max_restarts: int = 20
    python: str = "python"

    def __post_init__(self) -> None:
        require(
            isinstance(self.gpus_per_node, int),
            f"--gpus_per_node={self.gpus_per_node} is not a number. On Kubernetes, choose the type "
            "of GPU with --node_selector.",
        )
        require_at_least(1, nodes=self.nodes, save_seconds=self.save_seconds)
        require_at_least(0, gpus_per_node=self.gpus_per_node, max_restarts=self.max_restarts)
        require_dns_label(self.name, longest=63 - len(f"-{_JOB}-0-{self.nodes - 1}-abcde"))
        require(self.image, "--image is empty. Name a container image in which lm is installed.")

    def devices(self) -> Devices:
        """Those that the pods will have between them."""
        limits = _limits(self)
        tpu = parse_pairs("node_selector", self.node_selector).get(_TPU_LABEL, "")
        per_chip = 2 if tpu.startswith(("tpu-v3", "tpu7x")) else 1
        for name, kind in _ACCELERATORS.items():
            count = limits.get(name, "0")
            require(count.isdecimal(), f"--resource={name}={count} is not a whole number.")
            if int(count):
                return Devices(self.nodes * int(count) * per_chip, kind)
        return cpu_devices(self.nodes, parse_environment(self.env), alone=self.nodes == 1)


def describe_k8s(train_flags: Sequence[str], options: K8sOptions) -> str:
    """The manifest, as JSON, which `kubectl create -f` takes as it is."""
    final = {"operator": "In", "values": sorted(FINAL_STATUSES)}
    job = {
        "completionMode": "Indexed",
        "completions": options.nodes,
        "parallelism": options.nodes,
        "backoffLimit": 0,  # A pod cannot rejoin its peers, so any failure is the whole Job's.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": final}]},
        "template": {"spec": _pod(train_flags, options)},
    }
    check_run(train_flags, options.devices(), own_files=True)
    never_restart = {
        "name": "neverRestart",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    manifest = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": _without_empty(name=options.name, namespace=options.namespace),
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": options.max_restarts,
                "restartStrategy": "BlockingRecreate",  # The old pods may still be saving.
                "rules": [never_restart],
            },
            "replicatedJobs": [{"name": _JOB, "replicas": 1, "template": {"spec": job}}],
        },
    }
    return json.dumps(manifest, indent=2) + "\n"


def launch_k8s(train_flags: Sequence[str], options: K8sOptions) -> int:
    """Creates the JobSet in kubectl's current context, and prints kubectl's answer."""
    print(submit_k8s(train_flags, options), end="")
    return 0


def submit_k8s(train_flags: Sequence[str], options: K8sOptions) -> str:
    return shell.call(["kubectl", "create", "-f", "-"], stdin=describe_k8s(train_flags, options))


def _pod(train_flags: Sequence[str], options: K8sOptions) -> dict[str, Any]:
    command = [options.python, "-m", "lm.launch.pod", *train_command(options.python, train_flags)]
    command += patience_flags(train_flags)
    claims = parse_pairs("volume", options.volume)
    _require_lasting(workdir(train_flags), list(claims.values()))
    environment = parse_environment(options.env)
    # JobSet gives each pod this host name, so jax needs no access to the Kubernetes API.
    coordinator = f"{options.name}-{_JOB}-0-0.{options.name}:{_PORT}"
    container = _without_empty(
        name=_JOB,
        image=options.image,
        command=[*map(_literal, command), *peer_flags(coordinator, options.nodes, "$(LM_INDEX)")],
        env=[
            *({"name": name, "value": _literal(value)} for name, value in environment.items()),
            {"name": "LM_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}},
            {"name": "LM_RESTARTS", "valueFrom": {"fieldRef": {"fieldPath": _RESTARTS_FIELD}}},
        ],
        resources=_without_empty(limits=_limits(options)),
        volumeMounts=[
            {"name": "shm", "mountPath": "/dev/shm"},  # NCCL needs more than a container's 64 MB.
            *({"name": f"claim-{i}", "mountPath": path} for i, path in enumerate(claims.values())),
        ],
    )
    return _without_empty(
        restartPolicy="Never",
        terminationGracePeriodSeconds=options.save_seconds,
        serviceAccountName=options.service_account,
        nodeSelector=parse_pairs("node_selector", options.node_selector),
        containers=[container],
        volumes=[
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *(
                {"name": f"claim-{i}", "persistentVolumeClaim": {"claimName": claim}}
                for i, claim in enumerate(claims)
            ),
        ],
    )


def _limits(options: K8sOptions) -> dict[str, str]:
    limits = parse_pairs("resource", options.resource)
    if options.gpus_per_node:
        limits["nvidia.com/gpu"] = str(options.gpus_per_node)
    return limits


def _require_lasting(directory: str, mounts: Sequence[str]) -> None:
    for mount in mounts:
        require(mount.startswith("/"), f"Mount --volume at an absolute path, not at {mount!r}.")
    require(
        is_remote(directory)
        or any(f"{directory}/".startswith(m.rstrip("/") + "/") for m in mounts),
        f"--workdir={directory} would be lost with its pod. Use a gs:// path, or an absolute path "
        "on a volume that --volume=CLAIM=PATH mounts.",
    )


def _literal(text: str) -> str:
    """In a command or an environment value, Kubernetes expands `$(NAME)` and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _without_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
