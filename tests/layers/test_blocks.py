"""Norms, MLPs, blocks, windows and downsampling against their formulas."""

import jax
import numpy as np
import pytest
from layers import formulas
from layers.harness import WIDTH, assert_close, bare, layout, normal, random_params, run_stack

from lm.layers import (
    LSTM,
    MLP,
    RNN,
    Bidirectional,
    Block,
    Context,
    Convolution,
    Downsample,
    Stack,
    Window,
)
from lm.layers.pointwise import ACTIVATIONS

POSITIONS = layout("aaaaaaaaaaa", "...aaaaaaaa", "aaa..aaaa..", "aaabcc.ccdd", "...........")
REAL = POSITIONS >= 0
X = normal(*POSITIONS.shape, WIDTH)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp(activation, gated):
    mlp = MLP(1.5, activation, gated, bias=gated)
    params = random_params(mlp, X)
    assert params["up"]["kernel"].shape == (WIDTH, 24)
    assert_close(jax.jit(mlp.apply)({"params": params}, X), formulas.mlp(mlp, params, X))


@pytest.mark.parametrize(
    ("norm", "bias", "post_norm", "residual"),
    [
        ("layer", True, False, True),
        ("layer", False, True, True),
        ("rms", False, False, False),
        ("rms", False, True, True),
        ("none", False, False, True),
    ],
)
def test_block(norm, bias, post_norm, residual):
    mlp, inputs = MLP(), X * 0.01 + 0.02  # Small and off centre, so epsilon and the mean matter.
    settings = {"norm_bias": bias, "post_norm": post_norm, "residual": residual}
    block = Block(Window(size=1, hidden=5), mlp, norm, **settings)
    y, params = run_stack(Stack([block]), inputs, POSITIONS)
    params = params["layer_0"]
    assert ("bias" in params.get("mlp_norm", {})) == bias

    def mix(x):
        hidden = np.tanh(formulas.linear(params["mixer"]["hidden"], x))
        return formulas.linear(params["out"], hidden)

    x = inputs[REAL].astype(float)
    for name, layer in (("mixer", mix), ("mlp", lambda x: formulas.mlp(mlp, params["mlp"], x))):
        weights = params.get(f"{name}_norm")
        x = residual * x + layer(x if post_norm else formulas.norm(norm, weights, x))
        x = formulas.norm(norm, weights, x) if post_norm else x
    assert_close(y[REAL], x)


@pytest.mark.parametrize(
    ("mixer", "causal", "offsets"),
    [
        (Convolution(3, dilation=2), True, [-4, -2, 0]),
        (Convolution(3, dilation=2, gated=False), False, [-2, 0, 2]),
        (Convolution(4), False, [-1, 0, 1, 2]),
        (Window(3), True, [-2, -1, 0]),
    ],
    ids=["causal", "centred", "centred and even", "window"],
)
def test_windows_hold_the_documents_own_neighbours(mixer, causal, offsets):
    y, params = run_stack(bare(mixer), X, POSITIONS, causal)

    def formula(document):
        window = formulas.window(document, offsets)
        out = {name: formulas.linear(p, window) for name, p in params["layer_0"]["mixer"].items()}
        if isinstance(mixer, Window):
            return np.tanh(out["hidden"])
        return out["filter"] * formulas.sigmoid(out["gate"]) if mixer.gated else out["filter"]

    assert_close(y[REAL], formulas.by_document(formula, X, POSITIONS))


@pytest.mark.parametrize(("kind", "cell"), [(RNN, formulas.elman), (LSTM, formulas.lstm)])
def test_bidirectional_reads_each_document_from_both_ends(kind, cell):
    y, params = run_stack(bare(Bidirectional(kind(WIDTH // 2))), X, POSITIONS, causal=False)
    params = params["layer_0"]["mixer"]

    def formula(x):
        return np.hstack([cell(params["forward"], x), cell(params["backward"], x[::-1])[::-1]])

    assert_close(y[REAL], formulas.by_document(formula, X, POSITIONS))


def downsample(stage):
    y, ctx = jax.jit(stage.apply)({}, X, Context(POSITIONS, causal=False))
    return np.asarray(y), np.asarray(ctx.positions)


def test_downsampling_averages_within_documents():
    y, positions = downsample(Downsample(3, documents=4))

    def formula(x):
        return np.array([x[i : i + 3].mean(0) for i in range(0, len(x), 3)])

    np.testing.assert_array_equal(
        positions, layout("aaaa..", "aaa...", "aaa...", "abccd.", "." * 6)
    )
    assert_close(y[positions >= 0], formulas.by_document(formula, X, POSITIONS))


def test_a_row_with_too_many_documents_is_nan_and_not_cut_short():
    y, _ = downsample(Downsample(3))
    assert np.isnan(y).any((1, 2)).tolist() == [False, False, False, True, False]
