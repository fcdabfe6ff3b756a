"""What this machine offers a run."""

import collections
import glob
import os
import shutil
import subprocess
from typing import Any

import jax

from lm.layers import fused
from lm.models.networks import compute_dtype
from lm.saved.directory import versions
from lm.storage import cache_dir

_LOW_DISK_BYTES = 2**30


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
