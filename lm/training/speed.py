"""How much of a device's arithmetic a step uses."""

import functools
import math
import re
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from lm.accelerators import peak_flops

_TURNS = re.compile(r"turns=([\d.e+-]+)")


@functools.cache
def total_peak_flops() -> float:
    """Of all devices: their makers' rate, or else that of a large product, measured now."""
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    # A process's virtual CPU devices share its cores.
    count = jax.process_count() if on_cpu else jax.device_count()
    if listed := peak_flops(device.device_kind):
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

    Fused attention counts as the plain form over all keys would, as is the custom. A loop whose
    length depends on the data may give the number to count, in a named scope such as "turns=2.5".
    """
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        elif name == "shard_map" and "fused_attention" in str(equation.source_info.name_stack):
            total += _attention_flops(equation)
        elif name == "while" and (turns := _TURNS.findall(str(equation.source_info.name_stack))):
            body = params["body_jaxpr"].jaxpr
            live, _ = partial_eval.dce_jaxpr(body, [True] * len(body.outvars))
            total += round(float(turns[-1]) * matmul_flops(live))
        else:
            repeats = params["length"] if name == "scan" else 1
            repeats *= params["mesh"].size if name == "shard_map" else 1
            total += repeats * sum(matmul_flops(body) for body in core.jaxprs_in_params(params))
    return total


def _attention_flops(equation: Any) -> int:
    """Of a kernel's forward pass, of its backward pass, or of a part that jax has split off."""

    def heads(variables: Any, specs: Any) -> list[tuple[int, ...]]:
        """Those laid out as `[B, T, H, d]`. A residual's spec names only its first axis."""
        pairs = zip(variables, specs, strict=True)
        return [x.aval.shape for x, spec in pairs if x.aval.ndim == 4 and len(spec) > 1]

    inputs = heads(equation.invars, equation.params["in_specs"])
    outputs = heads(equation.outvars, equation.params["out_specs"])
    if not inputs or not outputs:
        return 0
    # Inside a recomputed block the name does not tell, but only gradients come several at once.
    backward = len(outputs) > 1 or "transpose" in str(equation.source_info.name_stack)
    queries = max(inputs, key=math.prod)
    return (8 if backward else 4) * math.prod(queries) * queries[1]
