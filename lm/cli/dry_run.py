"""`lm train --dry_run`."""

import logging
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

import lm
from lm import errors
from lm.ui import output

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_log = logging.getLogger(__name__)


def define(flags: FlagValues) -> None:
    text = "Only compile, and show the size, cost and sharding."
    absl_flags.DEFINE_bool("dry_run", False, text, flag_values=flags)
    text = "The accelerators that --dry_run plans for, such as 8xH100 or v5e-16."
    absl_flags.DEFINE_string("target", None, text, flag_values=flags)
    text = "With no --target: how many virtual CPU devices --dry_run compiles for."
    absl_flags.DEFINE_integer("devices", 1, text, flag_values=flags)


def refuse_flags(flags: FlagValues) -> None:
    """For a real run."""
    for name in ("target", "devices"):
        errors.require(
            not flags[name].present, f"--{name} is for --dry_run. A run uses the devices it finds."
        )


def run(config: "ConfigDict", flags: FlagValues) -> int:
    import jax

    errors.require(flags.devices >= 1, f"--devices must be at least 1, not {flags.devices}.")
    errors.require(
        flags.target is None or not flags["devices"].present,
        "--target says how many devices there are, as in 8xH100. Leave out --devices.",
    )
    jax.config.update("jax_platforms", "cpu")  # So that it takes no accelerator from a real run.
    if flags.target is None:
        jax.config.update("jax_num_cpu_devices", flags.devices)
    plan = lm.dry_run(config, flags.target)._asdict()
    arrays = plan.pop("arrays")
    if flags.target is None:
        del plan["usable_bytes_per_device"]
        _log.info("This is the memory on a CPU. For an accelerator's, add --target=NAME.")
    else:
        _log.info("It fits, by an estimate of the scratch memory. A compiler's need will differ.")
    if flags.json:
        output.print_json(plan | {"arrays": [array._asdict() for array in arrays]})
        return 0
    rows = [
        (name, _joined(shape), _joined(a or "-" for a in axes) or "-", _joined(shard))
        for name, shape, axes, shard in arrays
    ]
    output.print_table(rows, ("array", "shape", "split over", "on each device"))
    print()
    plan["mesh"] = " ".join(f"{axis}={size}" for axis, size in plan["mesh"].items())
    output.print_table(plan.items())
    return 0


def _joined(parts: Any) -> str:
    return " x ".join(map(str, parts))
