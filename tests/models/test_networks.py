"""Whole decoders and encoders: laws, weights, dropout, precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree
from layers import formulas
from layers.harness import WIDTH, assert_close, count, layout, normal, random_params, shapes

from lm.errors import UserError
from lm.layers import (
    LSTM,
    MLP,
    RNN,
    Attention,
    Bidirectional,
    Block,
    Context,
    Convolution,
    Downsample,
    LocalAttention,
    Stack,
    StridedAttention,
    TopKBlockAttention,
    Window,
)
from lm.models import Decoder, Encoder
from lm.models.likelihood import target_logprobs

VOCAB, LENGTH = 11, 12
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(4, LENGTH))
COUNT = count(4, LENGTH)
CAUSAL = {
    "attention": Attention(kv_heads=2, query_key_norm=True),
    "local": LocalAttention(window=3),
    "strided": StridedAttention(stride=3),
    "top_k": TopKBlockAttention(block=4, top_k=2),  # Takes every block: rounding flips no choice.
    "rnn": RNN(),
    "lstm": LSTM(hidden=8),
    "convolution": Convolution(2),
    "window": Window(2),
}


def network(kind=Decoder, layers=1, **settings):
    return kind(VOCAB, LENGTH, WIDTH, layers, **settings)


def hybrid(kind, mixers, **settings):
    return network(kind, len(mixers), mixer=mixers, pattern=",".join(mixers), **settings)


def bound(model):
    """`model` as a compiled function on random weights."""
    variables = {"params": random_params(model, TOKENS, COUNT)}
    apply = jax.jit(model.apply)
    return lambda *inputs: jax.tree.map(np.asarray, apply(variables, *inputs))


def laid_out(tokens, positions, ours):
    """`tokens` at `positions` where `ours`, and other tokens elsewhere."""
    return np.where(ours, tokens[positions], TOKENS[::-1])


HYBRID = hybrid(Decoder, {n: CAUSAL[n] for n in ("lstm", "attention", "local", "convolution")})


@pytest.fixture(scope="module")
def read():
    return bound(HYBRID)


def test_a_later_token_never_changes_an_earlier_prediction(read):
    logits = read(TOKENS, COUNT)[0]
    for index in range(LENGTH):
        changed = read(np.where(index == COUNT, (TOKENS + 1) % VOCAB, TOKENS), COUNT)[0]
        np.testing.assert_array_equal(changed[:, :index], logits[:, :index])
        assert np.abs(changed - logits)[:, index].max() > 0.01


def test_padding_and_earlier_documents_change_nothing(read):
    rows = "...aaaaaaaaa", "aaaa...aaaaa", "aaaaaaa.....", "bbb.bbaa.aaa"
    positions, ours = layout(*rows), np.array([list(row) for row in rows]) == "a"
    logits = read(laid_out(TOKENS[0], positions, ours), positions)[0]
    assert_close(logits[ours], read(TOKENS, COUNT)[0][0][positions[ours]])


def test_chunks_equal_one_pass_even_if_rows_are_gathered_between_them(read):
    positions = layout("aaaaaaaaaaaa", "aa.....aabbb", "aaaabbbbbbbb", "..aaabcc.ccc")
    whole = read(TOKENS, positions)[0]
    state, rows = HYBRID.init_state(4, LENGTH), np.arange(4)
    for start in range(0, LENGTH, 4):
        part = rows, slice(start, start + 4)
        logits, state = read(TOKENS[part], positions[part], state)
        real = positions[part] >= 0
        assert_close(logits[real], whole[part][real])
        rows, state = jax.tree.map(lambda leaf: leaf[[1, 2, 3, 0]], (rows, state))


def test_padding_changes_nothing_in_a_pyramidal_encoder():
    mixers = {
        "both": Bidirectional(LSTM(4)),
        "centred": Convolution(3),
        "local": CAUSAL["local"],
        "down": Downsample(2),
        "attention": Attention(),
    }
    read = bound(hybrid(Encoder, mixers, positions="buckets", mlp=None))
    positions = layout("aaaaaaaaa...", "...aaaaaaaaa", "aaa...aaaaaa", ".aa.aaaaa.aa")
    vectors, shorter = read(laid_out(TOKENS[0], positions, positions >= 0), positions)
    np.testing.assert_array_equal(shorter, layout(*["aaaaa."] * 4))
    assert_close(vectors[1:, :5], np.stack([vectors[0, :5]] * 3))

    changed = read(np.where(COUNT == 8, (TOKENS + 1) % VOCAB, TOKENS), positions)[0]
    assert np.abs(changed - read(TOKENS, positions)[0])[0, 0].max() > 1e-3  # It does look ahead.


@pytest.mark.parametrize("tied", [True, False])
def test_logits_equal_the_formula(tied):
    model = network(mixer=LSTM(), mlp=None, tied=tied, output_bias=True)
    params = random_params(model, TOKENS, COUNT)
    assert ("unembedding" not in params) == tied
    layer, x = params["stack"]["layer_0"], params["embedding"][TOKENS[0]]
    x = x + formulas.lstm(layer["mixer"], formulas.norm("rms", layer["mixer_norm"], x))
    output = params["embedding"].T if tied else params["unembedding"]["kernel"]
    expected = formulas.norm("rms", params["final_norm"], x) @ output + params["output_bias"]
    assert_close(jax.jit(model.apply)({"params": params}, TOKENS, COUNT)[0][0], expected)


def names(params):
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path in paths}


def test_parameter_names_are_the_checkpoint_format():
    block = ["mixer_norm/scale", "mlp_norm/scale", "mlp/up/kernel", "mlp/out/kernel"]
    block += [f"mixer/{name}/kernel" for name in ("query", "key", "value", "out")]
    expected = {f"stack/layer_{index}/{name}" for index in range(2) for name in block}
    found = names(shapes(network(layers=2), TOKENS, COUNT))
    assert found == expected | {"embedding", "final_norm/scale"}


def test_a_pattern_repeats_in_its_own_order():
    model = network(layers=5, mixer={"a": Window(), "z": RNN()}, pattern="z, z,a")
    stack = shapes(model, TOKENS, COUNT)["stack"]
    assert ["recurrent" in layer["mixer"] for layer in stack.values()] == [1, 1, 0, 1, 1]


class Pair(nn.Module):
    """A user's mixer with templates inside a container."""

    parts: tuple

    def init_state(self, batch, width, capacity, dtype):
        return ()

    def __call__(self, x, state, ctx):
        return self.parts[1](self.parts[0](x)), state


def test_one_template_used_everywhere_shares_no_weights():
    linear = nn.Dense(WIDTH, use_bias=False)
    model = network(
        Encoder, 2, mixer=Bidirectional(Pair((linear, linear))), mlp=linear, norm="none"
    )
    params = jax.jit(model.init)(jax.random.key(0), TOKENS, COUNT)["params"]["stack"]
    kernels = [np.asarray(w) for w in jax.tree.leaves(params) if w.shape == (WIDTH, WIDTH)]
    assert len({w.tobytes() for w in kernels}) == len(kernels) == 2 * (2 * 2 + 1)


def test_a_repeated_block_shares_no_weights():
    stack = Stack((Block(Window(), MLP()),) * 3)
    inputs = normal(4, LENGTH, WIDTH), stack.init_state(4, WIDTH, 0, "float32"), Context(COUNT)
    params = shapes(stack, *inputs)
    assert list(params) == ["layer_0", "layer_1", "layer_2"]
    assert all({"mixer", "mlp"} <= set(layer) for layer in params.values())


def loss_and_gradient(model, params, train=False):
    positions = layout("aaaaaaaaaaaa", "aaaaabbbbb..", "..aaaaaaaaaa", "." * LENGTH)

    def loss(params):
        rngs = {"dropout": jax.random.key(0)}
        logits, _ = model.apply({"params": params}, TOKENS, positions, train=train, rngs=rngs)
        assert logits.dtype == jnp.float32
        return -target_logprobs(logits, TOKENS[::-1]).mean(where=positions >= 0)

    return jax.tree.map(np.asarray, jax.jit(jax.value_and_grad(loss))(params))


def test_rematerialisation_changes_nothing_with_dropout_on():
    mixers = {"rnn": RNN(weight_dropout=0.3), "attention": Attention()}
    plain, remat = (
        hybrid(Decoder, mixers, positions="buckets", dropout=0.3, mlp=None, remat=remat)
        for remat in (False, True)
    )
    params = random_params(plain, TOKENS, COUNT)
    assert names(shapes(remat, TOKENS, COUNT)) == names(params)
    jax.tree.map(assert_close, *(loss_and_gradient(m, params, train=True) for m in (remat, plain)))
    for model in (plain, remat):
        program = jax.make_jaxpr(model.apply)({"params": params}, TOKENS, COUNT)
        recomputed = [step for step in program.eqns if "prevent_cse" in step.params]
        assert len(recomputed) == 2 * model.remat


@pytest.mark.parametrize("remat", [False, True])
def test_scanned_layers_compute_what_unrolled_ones_do(remat):
    plain, scanned = (
        network(layers=3, positions="buckets", mlp=None, remat=remat, scan=scan)
        for scan in (False, True)
    )
    params = random_params(plain, TOKENS, COUNT)
    assert names(shapes(scanned, TOKENS, COUNT)) == names(params)
    results = (loss_and_gradient(model, params, train=True) for model in (scanned, plain))
    jax.tree.map(assert_close, *results)
    program = jax.make_jaxpr(lambda: scanned.apply({"params": params}, TOKENS, COUNT, train=True))()
    assert [step.params["length"] for step in program.eqns if step.primitive.name == "scan"] == [3]


def test_scanned_layers_in_bfloat16_round_no_more_than_unrolled_ones():
    plain = network(layers=2, dtype="bfloat16")
    params = random_params(plain, TOKENS, COUNT)
    models = plain.clone(scan=True), plain, plain.clone(dtype="float32")
    *rounded, exact = (ravel_pytree(loss_and_gradient(m, params, train=True))[0] for m in models)
    scanned, unrolled = (np.linalg.norm(x - exact) for x in rounded)
    assert 0 < scanned < 1.5 * unrolled


def test_scanned_layers_keep_their_own_states_and_dropout_masks():
    def read(model):
        keys = {"dropout": jax.random.key(0)}
        return jax.jit(
            lambda: model.apply(variables, TOKENS, COUNT, train=True, rngs=keys, method="read")
        )()

    model = network(layers=2, mixer=RNN(), mlp=None, residual=False)
    variables = {"params": random_params(model, TOKENS, COUNT)}
    jax.tree.map(assert_close, read(model.clone(scan=True)), read(model))
    first, second = (x == 0 for x in read(model.clone(scan=True, dropout=0.5)).layers[1:])
    assert (first != second).mean() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(UserError, match="all alike"):
        HYBRID.clone(scan=True).init_state(1)


def test_half_precision_tracks_float32_with_every_mixer():
    model = hybrid(Decoder, CAUSAL, mlp=None, dtype="float32")
    params = jax.tree.map(lambda w: 0.5 * w, random_params(model, TOKENS, COUNT))
    loss, gradient = loss_and_gradient(model, params)
    for dtype, tolerance in (("bfloat16", 0.1), ("float16", 0.015)):
        rough_loss, rough = loss_and_gradient(model.clone(dtype=dtype), params)
        assert 0 < abs(rough_loss - loss) < tolerance / 10
        for a, b in zip(jax.tree.leaves(rough), jax.tree.leaves(gradient), strict=True):
            assert a.dtype == np.float32
            assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "shaw", "buckets"])
def test_no_layer_widens_half_precision(positions):
    mixers = CAUSAL | {"both": Bidirectional(), "down": Downsample()}
    model = hybrid(Encoder, mixers, positions=positions, norm="none", dtype="bfloat16")
    (vectors, _), _ = jax.eval_shape(model.init_with_output, jax.random.key(0), TOKENS, COUNT)
    assert vectors.dtype == jnp.bfloat16


def test_target_logprobs_and_its_gradient_equal_the_formula():
    logits, weights = 50 * normal(4, LENGTH, VOCAB), normal(4, LENGTH, seed=1)
    logits[..., 0], targets = -np.inf, np.maximum(TOKENS, 1)

    @jax.jit
    def both(logits):
        values, backward = jax.vjp(lambda z: target_logprobs(z, targets), logits)
        return values, *backward(weights)

    odds = np.exp(logits.astype(float))
    softmax, is_target = odds / odds.sum(-1, keepdims=True), np.eye(VOCAB)[targets]
    values, gradient = both(logits)
    assert_close(values, np.log((softmax * is_target).sum(-1)))
    assert_close(gradient, (is_target - softmax) * weights[..., None], 1e-4)
