"""The sizes of `text` for accelerators, and the warning that names them."""

import logging

import pytest

import lm
from lm import xla
from lm.experiment.assembly import abstract_stepper
from lm.experiment.machine import warn_if_idle
from lm.training import MeshShape
from lm.training.trees import named

H100 = xla.Device("gpu", "NVIDIA H100 80GB HBM3", "9.0")
# Pythia's weights outside the embeddings, from Table 1 of Biderman et al. (2023). It has biases.
PYTHIA = {"small": 18_915_328, "medium": 85_056_000, "large": 302_311_424}


@pytest.mark.parametrize("size", PYTHIA)
def test_a_size_is_pythias_and_its_batch_splits_over_a_cluster(size):
    config = lm.load_config(f"text:{size}")
    for devices in (1, 32, 64, 128):
        batch = config.train.batch_size, config.train.microbatches
        assert MeshShape(**config.mesh).sizes(devices, *batch) == (devices, 1, 1)
    layers, config.model.layers = config.model.layers, 1
    params = named(abstract_stepper(config, 100, 10).abstract_state.params)
    block = sum(x.size for name, x in params.items() if "layer_0" in name)
    assert layers * block == pytest.approx(PYTHIA[size], rel=2e-3)


@pytest.mark.parametrize(
    ("device", "name", "parameters", "shares", "advice"),
    [
        (H100, "text", 1e6, [0.001] * 9, "--config=text:small"),
        (H100, "text:small", 21e6, [0.02] * 9, "--config=text:medium"),
        (H100, "text:medium", 95e6, [0.02] * 9, "--config=text:large"),
        (H100, "text:large", 400e6, [0.02] * 9, "Raise train.batch_size"),
        (H100, "translate", 1e6, [0.001] * 9, "Raise train.batch_size"),
        (H100, "text:small", 21e6, [0.001, 0.3, 0.3, 0.3], None),
        (xla.Device("cpu"), "text", 1e6, [0.001] * 9, None),
    ],
)
def test_an_idle_accelerator_is_told_once_what_to_use(
    caplog, monkeypatch, device, name, parameters, shares, advice
):
    monkeypatch.setattr(logging.getLogger("lm"), "propagate", True)
    config = lm.load_config(name)
    hook, flops = warn_if_idle(config), 6 * parameters * config.train.batch_size
    with xla.targeting(device):
        for step, share in enumerate(shares, 1):
            hook(
                {"step": step, "share_of_peak": share, "flops": step * flops * config.data.context}
            )
    assert [advice in message for message in caplog.messages] == ([True] if advice else [])
