"""The table of accelerators, and the names of targets."""

import jax
import pytest
from jax.experimental.pallas import tpu as pallas_tpu
from jax.sharding import AbstractDevice, AbstractMesh

from lm.accelerators import ACCELERATORS, parse_target, peak_flops, tpu_devices
from lm.errors import UserError


@pytest.mark.parametrize(
    ("name", "known", "devices"),
    [
        ("H100", "h100", 1),
        ("8xH100", "h100", 8),
        ("h100:8", "h100", 8),
        ("2 x RTX 4090", "rtx4090", 2),
        ("a100_80gb:4", "a100-80gb", 4),
        ("v5e-16", "v5e", 16),
        ("v5litepod-16", "v5e", 16),
        ("v6e-1", "v6e", 1),
        ("v3-32", "v3", 32),
        ("v4-32", "v4", 16),
        ("v5p-8", "v5p", 4),
    ],
)
def test_a_target_is_read(name, known, devices):
    assert parse_target(name) == (ACCELERATORS[known], devices)
    assert not name.startswith("v") or tpu_devices(name) == devices


@pytest.mark.parametrize("name", ["", "0xH100", "8xH100:2", "v5e", "8xv5e", "v5e-12", "v4-1"])
def test_what_is_no_target_is_refused(name):
    with pytest.raises(UserError):
        parse_target(name)


@pytest.mark.parametrize("name", ["v2", "v3", "v4", "v5e", "v5p", "v6e"])
def test_a_tpu_is_as_jax_describes_it(name):
    chip, cores = ACCELERATORS[name], 2 if name in ("v4", "v5p") else 1
    platform = {"platform": "tpu"} if "platform" in AbstractDevice.__annotations__ else {}
    device = AbstractDevice(chip.kind, cores, **platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device)):
        core = pallas_tpu.get_tpu_info()
    assert chip.usable_bytes == pytest.approx(cores * core.hbm_capacity_bytes, rel=0.08)
    # For a v3 chip, Google's page gives 123 TFLOP/s and jax 140.
    rate = pytest.approx(cores * core.bf16_ops_per_second, rel=0.13 if name == "v3" else 0.01)
    assert peak_flops(chip.kind) == rate


def test_a_cards_rate_goes_by_its_whole_name():
    kinds = "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB PCIe", "NVIDIA L40"
    assert list(map(peak_flops, kinds)) == [756e12, 989e12, 312e12, None]
    assert peak_flops("NVIDIA RTX A1000") is None


def test_jax_takes_the_share_of_a_card_that_the_environment_gives(monkeypatch):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    usual = ACCELERATORS["h100"].usable_bytes
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert ACCELERATORS["h100"].usable_bytes == pytest.approx(usual * 0.9 / 0.75)
    assert ACCELERATORS["v5e"].usable_bytes == 16 * 2**30
