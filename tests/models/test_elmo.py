import jax
import numpy as np
import pytest

import lm
from lm.data import TokenBatch
from lm.layers import RNN
from lm.models import ELMo
from lm.tasks import BothWays
from support import made_up_prose, resolved

MODEL = ELMo(vocab_size=9, context=8, width=4, layers=1, mixer=RNN(), dropout=0)
POSITIONS = np.array([[0, 1, 2, 3, 4, 0, 1, -1]])
TEXT = np.array([[1, 2, 3, 4, 5, 6, 7, 8, 0]])


@pytest.fixture(scope="module")
def params():
    batch = TokenBatch(TEXT[:, :-1], TEXT[:, 1:], POSITIONS)
    shapes, _ = jax.eval_shape(BothWays(MODEL).init, jax.random.key(0), batch)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


def test_each_direction_sees_its_own_side_of_its_own_document(params):
    @jax.jit
    def logits(text):
        batch = text[:, :-1], text[:, 1:], POSITIONS
        return MODEL.apply({"params": params}, *batch, method=ELMo.logits)

    other = np.where(TEXT == 3, 0, TEXT)
    forward, backward = (
        np.flatnonzero(np.abs(a - b)[0, :7].max(1) > 1e-6).tolist()
        for a, b in zip(jax.device_get(logits(TEXT)), jax.device_get(logits(other)), strict=True)
    )
    # Token 2 is predicted forwards at place 1 and backwards at place 2, and is seen at neither.
    assert (forward, backward) == ([2, 3, 4], [0, 1])


def test_the_output_is_a_weighted_sum_of_the_normalised_layers(params):
    read = jax.jit(lambda: MODEL.apply({"params": params}, TEXT[:, :-1], POSITIONS, method="read"))
    final, _, layers, _ = jax.device_get(read())
    shares = np.exp(params["mix"]) / np.exp(params["mix"]).sum()
    centred = [x - x.mean(-1, keepdims=True) for x in layers]
    normalised = [x / np.sqrt(x.var(-1, keepdims=True) + 1e-5) for x in centred]
    expected = params["mix_scale"] * np.tensordot(shares, normalised, 1)
    assert final.shape == (1, 8, 8)
    np.testing.assert_allclose(final, expected, atol=1e-4)


def test_a_tagger_and_a_classifier_start_from_a_run(tmp_path):
    lines = made_up_prose(40).splitlines()
    files = {
        "elmo": lines,
        "tag": ["".join(f"{word}\t{len(word)}\n" for word in line.split()) for line in lines],
        "classify": [f"{len(line) % 2} ||| {line}" for line in lines],
    }
    tiny = {"model.width": 4, "model.layers": 1, "model.mixer": "Window", "model.dropout": 0.0}
    tiny |= {"data.context": 16, "optimizer.name": "sgd", "tokenizer.kind": "words"}
    run = tmp_path / "run"
    for name, content in files.items():
        (tmp_path / "data.txt").write_text("\n".join(content))
        shared = {"data.train": str(tmp_path / "data.txt"), "train.steps": 1, "train.batch_size": 4}
        if name == "elmo":
            lm.train(lm.load_config(name, shared | tiny), run)
            continue
        config = lm.load_config(name, shared | {"init": str(run)})
        plan = resolved(config, tmp_path / "new").plan
        assert isinstance(plan.task.task.model.body, ELMo)
        assert set(plan.params["body"]) == {"embedding", "forward", "backward", "mix", "mix_scale"}
    assert lm.load(run).kind == "language_model"
