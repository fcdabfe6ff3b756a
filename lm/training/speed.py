"""How much of a device's arithmetic a step uses."""

import jax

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
