"""The accelerators that a run can be planned for. This imports no jax."""

import os
import re
from typing import NamedTuple

from lm.errors import UserError, did_you_mean, require


class Accelerator(NamedTuple):
    """One device as jax counts them: a card, a TPU chip, or one core of a v2 or v3 chip."""

    kind: str  # As jax names it.
    gibibytes: int  # Of memory. A card's is what its driver leaves, rounded down.
    teraflops: float  # The maker's dense bfloat16 rate.
    compute_capability: str = ""  # Of a GPU.

    @property
    def platform(self) -> str:
        return "gpu" if self.compute_capability else "tpu"

    @property
    def usable_bytes(self) -> int:
        """Of a GPU's memory jax takes three quarters, unless the environment says otherwise."""
        return int(self.gibibytes * 2**30 * (_gpu_share() if self.platform == "gpu" else 1))


ACCELERATORS = {
    "a100": Accelerator("NVIDIA A100-SXM4-40GB", 39, 312, "8.0"),
    "a100-80gb": Accelerator("NVIDIA A100-SXM4-80GB", 79, 312, "8.0"),
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 79, 989, "9.0"),
    "h100-pcie": Accelerator("NVIDIA H100 PCIe", 79, 756, "9.0"),
    "h100-nvl": Accelerator("NVIDIA H100 NVL", 93, 835, "9.0"),
    "h200": Accelerator("NVIDIA H200", 139, 989, "9.0"),
    "h200-nvl": Accelerator("NVIDIA H200 NVL", 139, 835, "9.0"),
    "b200": Accelerator("NVIDIA B200", 178, 2250, "10.0"),
    "l4": Accelerator("NVIDIA L4", 22, 121, "8.9"),
    "l40s": Accelerator("NVIDIA L40S", 44, 362, "8.9"),
    "rtx3090": Accelerator("NVIDIA GeForce RTX 3090", 23, 71, "8.6"),
    "rtx4090": Accelerator("NVIDIA GeForce RTX 4090", 23, 165, "8.9"),
    "v2": Accelerator("TPU v2", 8, 23),
    "v3": Accelerator("TPU v3", 16, 61.5),
    "v4": Accelerator("TPU v4", 32, 275),
    "v5e": Accelerator("TPU v5 lite", 16, 197),
    "v5p": Accelerator("TPU v5", 95, 459),
    "v6e": Accelerator("TPU v6 lite", 32, 918),
}

_SLICE = re.compile(r"(v2|v3|v4|v5p|v5e|v5litepod|v6e)-([1-9]\d*)")
_LITE_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)


class Target(NamedTuple):
    accelerator: Accelerator
    devices: int

    def __str__(self) -> str:
        return f"{self.devices} x {self.accelerator.kind}"


def parse_target(name: str) -> Target:
    """`H100`, `8xH100` and `h100:8` are cards, and `v5e-16` is a TPU slice."""
    text = name.lower().replace(" ", "").replace("_", "-")
    if match := _SLICE.fullmatch(text):
        return Target(ACCELERATORS[match[1].replace("litepod", "e")], tpu_devices(text))
    card, count = text, "1"
    if match := re.fullmatch(r"(\d+)x(.+)", text):
        count, card = match.groups()
    elif match := re.fullmatch(r"(.+):(\d+)", text):
        card, count = match.groups()
    cards = [key for key, known in ACCELERATORS.items() if known.platform == "gpu"]
    require(
        card in cards,
        f"Unknown target {name!r}. Name a TPU slice, as in v5e-16, or some cards, as in 8xH100. "
        + did_you_mean(card, cards),
    )
    require(int(count) >= 1, f"The target {name!r} has no device. Ask for at least 1.")
    return Target(ACCELERATORS[card], int(count))


def tpu_devices(accelerator_type: str) -> int:
    """How many devices jax finds in a slice such as `v5litepod-16` or `v4-32`."""
    match = _SLICE.fullmatch(accelerator_type)
    if not match:
        raise UserError(f"{accelerator_type!r} is not a TPU slice. Name one such as v5litepod-16.")
    version, size = match[1], int(match[2])
    lite = version in ("v5e", "v5litepod", "v6e")
    sizes = f"one of {', '.join(map(str, _LITE_SIZES))}" if lite else "a multiple of 8"
    require(
        size in _LITE_SIZES if lite else size % 8 == 0,
        f"There is no TPU slice {accelerator_type}. Make its size {sizes}.",
    )
    # These are named for their cores, and the two cores of a chip are one device.
    return size // (2 if version in ("v4", "v5p") else 1)


def peak_flops(kind: str) -> float | None:
    """Of a device that jax calls `kind`, or None if it is not listed."""
    aliases = {"TPU v5e": "TPU v5 lite", "TPU v5p": "TPU v5", "TPU v6e": "TPU v6 lite"}
    rates = {known.kind: known.teraflops * 1e12 for known in ACCELERATORS.values()}
    # These come in many forms, and all but those listed by name have one rate.
    family = re.search(r"\b(A100|H100|H200)\b", kind)
    usual = ACCELERATORS[family[1].lower()].teraflops * 1e12 if family else None
    return rates.get(aliases.get(kind, kind), usual)


def _gpu_share() -> float:
    for variable in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(variable):
            require(
                re.fullmatch(r"\d+\.?\d*|\.\d+", text),
                f"{variable} is {text!r}. Set it to a share of the card's memory, such as 0.9.",
            )
            return float(text)
    return 0.75
