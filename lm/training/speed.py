"""How much of a device's arithmetic a step uses."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# The makers' dense bfloat16 rates, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def peak_flops(device: jax.Device) -> float | None:
    """None for a device that is not listed."""
    rates = (rate for name, rate in _PEAK_TFLOPS.items() if name in device.device_kind)
    return next((rate * 1e12 for rate in rates), None)


@functools.cache
def total_peak_flops() -> float:
    """Of all devices: their makers' rate, or else that of a large product, measured now."""
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    # A process's virtual CPU devices share its cores.
    count = jax.process_count() if on_cpu else jax.device_count()
    if listed := peak_flops(device):
        return listed * count
    size, dtype = (768, jnp.float32) if on_cpu else (4096, jnp.bfloat16)
    x = jax.device_put(np.random.default_rng(0).random((size, size)).astype(dtype), device)
    product, clock = jax.jit(jnp.dot), [time.perf_counter()]
    for _ in range(5):
        product(x, x).block_until_ready()
        clock.append(time.perf_counter())
    return 2 * size**3 / float(np.diff(clock).min()) * count


def matmul_flops(jaxpr: Any) -> int:
    """XLA's own count takes a loop's body once, and would miss most of an LSTM.

    Fused attention counts as the plain form over all keys would, as is the custom.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        elif name == "shard_map" and "fused_attention" in str(equation.source_info.name_stack):
            backward = "transpose" in str(equation.source_info.name_stack)
            shape = next(x.aval.shape for x in equation.outvars if x.aval.ndim == 4)
            total += (8 if backward else 4) * math.prod(shape) * shape[1]  # [B, T, H, d]
        else:
            repeats = params["length"] if name == "scan" else 1
            total += repeats * sum(map(matmul_flops, core.jaxprs_in_params(params)))
    return total
