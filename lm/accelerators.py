"""The accelerators that a run can be planned for. This imports no jax."""

import re

from lm.errors import UserError


def tpu_devices(accelerator_type: str) -> int:
    """How many devices jax finds in a slice such as `v5litepod-16` or `v4-32`."""
    match = re.fullmatch(r"(v2|v3|v4|v5p|v5e|v5litepod|v6e)-([1-9]\d*)", accelerator_type)
    if not match:
        raise UserError(f"{accelerator_type!r} is not a TPU slice. Name one such as v5litepod-16.")
    # These are named for their cores, and the two cores of a chip are one device.
    return int(match[2]) // (2 if match[1] in ("v4", "v5p") else 1)
