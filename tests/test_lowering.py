"""Training steps, traced and lowered for accelerators that this machine need not have."""

import copy
import dataclasses
import inspect
import json
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
import tiny_models
from jax.extend.mlir import ir

import lm
import made_up
from lm import layers, xla
from lm.config import build
from lm.data import TokenBatch
from lm.errors import UserError
from lm.experiment.assembly import abstract_stepper
from lm.experiment.configs import builtin_configs, config_module
from lm.models import Decoder
from lm.saved.stored import is_neural
from lm.tasks import Distil, NextToken
from lm.tasks.lora import LoRA
from lm.training import MeshShape, Options, make_optimizer
from lm.training.loop import batch_shapes
from lm.training.sharding import make_mesh
from lm.training.step import Stepper
from support import resolved

DEVICES = {
    "cuda": xla.Device("gpu", "NVIDIA H100 80GB HBM3", "9.0"),
    "tpu": xla.Device("tpu", "TPU v5 lite"),
}
LARGE = 2**20  # Multiplications in one product.

# Made-up training files, by problem. Any other reads plain text.
FILES = {
    "Classification": {"train": "reviews.csv"},
    "Contrast": {"train": "pairs.csv"},
    "MultiLabelling": {"train": "tags.csv"},
    "Regression": {"train": "stars.csv"},
    "Parsing": {"train": "train.conllu"},
    "SpanExtraction": {"train": "qa.jsonl"},
    "Summarization": {"train": "pairs.tsv"},
    "Tagging": {"train": "train.conllu"},
    "Translation": {"train": "pairs.tsv"},
}
# For the models that these start from.
STAND_INS = {"wnut17": "roberta_masked", "sst3": "bert", "parse": "bert", "summarize": "flan"}


class Operation(NamedTuple):
    name: str
    operands: list[tuple[str, tuple[int, ...]]]  # The type and shape of each.
    result: tuple[int, ...]
    attributes: str
    place: str


def lowered(stepper, platform):
    """The operations of a step that matter here. Call it under `xla.targeting`."""
    with jax.set_mesh(stepper.mesh):
        module = stepper.traced(stepper.batch).lower(lowering_platforms=(platform,)).compiler_ir()
    found = []

    def visit(op):
        name = op.name.removeprefix("stablehlo.")
        if name in ("dot_general", "scatter", "case", "concatenate"):
            operands = [(str(x.type.element_type), tuple(x.type.shape)) for x in op.operands]
            attributes = " ".join(f"{key}={op.attributes[key]}" for key in op.attributes)
            result = tuple(op.results[0].type.shape)
            found.append(Operation(name, operands, result, attributes, str(op.location)[:200]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def is_large_product(op):
    if op.name != "dot_general":
        return False
    summed = re.search(r"lhs_contracting_dimensions = (\[.*?\])", op.attributes)
    depth = math.prod(op.operands[0][1][axis] for axis in json.loads(summed[1] if summed else "[]"))
    work = depth * math.prod(op.result)
    # With a vector for one side, it is bound by memory and not by arithmetic.
    return work >= LARGE and all(work > math.prod(shape) for _, shape in op.operands)


def not_bfloat16(operations):
    return [
        op
        for op in filter(is_large_product, operations)
        if {kind for kind, _ in op.operands} != {"bf16"}
        and "lhs_precision_type = bf16, rhs_precision_type = bf16" not in op.attributes
    ]


def racing_sums(operations):
    """Scatters of floats whose indices may repeat. To order them, XLA sorts every element."""
    scatters = (op for op in operations if op.name == "scatter" and "f" in op.operands[0][0])
    return [op for op in scatters if "unique_indices=true" not in op.attributes]


def variants():
    """Each built-in config, under every variant that it offers for a wrong one."""
    for source in builtin_configs():
        get_config = config_module(source).get_config
        if not inspect.signature(get_config).parameters:
            yield source, get_config()
            continue
        with pytest.raises(UserError, match="Choose from") as refusal:
            get_config("?")
        for variant in re.findall(r"\w+", str(refusal.value).partition("Choose from:")[2]):
            yield f"{source}:{variant}", get_config(variant)


def recipes():
    """Those with a network, less any that differ from another only in their data or rates."""
    distinct = {}
    for name, config in variants():
        if re.match(r"(multilabel|regress):(?!cbow)", name):  # Their networks are `classify`'s.
            continue
        if is_neural(config) or config.init:
            keys = "problem.call", "init", "model", "head", "task", "lora", "optimizer.name"
            sizes = config.data.context, config.data.carry, config.train.batch_size
            distinct.setdefault(repr([sizes, *(config[key] for key in keys)]), (name, config))
    return dict(distinct.values())


RECIPES = recipes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made-up")
    made_up.write_files(folder, 400)
    for name in STAND_INS.values():
        tiny_models.write_model(folder / name, name)
    return folder


def stepper_of(name, folder):
    """A recipe at its real width, batch and length, with one layer of each kind."""
    config = copy.deepcopy(RECIPES[name])
    if config.init:
        origin = folder / STAND_INS[name.partition(":")[0]]
        config = lm.load_config(name, {"init": str(origin), "data.context": 32})
    if "layers" in config.model and not config.init:
        kinds = config.model.get("pattern", "").count(",") + 1
        config.model.layers = min(config.model.layers, kinds)
    problem = config.problem.call.rpartition(".")[2]
    if problem in ("LanguageModelling", "PreferenceTuning", "Reinforcement", "RewardModelling"):
        return abstract_stepper(config, config.tokenizer.vocab_size or 4000, 10)
    files = FILES.get(problem, {"train": "corpus.txt"})
    config.data.update(dict.fromkeys(("valid", "train_targets", "valid_targets"), ""))
    config.data.update({key: str(folder / file) for key, file in files.items()})
    config.tokenizer.vocab_size = config.tokenizer.vocab_size if config.init else 0
    plan = resolved(config, folder / "run").plan
    mesh = make_mesh(MeshShape(), plan.batches.batch_size)
    optimizer = build(config.optimizer, steps=10)
    return Stepper(
        plan.task, optimizer, Options(), mesh, batch_shapes(plan.batches), plan.trainable
    )


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_lowers_in_bfloat16_with_no_branch_and_no_race(name, folder):
    stepper = stepper_of(name, folder)
    for platform, device in DEVICES.items():
        with xla.targeting(device):
            operations = lowered(dataclasses.replace(stepper), platform)
        assert any(op.name == "dot_general" for op in operations)
        assert not [op for op in operations if op.name == "case"]
        if not name.startswith("word2vec"):  # Its products are small, and it has no `dtype`.
            assert not not_bfloat16(operations)
        if platform == "cuda":  # Unfused local attention's bands overlap, and XLA orders those.
            assert not [op for op in racing_sums(operations) if "_grouped" not in op.place]


def small_stepper(task=NextToken, trainable=None, options=Options(), **settings):  # noqa: B008
    model = Decoder(**{"vocab_size": 512, "context": 128, "width": 128, "layers": 1} | settings)
    ids = jax.ShapeDtypeStruct((8, 128), np.int32)
    mesh, batch = make_mesh(options.mesh, 8), TokenBatch(ids, ids, ids)
    return Stepper(task(model), make_optimizer(10), options, mesh, batch, trainable)


def adapted(model):
    # Embeddings are float32, and so is their correction, which at this rank is not large.
    return LoRA(NextToken(model), ["embedding", "stack/layer_0/mlp/up/kernel"], 4, 2.0)


def adapters(name):
    return name.startswith("lora")


SETTINGS = {
    "untied": {"tied": False},
    "chunked": {"vocab_size": 2**22, "layers": 0},
    "chunked and untied": {"vocab_size": 2**22, "layers": 0, "tied": False},
    "lora": {"task": adapted, "trainable": adapters},
    "distilled": {"task": lambda model: Distil(NextToken(model), NextToken(model)), "layers": 0},
    "strided": {"mixer": layers.StridedAttention()},
    "chosen blocks": {"mixer": layers.TopKBlockAttention(block=32)},  # Ranked in float32.
}


@pytest.mark.parametrize("platform", DEVICES)
@pytest.mark.parametrize("name", SETTINGS)
def test_large_products_are_bfloat16_under_settings_that_no_recipe_has(name, platform):
    with xla.targeting(DEVICES[platform]):
        operations = lowered(small_stepper(**SETTINGS[name]), platform)
    assert any(map(is_large_product, operations))
    assert not not_bfloat16(operations)


def test_the_checks_see_what_they_look_for():
    options = Options(deterministic=False)
    with xla.targeting(DEVICES["cuda"]):
        operations = lowered(small_stepper(options=options, layers=0, dtype="float32"), "cuda")
    assert len(not_bfloat16(operations)) == 3  # The output layer's, forward and backward.
    assert [op.result for op in racing_sums(operations)] == [(512, 128)]
    assert [op for op in lowered(small_stepper(layers=0), "cpu") if op.name == "case"]


@pytest.mark.parametrize("platform", DEVICES)
def test_scanned_layers_stack_no_kernel_in_float32(platform):
    with xla.targeting(DEVICES[platform]):
        operations = lowered(small_stepper(layers=3, scan=True), platform)
    stacks = [op for op in operations if op.name == "concatenate" and op.result[:2] == (3, 128)]
    kernels = [op.operands[0][0] for op in stacks if len(op.result) == 3]
    assert kernels == ["bf16"] * 5  # Those that read the block's width.


@pytest.mark.parametrize("deterministic", [True, False])
def test_every_program_of_a_run_on_a_gpu_is_compiled_to_repeat(deterministic, monkeypatch):
    given, jit = [], jax.jit

    def spy(function, **settings):
        given.extend([settings["compiler_options"]] if "compiler_options" in settings else [])
        return jit(function, **settings)

    monkeypatch.setattr(jax, "jit", spy)
    stepper = small_stepper(options=Options(deterministic=deterministic), layers=0, width=8)
    with xla.targeting(DEVICES["cuda"]), jax.set_mesh(stepper.mesh):
        stepper.init()  # This jaxlib would refuse an option that it does not know.
        stepper.traced(stepper.batch), stepper.validate
    assert [o.get("xla_gpu_deterministic_ops", False) for o in given] == [deterministic] * 3
