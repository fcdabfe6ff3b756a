"""Meshes on mock TPU slices and GPU nodes."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from lm.errors import UserError
from lm.training.sharding import MeshShape, device_grid, make_mesh


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def tpus(kind, topology, slices=1):
    places = itertools.product(range(slices), np.ndindex(topology))
    return [Device(i, "tpu", kind, *place) for i, place in enumerate(places)]


def every_mesh(count):
    factors = [n for n in range(1, count + 1) if count % n == 0]
    return [sizes for sizes in itertools.product(factors, repeat=3) if np.prod(sizes) == count]


def islands(grid):
    return np.vectorize(lambda device: device.slice_index)(grid)


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(tpus("TPU v5 lite", (2, 4, 1)), id="v5e-8"),
        pytest.param(tpus("TPU v5 lite", (4, 4, 1)), id="v5e-16"),
        pytest.param(tpus("TPU v5 lite", (8, 8, 1)), id="v5e-64"),
        pytest.param(tpus("TPU v6 lite", (4, 8, 1)), id="v6e-32"),
        pytest.param(tpus("TPU v4", (2, 4, 4)), id="v4-64"),
        pytest.param(tpus("TPU v5", (4, 4, 12)), id="v5p-384"),
        pytest.param(tpus("TPU v5 lite", (4, 4, 1), slices=2), id="2 x v5e-16"),
        pytest.param(tpus("TPU v5 lite", (4, 4, 1), slices=6), id="6 x v5e-16"),
        # The processes are dealt out to the nodes in turn.
        pytest.param([Device(i, "gpu", "NVIDIA H100", i % 4) for i in range(32)], id="4 x 8 GPUs"),
    ],
)
def test_every_mesh_is_made_and_only_data_crosses_slices_if_it_can(devices):
    count = len({device.slice_index for device in devices})
    for sizes in every_mesh(len(devices)):
        grid = device_grid(sizes, devices)
        assert grid.shape == sizes
        assert set(grid.flat) == set(devices)
        if sizes[0] % count == 0:
            assert (islands(grid) == islands(grid)[:, :1, :1]).all()
        if sizes[0] * sizes[1] % count == 0:
            assert (islands(grid) == islands(grid)[:, :, :1]).all()


def test_a_mesh_that_cannot_be_made_is_the_users_error(monkeypatch):
    whole = tpus("TPU v5 lite", (4, 4, 1))
    with pytest.raises(UserError, match="slices of one size"):
        device_grid((24, 1, 1), tpus("TPU v5 lite", (4, 4, 1), slices=2)[:24])
    monkeypatch.setattr(jax, "devices", lambda: whole[:6] + whole[10:])
    monkeypatch.setattr(jax, "device_count", lambda: 12)
    with pytest.raises(UserError, match="every host of the slice"):
        make_mesh(MeshShape(), batch_size=12)
