"""The fused kernels: interpreted against the plain form, chosen, checked, and lowered."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.harness import assert_close, bare, layout, normal, random_params

from lm import errors, xla
from lm.data import TokenBatch
from lm.errors import UserError
from lm.experiment.machine import examine
from lm.layers import Attention, Buckets, Context, LocalAttention, Rotary, fused, kernels
from lm.layers.fused import Case
from lm.models import Decoder
from lm.tasks import NextToken
from lm.training.sharding import MeshShape, make_mesh

H100 = xla.Device("gpu", "NVIDIA H100 80GB HBM3", "9.0")
A100 = xla.Device("gpu", "NVIDIA A100-SXM4-40GB", "8.0")
RTX_4090 = xla.Device("gpu", "NVIDIA GeForce RTX 4090", "8.9")
T4 = xla.Device("gpu", "Tesla T4", "7.5")
MI300 = xla.Device("gpu", "AMD Instinct MI300X", "gfx942")
V5E = xla.Device("tpu", "TPU v5 lite")

# Longer than two blocks and a multiple of none, with a document across an edge, and a gap.
ROWS = ["a" * 40 + "b" * 60 + "..." + "b" * 20 + "c" * 9 + "." * 8, "a" * 140]
POSITIONS = layout(*ROWS)


@pytest.fixture(autouse=True)
def nothing_said_or_checked_yet(caplog):
    caplog.set_level(logging.INFO, "lm")
    fused._log_once.cache_clear()
    yield
    for remembered in (fused._log_once, fused._fault, errors.warn_once):
        remembered.cache_clear()


@pytest.fixture
def stand_in_for_cudnn(monkeypatch):
    """jax's own implementation of the same call, which a CPU can run."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *heads, implementation=None, **settings: real(*heads, **settings),
    )


def output_and_gradients(kernel, window, causal=True, positions=POSITIONS):
    settings = {"heads": 4, "kv_heads": 2, "kernel": kernel}
    mixer = LocalAttention(window=window, **settings) if window else Attention(**settings)
    stack, x = bare(mixer, Rotary()), normal(*positions.shape, 32)
    state = stack.init_state(len(x), 32, 0, x.dtype)
    ctx, real = Context(positions, causal=causal, train=True), (positions >= 0)[..., None]

    def both(params, x):
        y, back = jax.vjp(
            lambda params, x: stack.apply({"params": params}, x, state, ctx).layers[-1] * real,
            params,
            x,
        )
        return y, back(jnp.asarray(normal(*x.shape, seed=1)))

    return jax.tree.leaves(jax.jit(both)(random_params(stack, x, state, ctx), x))


@pytest.mark.parametrize(
    ("kernel", "causal", "window"),
    [
        ("pallas", True, 0),
        ("pallas", False, 0),
        ("flash", True, 0),
        ("flash", False, 0),
        ("flash", False, 30),
        ("splash", True, 30),
        ("splash", False, 0),
    ],
)
def test_a_kernel_equals_the_plain_form(kernel, causal, window, caplog):
    found = output_and_gradients(kernel, window, causal)
    assert caplog.messages == [f"Attention is fused, with the {kernel} kernel."]
    for ours, plain in zip(found, output_and_gradients("plain", window, causal), strict=True):
        assert_close(ours, plain, 2e-4)


@pytest.mark.parametrize("window", [0, 5])
def test_under_cudnn_no_window_sees_across_the_end_of_the_text(
    window, stand_in_for_cudnn, monkeypatch
):
    positions = layout("a" * 12, "aaaaabbbbbbb", "aaaaaaaaa...", "abbbbbbbbbbc", "..aaaabbbb..")
    expected = output_and_gradients("plain", window, positions=positions)
    monkeypatch.setattr(fused, "select", lambda *_: ("cudnn", ""))
    found = output_and_gradients("cudnn", window, positions=positions)
    for ours, plain in zip(found, expected, strict=True):
        assert_close(ours, plain, 2e-4)


def test_cudnn_keeps_documents_apart_in_scanned_and_recomputed_layers_on_a_mesh(
    stand_in_for_cudnn, monkeypatch
):
    tokens = np.random.default_rng(0).integers(16, size=(2, 2, 8))
    batch, key = TokenBatch(*tokens, layout("aaaaaaaa", "aaabbbbb")), jax.random.key(0)
    task = NextToken(Decoder(16, context=8, width=16, layers=2, scan=True, remat=True))
    params, _ = jax.jit(task.init)(key, batch)

    def gradients():
        return jax.jit(jax.grad(lambda p: task.loss(p, None, batch, key)[0]["loss"].total))(params)

    expected = gradients()
    monkeypatch.setattr(fused, "select", lambda *_: ("cudnn", ""))
    with jax.set_mesh(make_mesh(MeshShape(2, 1, 2), batch_size=2)):
        found = gradients()
    jax.tree.map(lambda ours, plain: assert_close(ours, plain, 2e-4), found, expected)


@pytest.mark.parametrize(("kernel", "window"), [("flash", 50), ("cudnn", 0)])
def test_each_device_runs_the_kernel_on_its_own_rows_and_heads(kernel, window, stand_in_for_cudnn):
    query, keys, values = (
        normal(2, 140, heads, 8, seed=heads + i) for i, heads in enumerate((4, 2, 2))
    )

    def attend():
        return fused.attend(kernel, query, keys, values, Context(POSITIONS), window)

    alone = jax.jit(attend)()
    with jax.set_mesh(make_mesh(MeshShape(2, 1, 2), batch_size=2)):
        spread = jax.jit(attend)()
    assert spread.addressable_shards[0].data.shape == (1, 140, 2, 8)
    assert_close(spread, alone)
    with jax.set_mesh(make_mesh(MeshShape(4, 1, 1), batch_size=4)):  # Too few rows to split.
        assert_close(jax.jit(attend)(), alone)


@pytest.mark.parametrize(
    ("kernel", "encoding", "width", "obstacle"),
    [
        ("flash", Buckets(), 16, "positions that bias the scores"),
        ("flash", Rotary(), 12, "heads of width 12"),
        ("cudnn", Rotary(), 16, "a CPU"),
    ],
)
def test_an_obstacle_means_the_plain_form_and_one_line(kernel, encoding, width, obstacle, caplog):
    query, ctx = np.zeros((2, 140, 4, width)), Context(POSITIONS, encoding=encoding, train=True)
    assert [fused.choose(kernel, query, query, ctx) for _ in range(2)] == ["plain"] * 2
    assert caplog.messages == [
        f"Attention is not fused: the {kernel} kernel cannot take {obstacle}."
    ]


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090], ids=lambda gpu: gpu.kind)
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Case(packed=False), "cudnn"),
        (Case(packed=False, window=64), "cudnn"),
        (Case(), "pallas"),
        (Case(causal=False), "pallas"),
        (Case(window=64), "flash"),
    ],
)
def test_our_own_kernel_is_chosen_only_where_no_maintained_one_serves(gpu, case, kernel):
    with xla.targeting(gpu):
        assert fused.select("auto", case, 1024) == (kernel, "")


@pytest.mark.parametrize(
    ("device", "case", "length", "reason"),
    [
        (T4, Case(), 1024, "no kernel can take a GPU other than NVIDIA's from Ampere on"),
        (MI300, Case(), 1024, "no kernel can take a GPU other than NVIDIA's from Ampere on"),
        (H100, Case(jnp.float32), 1024, "no kernel can take float32"),
        (V5E, Case(jnp.float16), 1024, "no kernel can take float16"),
        (H100, Case(), 64, ""),
    ],
)
def test_where_auto_means_the_plain_form(device, case, length, reason):
    with xla.targeting(device):
        assert fused.select("auto", case, length) == ("plain", reason)


@pytest.mark.parametrize(("equal_bits", "kernel"), [(True, "pallas"), (False, "cudnn")])
def test_equal_bits_never_cost_quadratic_memory_at_a_long_context(equal_bits, kernel):
    with xla.targeting(H100), xla.determinism(equal_bits):
        assert fused.select("auto", Case(packed=False), 8192) == (kernel, "")


@pytest.mark.parametrize(
    ("length", "window", "block"),
    [(1024, 0, 512), (1000, 0, 512), (8200, 0, 512), (768, 0, 256), (520, 0, 128), (1024, 64, 128)],
)
def test_splash_has_large_blocks_unless_most_of_one_would_be_wasted(length, window, block):
    heads, positions = jnp.zeros((1, length, 1, 8)), jnp.zeros((1, length), int)
    program = jax.make_jaxpr(lambda: kernels.splash((heads,) * 3, positions, True, window))()
    assert f"f32[{block},8]" in str(program)


def test_the_log_names_only_the_kernel_that_trains(caplog):
    task = NextToken(Decoder(16, context=128, width=32, layers=1, dtype="bfloat16"), packed=False)
    batch, key = TokenBatch(*[np.zeros((2, 128), np.int32)] * 3), jax.random.key(0)
    with xla.targeting(H100):
        params, _ = jax.eval_shape(task.init, key, batch)
        step = jax.make_jaxpr(task.loss)(params, None, batch, key)
        jax.eval_shape(task.model.apply, {"params": params}, batch.inputs, batch.positions)
    assert "dot_product_attention_fwd" in str(step) and "pallas_call" not in str(step)
    assert caplog.messages == ["Attention is fused, with the cudnn kernel."]


def test_rounding_is_well_within_the_tolerance():
    assert 0 < fused.disagreement("pallas", Case(group=2)) < fused.TOLERANCE / 2
    with pytest.raises(UserError, match="The pallas kernel cannot take a window"):
        fused.disagreement("pallas", Case(window=8))


def _right(heads, positions, causal, window):
    return fused._plain(heads, positions, causal, window)


def _sees_other_documents(heads, positions, causal, window):
    return _right(heads, jnp.indices(positions.shape)[1], causal, window)


def _sees_one_token_more(heads, positions, causal, window):
    return _right(heads, positions, causal, window + 1)


def _gives_keys_no_gradient(heads, positions, causal, window):
    return _right((heads[0], jax.lax.stop_gradient(heads[1]), heads[2]), positions, causal, window)


def _gives_a_nan(*arguments):
    return _right(*arguments).at[1, 7].set(jnp.nan)


def _does_not_compile(*_):
    raise RuntimeError("Shared memory size limit exceeded\nand a long dump")


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (_sees_other_documents, "differs from the plain form"),
        (_sees_one_token_more, "differs from the plain form"),
        (_gives_keys_no_gradient, "differs from the plain form"),
        (_gives_a_nan, "differs from the plain form"),
        (_does_not_compile, r"does not run here \(RuntimeError: Shared memory .* exceeded\)"),
    ],
)
def test_a_kernel_that_was_asked_for_and_is_faulty_stops_the_run(faulty, message, monkeypatch):
    monkeypatch.setattr(kernels, "flash", faulty)
    mesh = make_mesh(MeshShape(2, 1, 2), batch_size=2)
    with jax.set_mesh(mesh), pytest.raises(UserError, match=f"flash attention kernel {message}"):
        output_and_gradients("flash", window=4096 if faulty is _sees_one_token_more else 64)


@pytest.mark.parametrize(
    ("second", "chosen", "said"),
    [(_right, "flash", "flash"), (_does_not_compile, "plain", "plain: no kernel passed its check")],
)
def test_auto_passes_over_a_faulty_kernel_and_says_so(second, chosen, said, monkeypatch, caplog):
    monkeypatch.setitem(fused._PREFERRED, "cpu", ("pallas", "flash"))
    monkeypatch.setattr(kernels, "pallas", _sees_other_documents)
    monkeypatch.setattr(kernels, "flash", second)
    assert fused.select("auto", Case(), 1024)[0] == chosen
    assert caplog.records[0].levelname == "WARNING"
    assert caplog.messages[0].startswith("The pallas attention kernel is not used, because it diff")
    assert examine()["attention_kernel"] == said


@pytest.mark.parametrize(
    ("device", "said"),
    [
        (xla.Device("cpu"), "plain"),
        (A100, "cudnn for running text; pallas for packed documents; flash for windows in them"),
        (T4, "plain: no kernel can take a GPU other than NVIDIA's from Ampere on"),
        (V5E, "splash"),
    ],
)
def test_the_doctor_names_the_kernel_that_a_run_would_use(device, said):
    with xla.targeting(device):
        assert examine()["attention_kernel"] == said


@pytest.mark.parametrize("meshed", [False, True], ids=["alone", "on a mesh"])
@pytest.mark.parametrize(
    ("device", "case", "call"),
    [
        (H100, Case(packed=False), "__cudnn$fmhaSoftmaxBackward"),
        (A100, Case(jnp.float16, 128, packed=False, window=64), "__cudnn$fmhaSoftmaxBackward"),
        (H100, Case(), "mha_backward"),
        (RTX_4090, Case(head_width=96, causal=False), "mha_backward"),
        (A100, Case(window=64), "flash_key_gradients"),
        (V5E, Case(), "splash_mha_dkv"),
        (V5E, Case(jnp.float32, 128, causal=False, window=64), "splash_mha_dkv"),
    ],
)
def test_each_choice_lowers_for_its_device(device, case, call, meshed):
    query, keys = (jax.ShapeDtypeStruct((4, 1000, n, case.head_width), case.dtype) for n in (4, 2))

    def total(query, keys, values, positions):
        ctx = Context(positions, causal=case.causal, packed=case.packed)
        kernel = fused.choose("auto", query, keys, ctx, case.window)
        return fused.attend(kernel, query, keys, values, ctx, case.window).sum()

    automatic = (jax.sharding.AxisType.Auto,) * 3
    mesh = jax.sharding.AbstractMesh((2, 2, 2), ("data", "fsdp", "tensor"), automatic)
    spread = jax.sharding.use_abstract_mesh(mesh) if meshed else contextlib.nullcontext()
    with xla.targeting(device), spread:
        positions = jax.ShapeDtypeStruct((4, 1000), jnp.int32)
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(query, keys, keys, positions)
        lowered = traced.lower(lowering_platforms=("cuda" if device.platform == "gpu" else "tpu",))
    assert call in lowered.as_text()
    assert "atomic" not in str(traced.jaxpr)  # Their order, and so the sum's bits, would vary.


def test_a_cpu_skips_later_keys_and_changes_nothing(monkeypatch):
    whole = output_and_gradients("plain", 0, True)
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (8, 2))
    for ours, plain in zip(output_and_gradients("plain", 0, True), whole, strict=True):
        assert_close(ours, plain, 2e-4)
