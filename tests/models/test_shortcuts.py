"""The speedruns' parts: value embeddings, embedding shortcut and logit cap."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from layers import formulas
from layers.harness import WIDTH, assert_close, count, random_params, shapes

import lm
from lm.errors import UserError
from lm.layers import LSTM, Attention, LocalAttention
from lm.layers.weights import unpacked
from lm.models import Decoder, NeuralLM
from lm.models.likelihood import target_logprobs
from lm.models.quantization import Int8, quantized
from lm.training.sharding import AXES, weight_shardings
from support import made_up_prose, resolved

VOCAB, LENGTH, CAP = 20, 6, 1.5
TOKENS, COUNT = np.random.default_rng(0).integers(VOCAB, size=(4, LENGTH)), count(4, LENGTH)
PARTS = {"value_embeddings": True, "embedding_shortcut": True}
MODEL = Decoder(
    VOCAB, LENGTH, WIDTH, 2, Attention(2), mlp=None, positions="none", logit_cap=CAP, **PARTS
)
PARAMS = random_params(MODEL, TOKENS, COUNT)


def by_formula(params, tokens):
    """The log-probabilities `[T, V]` after each token of one document."""
    stack, x = params["stack"], params["embedding"][tokens]
    for index in range(MODEL.layers):
        x = stack["stream_share"][index] * x
        x = x + stack["embedding_share"][index] * params["embedding"][tokens]
        own = stack[f"layer_{index}"]["mixer"]
        unit = formulas.norm("rms", stack[f"layer_{index}"]["mixer_norm"], x)
        q, k, v = (formulas.linear(own[part], unit) for part in ("query", "key", "value"))
        v = v + 10 * own["embedding"][tokens]
        heads = []
        for q_h, k_h, v_h in zip(*(np.split(a, 2, 1) for a in (q, k, v)), strict=True):
            weights = np.tril(np.exp(q_h @ k_h.T / np.sqrt(WIDTH / 2)))
            heads.append(weights / weights.sum(1, keepdims=True) @ v_h)
        x = x + formulas.linear(own["out"], np.concatenate(heads, 1))
    logits = formulas.norm("rms", params["final_norm"], x) @ params["embedding"].T
    logits = CAP * np.tanh(logits / CAP)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("bits", [32, 8])
def test_scoring_and_decoding_equal_the_formula(bits):
    params = PARAMS if bits == 32 else quantized(PARAMS, bits)
    assert isinstance(params["stack"]["layer_1"]["mixer"]["embedding"], Int8) == (bits == 8)
    plain = jax.device_get(jax.jit(unpacked)(params))
    expected = np.stack([by_formula(plain, row) for row in TOKENS])
    model, mask = NeuralLM(MODEL, params).for_steps(4), np.ones(TOKENS.shape, bool)
    chosen = np.take_along_axis(expected[:, :-1], TOKENS[:, 1:, None], 2)[..., 0]
    assert_close(jax.jit(NeuralLM.score)(model, TOKENS, mask), chosen, 1e-4)
    state = model.empty(4, LENGTH)
    for index in range(LENGTH):
        logprobs, state = model.step(state, TOKENS[:, index])
        assert_close(logprobs, expected[:, index], 1e-4)


def test_scan_remat_and_a_mesh_change_no_gradient():
    def gradient(model, params):
        def loss(params):
            logits, _ = model.apply({"params": params}, TOKENS, COUNT, train=True)
            return -target_logprobs(logits, TOKENS[::-1]).mean()

        return jax.device_get(jax.jit(jax.grad(loss))(params))

    expected = gradient(MODEL, PARAMS)
    assert np.abs(expected["stack"]["layer_1"]["mixer"]["embedding"]).max() > 1e-4
    jax.tree.map(assert_close, gradient(MODEL.clone(remat=True), PARAMS), expected)
    mesh = Mesh(np.reshape(jax.devices(), (1, 2, 2)), AXES)
    with jax.set_mesh(mesh):
        split = jax.device_put(PARAMS, weight_shardings(PARAMS, mesh))
        jax.tree.map(assert_close, gradient(MODEL.clone(scan=True, remat=True), split), expected)


def test_in_a_hybrid_they_reach_attention_alone_and_keep_the_precision():
    mixers = {"lstm": LSTM(), "local": LocalAttention(kv_heads=2), "full": Attention(kv_heads=2)}
    model = MODEL.clone(mixer=mixers, pattern="lstm,local,full", layers=3, dtype="bfloat16")
    params = shapes(model, TOKENS, COUNT)
    layers = [params["stack"][f"layer_{index}"]["mixer"] for index in range(3)]
    assert ["embedding" in layer for layer in layers] == [False, True, True]
    assert layers[2]["embedding"].shape == (VOCAB, WIDTH // 2)
    read = jax.eval_shape(lambda p: model.bind({"params": p}).read(TOKENS, COUNT), params)
    assert {x.dtype.name for x in read.layers} == {"bfloat16"}
    with pytest.raises(UserError, match="logit_cap must be 0 or more"):
        shapes(MODEL.clone(logit_cap=-1.0), TOKENS, COUNT)


def test_value_embeddings_do_not_shorten_a_run_of_given_flops(tmp_path):
    (tmp_path / "book.txt").write_text(made_up_prose(400))
    keys = {"data.train": str(tmp_path / "book.txt"), "tokenizer.kind": "bytes"}
    keys |= {"train.max_flops": 2e10, "model.layers": 1}
    configs = (
        lm.load_config("text:fast", keys | {"model.value_embeddings": x}) for x in (True, False)
    )
    with_them, without = (resolved(c, tmp_path / "run").config.train.steps for c in configs)
    assert 1 < with_them == without < 40
