"""Many runs through one launcher, each under a name of its own, as a sweep needs."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lm.launch import shell
from lm.launch.checks import check_config
from lm.launch.k8s import K8sOptions, submit_k8s
from lm.launch.local import LocalOptions, launch_local
from lm.launch.slurm import SlurmOptions, submit_slurm
from lm.launch.tpu import TpuOptions, launch_tpu

if TYPE_CHECKING:
    from ml_collections import ConfigDict


@dataclasses.dataclass(frozen=True)
class Jobs:
    """Slurm and Kubernetes queue each run. Local processes and a TPU slice are waited for."""

    options: LocalOptions | SlurmOptions | TpuOptions | K8sOptions

    def check(self, config: "ConfigDict") -> None:
        """Refuses a config that does not fit the devices of a job."""
        check_config(config, self.options.devices())

    def start(self, job: str, train_flags: Sequence[str]) -> int | None:
        """The exit status of `lm train`, or None if the job has only been queued."""
        options = self._named(job)
        if isinstance(options, LocalOptions):
            return launch_local(train_flags, options, stdout=2)  # Stdout is for the sweep's table.
        if isinstance(options, TpuOptions):
            return launch_tpu(train_flags, options)
        if isinstance(options, SlurmOptions):
            submit_slurm(train_flags, options)
        else:
            submit_k8s(train_flags, options)
        return None

    def is_queued(self, job: str) -> bool:
        """Whether a scheduler still has the job, waiting or running."""
        options = self._named(job)
        if isinstance(options, SlurmOptions):
            return bool(shell.call(["squeue", "--noheader", f"--name={options.name}"]).strip())
        if isinstance(options, K8sOptions):
            place = [f"--namespace={options.namespace}"] if options.namespace else []
            get = ["kubectl", "get", "jobset", options.name, "--ignore-not-found", "--output=json"]
            found = shell.call([*get, *place]).strip()
            return bool(found) and not json.loads(found).get("status", {}).get("terminalState")
        return False

    def _named(self, job: str) -> Any:
        if isinstance(self.options, LocalOptions):
            return self.options
        return dataclasses.replace(self.options, name=f"{self.options.name}-{job}")
