"""How the training step and the decoding loops are compiled."""

from typing import Any

import jax


def compiler_options() -> dict[str, Any]:
    """Keeps `jax.lax.optimization_barrier`s, which the CPU's compiler drops before it fuses."""
    on_cpu = jax.default_backend() == "cpu"
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if on_cpu else {}
