"""What this machine offers a run, and what to change if a run leaves it nearly idle."""

import collections
import glob
import logging
import os
import shutil
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from lm import xla
from lm.config.sections import builtin_of
from lm.layers import fused
from lm.models.networks import compute_dtype
from lm.saved.provenance import versions
from lm.storage import cache_dir
from lm.training.logs import Metrics

_LOW_DISK_BYTES = 2**30
IDLE_SHARE = 0.05  # Of the peak rate. A step that suits its device reaches 0.3 or more.
JUDGED_ROWS = 3  # Their median counts, so that one slow start does not.
# Each config is for a model that has fewer parameters than this.
_LARGER = {"text:small": 15e6, "text:medium": 70e6, "text:large": 250e6}

_log = logging.getLogger(__name__)


def examine(workdir: str = ".") -> dict[str, Any]:
    """Devices, versions, the attention kernel, free disk, and `warnings`."""
    warnings, devices, backend = [], [], None
    try:
        devices, backend = jax.devices(), jax.default_backend()
    except RuntimeError as error:
        warnings.append(f"jax cannot start: {error}")
    if backend != "gpu" and (gpu := _nvidia_gpu()):
        warnings.append(
            f"A GPU is present ({gpu}), but jax cannot use it. In lm's clone, run pip install "
            '".[cuda]", and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES.'
        )
    free = {str(path): _free_bytes(str(path)) for path in (os.path.abspath(workdir), cache_dir())}
    warnings += [f"Less than 1 GB is free at {p}." for p, n in free.items() if n < _LOW_DISK_BYTES]
    return {
        "backend": backend,
        "devices": dict(collections.Counter(device.device_kind for device in devices)),
        "dtype": backend and compute_dtype("auto").name,
        "attention_kernel": backend and _attention_kernel(),
        "versions": versions(),
        "free_disk_bytes": free,
        "warnings": warnings,
    }


def _attention_kernel() -> str:
    """What `kernel=auto` gives a typical decoder here, after the same check as a run makes."""
    packed = fused.Case(compute_dtype("auto"))
    cases = {
        "running text": packed._replace(packed=False),
        "packed documents": packed,
        "windows in them": packed._replace(window=64),
    }
    found = {
        use: ": ".join(filter(None, fused.select("auto", case, length=1024)))
        for use, case in cases.items()
    }
    if len(set(found.values())) == 1:
        return found["running text"]
    return "; ".join(f"{kernel} for {use}" for use, kernel in found.items())


def _nvidia_gpu() -> str:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20)
        if listing.returncode == 0 and listing.stdout.strip():
            return listing.stdout.splitlines()[0].partition(" (UUID")[0]
    except (OSError, subprocess.TimeoutExpired):
        pass
    return next(glob.iglob("/dev/nvidia[0-9]*"), "")


def _free_bytes(path: str) -> int:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return shutil.disk_usage(path).free


def warn_if_idle(config: ConfigDict) -> Callable[[Metrics], None]:
    """Gives a hook for `train`, which warns at most once."""
    shares: list[float] = []

    def watch(row: Metrics) -> None:
        if xla.platform() == "cpu" or len(shares) == JUDGED_ROWS:
            return
        shares.append(row["share_of_peak"])
        if len(shares) == JUDGED_ROWS and (share := statistics.median(shares)) < IDLE_SHARE:
            _log.warning(
                "This run leaves the %s nearly idle, at %.1f%% of its peak rate. %s",
                *(xla.device().kind, 100 * share, _remedy(config, row)),
            )

    return watch


def _remedy(config: ConfigDict, row: Metrics) -> str:
    if builtin_of(config).partition(":")[0] in ("text", "demo") and not config.init:
        tokens = row["step"] * config.train.batch_size * config.data.context
        parameters = row["flops"] / tokens / 6
        for name, limit in _LARGER.items():
            if parameters < limit:
                return f"If you have the text for a larger model, use --config={name}."
    return "Raise train.batch_size, or lower train.microbatches or the number of devices."
