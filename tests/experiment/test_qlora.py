"""A frozen base stays as compact as it came: quantized, or in half precision."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_models import references, weight, write_model

import lm
from lm.data import TokenBatch
from lm.experiment.assembly import abstract_stepper
from lm.layers.weights import unpacked
from lm.models import Decoder, likelihood
from lm.models.quantization import quantized
from lm.saved.loading import open_stored
from lm.saved.weights import write_quantized
from lm.tasks import LoRA, NextToken
from lm.tasks.frozen import forms_of
from lm.tasks.lora import attached, switched_off
from lm.training import Checkpoints
from lm.training.trees import named
from support import made_up_prose

UP = "stack/layer_0/mlp/up/kernel"
SETTINGS = {
    "train.steps": 4,
    "train.batch_size": 4,
    "train.microbatches": 2,
    "train.checkpoint_every": 2,
    "data.context": 8,
    "optimizer.learning_rate": 0.02,
    "lora.rank": 2,
    "mesh.fsdp": 2,
    "mesh.tensor": 2,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("qlora")
    tensors = {
        name: weight(name, [3 * size if size in (8, 24, 32) else size for size in shape]) / 2
        for name, shape in references()["gpt2"]["tensors"].items()
        if ".h.1." not in name
    }
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    base = open_stored(write_model(home / "base", "gpt2", tensors, n_embd=24, n_layer=1))
    write_quantized(base, quantized(base.params, 4), 4, lm.storage.as_path(home / "int4"))
    (home / "prose.txt").write_text(made_up_prose(30))
    return home


def config(home, init, **more):
    files = {"init": str(init), "data.train": str(home / "prose.txt")}
    return lm.load_config("finetune", SETTINGS | files | more)


@pytest.fixture(scope="module")
def run(home):
    lm.train(config(home, home / "int4"), home / "run")
    return home / "run"


@pytest.mark.parametrize("bits", [8, 4])
def test_the_gradient_is_that_of_the_floats_that_the_codes_stand_for(bits, monkeypatch):
    monkeypatch.setitem(likelihood.MOST_LOGITS, "cpu", 40)  # The logits are made in chunks.
    task = LoRA(NextToken(Decoder(20, 4, width=16, layers=1)), ["embedding", UP], 2, 3.0)
    batch = TokenBatch(np.array([[1, 5, 5, 2]]), np.array([[5, 5, 2, 7]]), np.arange(4)[None])
    rng, shapes = np.random.default_rng(0), jax.eval_shape(task.init, jax.random.key(0), batch)[0]
    params = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)
    factors, base = params.pop("lora"), quantized(params, bits)

    @jax.jit
    @jax.value_and_grad
    def measure(factors, base):
        return task.loss(base | {"lora": factors}, None, batch, None)[0]["loss"].total

    found, expected = (jax.tree.leaves(measure(factors, x)) for x in (base, unpacked(base)))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4)


def test_the_backward_pass_keeps_no_unpacked_matrix():
    matrix = quantized({"kernel": np.ones((32, 48), np.float32)}, 4)["kernel"]
    _, backward = jax.vjp(matrix.times, jnp.ones((3, 32)))
    assert max(x.nbytes for x in jax.tree.leaves(backward)) < 32 * 48


def test_the_base_is_stored_once_and_loads_as_its_codes(home, run):
    origin, loaded = named(open_stored(home / "int4").params), named(lm.load(run).model.params)
    for saved in Checkpoints(run).manifests().values():
        assert set(saved["frozen"]["arrays"]) == {f"params/{name}" for name in origin}
    np.testing.assert_array_equal(loaded[f"{UP}/base/codes"], origin[f"{UP}/codes"])
    assert np.any(loaded[f"{UP}/up"]) and loaded["embedding/codes"].dtype == np.uint8
    assert lm.load(run).parameters == lm.load(home / "base").parameters


def test_a_resume_is_exact_and_needs_no_base(home, run, tmp_path):
    last, copy = Checkpoints(run).manifest(4), shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints" / "4")
    (home / "int4").rename(home / "away")
    try:
        files = {"init": str(home / "int4"), "data.train": str(home / "prose.txt")}
        lm.train(lm.load_config("finetune", SETTINGS | files, copy), copy)
    finally:
        (home / "away").rename(home / "int4")
    assert Checkpoints(copy).manifest(4)["arrays"] == last["arrays"]


def test_an_export_scores_as_the_run(home, run, tmp_path):
    lm.export(run, tmp_path / "merged")
    ours, theirs = (lm.evaluate(lm.load(m), home / "prose.txt") for m in (run, tmp_path / "merged"))
    assert ours.nll == pytest.approx(theirs.nll, rel=1e-5)


def test_a_next_stage_keeps_the_codes_and_the_first_adapter(home, run, tmp_path):
    later = {"train.average": 2, "lora.targets": "mlp"}
    lm.train(config(home, run, **later), tmp_path / "next")
    first, second = (named(open_stored(x).params) for x in (run, tmp_path / "next"))
    np.testing.assert_array_equal(second[f"{UP}/base/codes"], first[f"{UP}/base/codes"])
    np.testing.assert_array_equal(second[f"{UP}/up"][:2], first[f"{UP}/up"])
    assert len(second[f"{UP}/up"]) == 4
    # A reference policy is the first stage's model, and not the bare codes.
    factors = Checkpoints(tmp_path / "next").params(4)["lora"]
    reference = switched_off(attached(open_stored(run).params | {"lora": factors}, 1.0))
    assert named(reference).keys() == first.keys()


def test_the_codes_are_split_over_a_mesh(home):
    mesh = jax.sharding.AbstractMesh((1, 2, 2), ("data", "fsdp", "tensor"))
    forms = forms_of(open_stored(home / "int4").params)
    stepper = abstract_stepper(config(home, home / "int4"), 36, 1, mesh, forms)
    codes = named(stepper.abstract_state.params)[f"{UP}/codes"]
    assert codes.sharding.shard_shape(codes.shape) == (96 // 4, *codes.shape[1:])


def test_a_base_in_the_precision_of_the_products_is_held_so_and_changes_nothing(home, tmp_path):
    lm.export(home / "base", tmp_path / "wide")  # The same values, in float32.
    arrays = {}
    for name, init in {"half": home / "base", "full": tmp_path / "wide"}.items():
        lm.train(config(home, init, **{"model.dtype": "bfloat16"}), tmp_path / name)
        arrays[name] = Checkpoints(tmp_path / name).manifest(4)["arrays"]
    assert [x[f"params/{UP}"][1] for x in arrays.values()] == ["bfloat16", "float32"]
    half, whole = (named(open_stored(tmp_path / name).params) for name in arrays)
    for name, x in whole.items():
        np.testing.assert_array_equal(half[name], x, strict=True)
