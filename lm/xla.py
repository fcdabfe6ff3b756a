"""The device that programs are traced for, and how they are compiled."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu".
    kind: str = ""  # As jax names it: "NVIDIA H100 80GB HBM3", "TPU v5 lite".
    compute_capability: str = ""  # Of a GPU: "9.0" for NVIDIA's Hopper, "gfx942" for one of AMD's.


# Both are part of the key of jit's caches.
_target = jax.make_user_context(None)
_deterministic = jax.make_user_context(True)


def targeting(device: Device) -> AbstractContextManager[None]:
    """Within it, programs are traced as for `device`, which this machine need not have."""
    return _target(device)


def device() -> Device:
    """Code that differs by device asks this, and never jax, so that it can be tested anywhere."""
    if _target.value:
        return _target.value
    own = jax.local_devices()[0]
    return Device(own.platform, own.device_kind, str(getattr(own, "compute_capability", "")))


def platform() -> str:
    return device().platform


def determinism(on: bool) -> AbstractContextManager[None]:
    """Within it, `deterministic()` is `on`."""
    return _deterministic(on)


def deterministic() -> bool:
    """Whether the program being traced must give the same bits each time that it runs."""
    return _deterministic.value


def compiler_options() -> dict[str, Any]:
    """Keeps `jax.lax.optimization_barrier`s, which the CPU's compiler drops before it fuses."""
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if platform() == "cpu" else {}
