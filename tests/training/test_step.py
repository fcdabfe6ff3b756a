import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from lm import xla
from lm.data import TokenBatch
from lm.errors import UserError
from lm.layers import LSTM, MLP, Attention
from lm.models import Decoder
from lm.tasks import NextToken
from lm.training import MeshShape, Options, make_optimizer
from lm.training.sharding import AXES
from lm.training.step import STEPS_PER_DOUBLING, Controls, LossScale, Stepper
from lm.training.trees import named

TOKENS = np.random.default_rng(0).integers(32, size=(8, 9), dtype=np.int32)
# Rows of very different lengths, so that a mean of means would be wrong.
LENGTHS = np.array([8, 1, 7, 0, 8, 2, 5, 0])[:, None]
POSITIONS = np.where(np.arange(8) < LENGTHS, np.arange(8), -1).astype(np.int32)
BATCH = TokenBatch(TOKENS[:, :-1], TOKENS[:, 1:], POSITIONS)


def bias_alone(name):
    return name == "output_bias"


@functools.cache
def run(shape=(1, 1, 1), microbatches=1, dtype="float32", carry=False, trainable=None, steps=3):
    mixer = LSTM() if carry else Attention(heads=4, kv_heads=2)
    model = Decoder(32, 8, 16, 1, mixer, mlp=MLP(gated=True), dtype=dtype, output_bias=True)
    mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), AXES)
    options = Options(steps, microbatches, loss_scaling=dtype == "float16")
    batch = BATCH._replace(positions=np.where(POSITIONS < 0, -1, POSITIONS + carry))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
    optimizer = make_optimizer(steps, "sgd", 0.1, decay="constant")
    stepper = Stepper(NextToken(model, carry), optimizer, options, mesh, shapes, trainable)
    with jax.set_mesh(mesh):
        state, reports = stepper.init(), []
        first = jax.tree.map(np.array, state.params)
        for step in range(steps):
            controls = Controls(step=np.int32(step))
            state, report = stepper.train(state, batch, controls, stepper.signals(0))
            reports.append(jax.device_get(report))
    return first, state, reports


def losses(reports):
    return [report.metrics["loss"].value for report in reports]


def assert_same(found, expected, tolerance):
    np.testing.assert_allclose(losses(found[2]), losses(expected[2]), rtol=tolerance)
    for name, x in named(expected[1][::2]).items():  # The parameters and the carry.
        np.testing.assert_allclose(named(found[1][::2])[name], x, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "shape", [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 1), (2, 1, 2), (1, 2, 2)], ids=str
)
def test_every_mesh_matches_one_device(shape):
    found = run(shape)
    assert_same(found, run(), 1e-5)
    assert losses(found[2])[-1] < losses(found[2])[0] - 0.05
    for name, x in named(found[1]).items():
        if name.endswith("kernel"):
            assert x.addressable_shards[0].data.size == x.size // (shape[1] * shape[2]), name


def test_uneven_microbatches_equal_one_large_batch():
    assert_same(run((2, 1, 1), microbatches=4), run(), 1e-5)


def test_microbatches_keep_each_row_with_its_carry():
    assert_same(run(microbatches=2, carry=True), run(carry=True), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 2e-3)])
def test_half_precision_tracks_float32_over_float32_weights(dtype, tolerance):
    found = run(dtype=dtype)
    assert_same(found, run(), tolerance)
    assert losses(found[2]) != losses(run()[2])
    assert {x.dtype.name for x in jax.tree.leaves(found[1].params)} == {"float32"}


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_a_calm_spell():
    assert LossScale(8.0, 5).after(False) == (4.0, 0)
    assert LossScale(8.0, 5).after(True) == (8.0, 6)
    assert LossScale(8.0, STEPS_PER_DOUBLING - 1).after(True) == (16.0, 0)
    assert LossScale(1.0, 0).after(False) == (1.0, 0)


def test_an_overflow_in_float16_is_skipped_until_the_scale_fits(monkeypatch):
    monkeypatch.setattr("lm.training.step.FIRST_SCALE", 2.0**24)
    _, _, reports = run(dtype="float16", steps=14)
    # The skips need not all come first: a scale that fits one step may overflow in the next.
    taken = [report for report in reports if np.isfinite(report.grad_norm)]
    skipped = len(reports) - len(taken)
    assert 0 < skipped < 12
    assert reports[-1].loss_scale == 2.0 ** (24 - skipped)
    np.testing.assert_allclose(losses(taken)[:3], losses(run()[2]), rtol=2e-3)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerators_step_computes_and_skips_as_a_cpus_does(platform, monkeypatch):
    expected = run()
    with xla.targeting(xla.Device(platform)):
        assert_same(run.__wrapped__((2, 2, 1)), expected, 1e-5)
        monkeypatch.setattr("lm.training.step.FIRST_SCALE", 2.0**24)
        first, state, (report,) = run.__wrapped__(dtype="float16", steps=1)
    assert not np.isfinite(report.grad_norm)
    jax.tree.map(np.testing.assert_array_equal, state.params, first)
    assert not any(np.any(x) for x in jax.tree.leaves(state.optimizer))


def test_the_compiled_step_copies_neither_weights_nor_moments():
    mesh = Mesh(np.array(jax.devices()[:1]).reshape(1, 1, 1), AXES)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), BATCH)
    task = NextToken(Decoder(37, 8, 16, 0, tied=False))
    stepper = Stepper(task, make_optimizer(3), Options(), mesh, shapes)
    with jax.set_mesh(mesh):
        program = stepper.program(BATCH).run
    assert program.memory_analysis().alias_size_in_bytes >= 3 * 2 * 37 * 16 * 4
    assert not re.findall(r"f32\[(?:37,16|16,37)\]\S* copy\(%?(?:state|get)\S*", program.as_text())


def test_frozen_parameters_stay_and_need_no_optimizer_state():
    first, state, _ = run(trainable=bias_alone)
    moved = [n for n, x in named(state.params).items() if not np.array_equal(x, named(first)[n])]
    assert moved == ["output_bias"]
    assert [x.shape for x in jax.tree.leaves(state.optimizer)] == [(32,)]


@pytest.mark.parametrize(
    ("shape", "batch", "message"),
    [
        (MeshShape(3), 12, "does not fit the 4 device"),
        (MeshShape(-1, 8), 8, "does not fit the 4 device"),
        (MeshShape(-1, -1), 8, "no mesh"),
        (MeshShape(0), 8, "no mesh"),
        (MeshShape(), 6, "multiple of 4"),
        (MeshShape(), 0, "positive multiple"),
    ],
)
def test_a_mesh_or_batch_that_does_not_fit_is_refused(shape, batch, message):
    with pytest.raises(UserError, match=message):
        shape.sizes(4, batch)
