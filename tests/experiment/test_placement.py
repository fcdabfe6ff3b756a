"""`--dtype` and `--mesh`: for every kind of network, from everything that stores one."""

import json
import re
import shlex
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_models import references, weight, weights, write_model

import lm
from lm import xla
from lm.errors import UserError
from lm.inference import put_rows, take_rows
from lm.saved.loading import open_stored
from lm.saved.placement import Placement, mesh_shape
from lm.training import Checkpoints, MeshShape, checkpoints, manifest
from lm.training.trees import named
from pages import Page
from support import ROOT, call_lm, made_up_prose, run_lm, train_flags

H100 = xla.Device("gpu", "NVIDIA H100 80GB HBM3", "9.0")
V5E = xla.Device("tpu", "TPU v5 lite")
MIXED = "fsdp=2,tensor=2"
FIGURES = [
    *(f"eval --model={m} --data=another.txt" for m in ("lora", "int4", "mixture", "masked")),
    "eval --model=mixers --trust_code --data=another.txt",
    "predict --model=classifier --input=new.csv",
    "predict --model=tagger --input=test.conllu",
    "embed --model=elmo --input=another.txt",
    "eval --model=translator --data=test.de --targets=test.en --beams=2 --max_tokens=4",
    "attention --model=exported --text=king",
    "choose --model=llama --input=choices.jsonl --long_prompt=cut",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("artefacts")
    shutil.unpack_archive(max((ROOT / "tests/frozen/artefacts").glob("*.tar.xz")), home)
    (home / "prose.txt").write_text(made_up_prose(80))
    (home / "prompts.txt").write_text("the king\nthe\nthe bad dog sees\n")
    question = {"context": "the king", "choices": [" sees the dog", " dog sees", " the"]}
    (home / "choices.jsonl").write_text(json.dumps(question))
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture
def programs(tmp_path):
    """Gives the text of the programs that have been lowered since the test began."""
    jax.config.update("jax_dump_ir_to", str(tmp_path / "programs"))
    yield lambda: "".join(file.read_text() for file in (tmp_path / "programs").glob("*.mlir"))
    jax.config.update("jax_dump_ir_to", "")


@pytest.fixture
def as_on(request):
    """Each test's device has a name of its own, so that its programs are traced anew."""
    return lambda device: xla.targeting(device._replace(kind=request.node.name))


def products(text):
    """The type of each product's left side, and whether it asks for full precision."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*", text)
    return {(re.search(r": \(tensor<(?:\d+x)*(\w+)>", x)[1], "HIGHEST" in x) for x in lines}


def ask(command):
    """What it prints, as its words and its numbers."""
    printed = call_lm(*shlex.split(command), "--json").stdout
    printed = re.sub(r'"seconds": [^,}]*', "", printed)
    number = r"-?\d+\.\d+(?:e-?\d+)?"
    return re.sub(number, "", printed), [float(x) for x in re.findall(number, printed)]


def assert_alike(found, expected):
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("command", FIGURES, ids=lambda command: command[:24])
def test_every_kind_gives_the_cpus_figures_on_a_mesh_of_gpus(command, as_on, programs):
    with as_on(H100):
        found = ask(f"{command} --mesh={MIXED}")
    assert products(programs()) == {("f32", True)}
    assert "num_partitions = 4" in programs()
    assert_alike(found, ask(command))


@pytest.mark.parametrize("mesh", ["data=4", "fsdp=4", "tensor=4", "tensor=2"])
def test_a_mesh_changes_no_score_and_no_text(mesh):
    generate = "generate --model=llama --max_tokens=12 --long_prompt=cut"
    for command in (
        "eval --model=llama --data=another.txt",
        f"{generate} --input=prompts.txt --batch_size=3",
        f"{generate} --prompt=the --beams=3" if "2" in mesh else f"{generate} --prompt=the",
    ):
        assert_alike(ask(f"{command} --mesh={mesh}"), ask(command))


@pytest.mark.parametrize("model", ["llama", "lora", "exported", "int8", "int4"])
def test_each_device_holds_its_share_of_every_matrix(model):
    params = lm.load(model, mesh={"fsdp": 2, "tensor": 2}).model.params
    matrices = [x for name, x in named(params["stack"]).items() if x.ndim > 1]
    assert matrices
    assert all(4 * x.addressable_shards[0].data.size == x.size for x in matrices)


def test_rows_are_split_over_the_data_axis():
    model = lm.load("llama", mesh=MeshShape(data=4)).model
    _, state = model.start(np.ones((8, 4), np.int32), np.ones((8, 4), bool), 8)
    assert state.mixers[0].keys.addressable_shards[0].data.shape[0] == 2
    tokens = np.ones((8, 1), np.int32)
    first, _ = model.extend(model.empty(8, 8), tokens, tokens > 0)
    again = put_rows(state, np.arange(2), take_rows(model.empty(8, 8), np.arange(2)))
    np.testing.assert_allclose(model.step(again, tokens[:, 0])[0][:2], first[:2], atol=1e-5)


def test_a_command_makes_the_virtual_devices_that_it_needs():
    command = ["eval", "--model=exported", "--data=another.txt", "--json"]
    found = json.loads(run_lm(*command, "--mesh=tensor=2").stdout)
    assert found["nll"] == pytest.approx(json.loads(call_lm(*command).stdout)["nll"], rel=1e-5)


@pytest.mark.parametrize(
    ("device", "command", "expected"),
    [
        (H100, "generate --model=llama", {("bf16", False)}),
        (V5E, "generate --model=mixture --beams=2", {("bf16", False)}),
        (H100, "generate --model=llama --dtype=float32", {("f32", True)}),
        (V5E, "score --model=llama --input=prompts.txt", {("f32", True)}),
        (H100, "score --model=llama --input=prompts.txt --dtype=bfloat16", {("bf16", False)}),
        (xla.Device("cpu"), "generate --model=llama", {("f32", False)}),
    ],
)
def test_only_generation_on_an_accelerator_is_inexact(device, command, expected, as_on, programs):
    with as_on(device):
        ask(command + " --max_tokens=3" * command.startswith("generate"))
    assert products(programs()) == expected


def test_a_run_is_scored_in_float32_whatever_it_was_trained_in(tmp_path):
    record = json.loads((shutil.copytree("llama", tmp_path / "run") / "config.json").read_text())
    record["config"]["model"]["dtype"] = "bfloat16"
    (tmp_path / "run/config.json").write_text(json.dumps(record))
    exact = lm.evaluate(lm.load("llama"), "another.txt").nll
    assert lm.evaluate(lm.load(tmp_path / "run"), "another.txt").nll == exact
    rounded = lm.evaluate(lm.load("llama", dtype="bfloat16"), "another.txt").nll
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_weights_stay_narrow_on_an_accelerator_and_lose_nothing(dtype, tmp_path):
    write_model(tmp_path, "llama", {name: x.astype(dtype) for name, x in weights("llama").items()})

    def types(model):
        return {(x.ndim, x.dtype) for x in jax.tree.leaves(model.model.params)}

    wide, float32 = lm.load(tmp_path), np.dtype("float32")
    [expected] = lm.score(wide, ["the owl sees"])
    with xla.targeting(H100):
        narrow = lm.load(tmp_path)
        [found] = lm.score(narrow, ["the owl sees"])
        assert types(lm.load(tmp_path, dtype="float32")) == types(wide)
    assert types(wide) == {(1, float32), (2, float32)}
    assert types(narrow) == {(1, float32), (2, np.dtype(dtype))}
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)


def test_an_index_serves_its_model_in_any_precision(tmp_path):
    index = f"search --index={tmp_path / 'index'}"
    ask(f"{index} --model=llama --corpus=prompts.txt --dtype=bfloat16")
    assert '"the king"' in ask(f"{index} --query='the king' --top=1")[0].partition("hits")[2]


def wide_folder(folder, width=384, layers=4):
    shapes = {
        name.replace(".h.0.", f".h.{layer}."): [
            size * width // 8 if size in (8, 24, 32) else size for size in shape
        ]
        for name, shape in references()["gpt2"]["tensors"].items()
        for layer in range(layers)
        if ".h.1." not in name
    }
    tensors = {name: weight(name, shape) for name, shape in shapes.items()}
    return write_model(folder, "gpt2", tensors, n_embd=width, n_layer=layers)


def wide_run(folder, count):
    """A run with `count` checkpoints of many matrices, each with adapters."""
    record = json.loads((shutil.copytree("lora", folder) / "config.json").read_text())
    record["config"]["train"]["average"] = count
    (folder / "config.json").write_text(json.dumps(record))
    shutil.rmtree(folder / "checkpoints")
    store, rng = Checkpoints(folder), np.random.default_rng(0)

    def random(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    for step in range(count):
        layers = {f"layer_{i}": {"kernel": random(512, 512)} for i in range(24)}
        factors = {n: {"kernel": {"down": random(512, 2), "up": random(2, 512)}} for n in layers}
        store.save(step, {"params": layers | {"lora": factors}}, lambda: None, valid_loss=None)
    store.wait()
    return folder


@pytest.mark.parametrize("make", [wide_folder, lambda folder: wide_run(folder, 2)])
def test_the_host_never_holds_the_whole_model(make, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "HOST_BYTES", 1 << 20)
    monkeypatch.setattr(manifest, "_HASHED_BYTES", 1 << 20)
    stored = open_stored(make(tmp_path / "model"))
    lm.load("lora", mesh=MIXED)  # Imports what is needed.
    tracemalloc.start()
    placed = Placement.of("bfloat16", MIXED).put(stored.params)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = 4 * stored.parameters
    # A CPU device may take NumPy's block over, and so what is still held counts the devices' half.
    assert size > 24e6 and peak - held < size / 3 and held < 0.7 * size
    name, x = max(named(placed).items(), key=lambda item: item[1].size)
    np.testing.assert_array_equal(x, np.asarray(named(stored.params)[name], jnp.bfloat16))


def test_unread_weights_are_averaged_adapted_and_verified(tmp_path, monkeypatch):
    folder = wide_run(tmp_path / "run", 2)
    expected = named(open_stored(folder).params)
    assert all(isinstance(x, np.ndarray) for x in expected.values())
    monkeypatch.setattr(checkpoints, "HOST_BYTES", 1 << 22)
    params = open_stored(folder).params
    np.testing.assert_array_equal(params["layer_3"]["kernel"][:9], expected["layer_3/kernel"][:9])

    true = checkpoints.checksums
    monkeypatch.setattr(checkpoints, "checksums", lambda x: {k: v + 1 for k, v in true(x).items()})
    with pytest.raises(UserError, match=r"changed while it was read.*checksum"):
        np.asarray(params["layer_9"]["kernel"])
    with pytest.raises(UserError, match=r"Every checkpoint.*is damaged"):
        _ = open_stored(folder).params


def test_unread_weights_can_be_trained_on_and_exported(tmp_path, monkeypatch):
    expected = lm.evaluate(lm.load("lora"), "another.txt", split="lines").nll
    monkeypatch.setattr(checkpoints, "HOST_BYTES", 1 << 12)
    assert isinstance(open_stored("lora").params["embedding"], checkpoints.LazyArray)
    lm.export("lora", tmp_path / "exported")
    settings = {"init": "lora", "data.train": "book.txt", "optimizer.learning_rate": 1e-12}
    settings |= {"train.steps": 1, "train.batch_size": 4}
    lm.train(lm.load_config("finetune", settings), tmp_path / "tuned")
    for model in ("lora", tmp_path / "exported", tmp_path / "tuned"):
        found = lm.evaluate(lm.load(model), "another.txt", split="lines").nll
        assert found == pytest.approx(expected, rel=1e-4)


def test_a_sharded_run_gets_its_closing_figures_and_its_report(tmp_path, monkeypatch):
    run = tmp_path / "run"
    keys = {"train__steps": 2, "data__valid": "prompts.txt", "data__context": 256}
    flags = train_flags(run, "prose.txt", mesh__fsdp=2, **keys)
    closing = json.loads(call_lm("train", *flags, "--json").stdout)
    assert closing["sample"]
    assert closing["perplexity"] == pytest.approx(
        lm.evaluate(lm.load(run), "prompts.txt").perplexity, rel=1e-4
    )
    monkeypatch.setattr("lm.problem.panels.MAPPED_WORDS", 2)  # Too few for t-SNE's wait.
    shown = Page(tmp_path / "page.html", [run])
    assert {"Samples", "Surprisal", "Attention, layer 0"} <= set(shown.titles)
    monkeypatch.setattr("lm.experiment.reports.inspection._device_bytes", lambda: 1000)
    [note] = Page(tmp_path / "small.html", [run]).texts("note")
    assert "larger machine" in note


def test_a_mesh_is_text_a_mapping_or_a_shape():
    shape = MeshShape(fsdp=2, tensor=2)
    for mesh in (MIXED, "tensor=2 fsdp=2", {"fsdp": 2, "tensor": 2}, shape):
        assert mesh_shape(mesh) == shape
    assert mesh_shape("tensor=-1") == MeshShape(1, 1, -1)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--mesh=4", "is no mesh"),
        ("--mesh=fsdp=0", "is no mesh"),
        ("--mesh=fsdp=2,fsdp=2", "each axis once"),
        ("--mesh=fsdp=-1,tensor=-1", "-1 on one axis"),
        ("--mesh=tensr=2", "tensor"),
        ("--mesh=fsdp=3", "does not fit the 4 device"),
        ("--dtype=int8", "bfloat16"),
    ],
)
def test_a_bad_mesh_or_dtype_is_refused(flag, message):
    assert message in call_lm("generate", "--model=llama", flag, status=2).stderr
    with pytest.raises(UserError, match=message):
        lm.load("llama", **dict([flag[2:].split("=", 1)]))
