"""`text:moe` through the commands."""

import json

import numpy as np
import pytest
from check_pretrained import our_outputs, their_model, their_outputs

import lm
from lm.saved.loading import open_stored
from lm.storage import read_rows
from lm.training.trees import named
from support import TINY, call_lm, made_up_prose, resolved, train_flags

UP, IDS = "stack/layer_0/mlp/up/kernel", list(range(60, 76))
SMALL = {"model.mlp.experts": 4, "model.dropout": 0.0, "train.steps": 4}


def train(home, name, config="text:moe", **settings):
    usual = (TINY | SMALL) if config == "text:moe" else {"train.steps": 2, "data.context": 16}
    settings = usual | {"data.train": str(home / "prose.txt")} | settings
    lm.train(lm.load_config(config, settings), home / name)
    return home / name


def logits(model):
    return our_outputs(open_stored(model), IDS, [])["logits"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("experts")
    (home / "prose.txt").write_text(made_up_prose(60))
    return home


@pytest.fixture(scope="module")
def run(home):
    return train(home, "run", **{"optimizer.name": "muon"})


def test_each_experts_load_is_logged_and_an_expert_axis_changes_nothing(home, run):
    split = train(home, "split", **{"optimizer.name": "muon", "mesh.expert": 2, "mesh.fsdp": 2})
    loads = [f"expert_load/stack/layer_0/mlp/{expert}" for expert in range(4)]
    rows = [read_rows(folder / "metrics.jsonl") for folder in (run, split)]
    for row, other in zip(*rows, strict=True):
        assert sum(row[name] for name in loads) == pytest.approx(1)
        for name in ("loss", "balance_loss", "grad_norm", "flops", *loads):
            assert other[name] == pytest.approx(row[name], rel=1e-4)
    assert not [name for name in row if name.startswith("valid_expert")]


def test_decoding_on_a_mesh_gives_the_tokens_that_scoring_ranks_first(run):
    model = lm.load(run, mesh="expert=4")
    assert named(model.model.params)[UP].sharding.shard_shape((4, 16, 16)) == (1, 16, 16)
    flags = "--prompt=the", "--max_tokens=5", "--temperature=0", "--mesh=expert=4", "--json"
    text = json.loads(call_lm("generate", f"--model={run}", *flags).stdout)["text"]
    ids = model.tokenizer.prompt("the" + text)
    ranked = our_outputs(open_stored(run), ids, [])["logits"].argmax(-1).ravel()
    assert len(text) == 5 and list(ids[-5:]) == ranked[-6:-1].tolist()


def test_it_is_exported_and_quantized(home, run):
    call_lm("export", f"--model={run}", f"--output={home / 'export'}")
    assert json.loads((home / "export/config.json").read_text())["model_type"] == "qwen3_moe"
    np.testing.assert_allclose(logits(home / "export"), logits(run), atol=1e-5)
    call_lm("quantize", f"--model={home / 'export'}", f"--output={home / 'int8'}")
    assert named(open_stored(home / "int8").params)[f"{UP}/codes"].shape == (4, 16, 16)
    np.testing.assert_allclose(logits(home / "int8"), logits(run), atol=0.05)


@pytest.mark.peer
def test_transformers_and_peft_read_a_run_and_its_adapter(home, run):
    peft = pytest.importorskip("peft")
    settings = {"init": str(run), "lora.rank": 2, "optimizer.learning_rate": 0.05}
    tuned = train(home, "tuned", "finetune", **settings, **{"train.batch_size": 4})
    call_lm("export", f"--model={tuned}", f"--output={home / 'adapter'}", "--format=peft")
    base = their_model(str(home / "adapter/base"), "LanguageModelling")
    np.testing.assert_allclose(their_outputs(base, IDS, [])["logits"], logits(run), atol=1e-5)
    adapted = peft.PeftModel.from_pretrained(base, home / "adapter")
    for found in (their_outputs(adapted, IDS, [])["logits"], logits(home / "adapter")):
        np.testing.assert_allclose(found, logits(tuned), atol=1e-5)
    assert np.abs(logits(tuned) - logits(run)).max() > 0.01


def test_a_dry_run_counts_the_flops_of_the_active_parameters():
    settings = {"model.layers": 1, "optimizer.name": "adamw", "mesh.expert": 2, "mesh.tensor": 2}
    plan = lm.dry_run(lm.load_config("text:moe", settings), target="8xH100")
    width = context = 128
    weights = (4 + 2 * 3) * width**2 + 8 * width + plan.vocab_size * width  # 8 are the router's.
    assert plan.flops_per_step == plan.tokens_per_step * (6 * weights + 12 * context * width)
    shards = {array.name: array.shard_shape for array in plan.arrays}
    assert shards[UP] == (4, width, width // 2)


def test_max_flops_counts_the_active_parameters(home):
    def steps(experts):
        settings = {"data.train": str(home / "prose.txt"), "model.mlp.experts": experts}
        settings |= {"train.steps": 0, "train.max_flops": 2e8}
        return resolved(lm.load_config("text:moe", TINY | settings), home / "no").config.train.steps

    assert steps(2) >= steps(8) >= 0.97 * steps(2)


def test_an_axis_that_does_not_divide_the_experts_is_refused(home):
    flags = train_flags(home / "no", home / "prose.txt", "text:moe", mesh__expert=4)
    assert (
        "Make it divide 6"
        in call_lm("train", *flags, "--config.model.mlp.experts=6", status=2).stderr
    )
