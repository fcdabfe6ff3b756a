"""Adapters in peft's layout, both ways."""

import json

import numpy as np
import pytest
import safetensors.numpy
from check_pretrained import KINDS, our_outputs, problem_of, their_outputs
from tiny_models import IDS, TARGET, weight, weights, write_json, write_model

import lm
from lm.errors import UserError
from lm.pretrained.adapters import adapter_of
from lm.pretrained.linear import MAMBA2
from lm.pretrained.reading import read_pretrained
from lm.saved.loading import open_stored
from lm.training.trees import named
from support import call_lm, made_up_prose

FUSED = "transformer.h.0.attn.c_attn"
FACTORS = {"A": weight("a", (2, 8)), "B": weight("b", (24, 2))}


def write_adapter(folder, base, **settings):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 6}
    write_json(folder / "adapter_config.json", config | {"target_modules": [FUSED]} | settings)
    tensors = {f"base_model.model.{FUSED}.lora_{k}.weight": x for k, x in FACTORS.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def logits(model):
    return our_outputs(open_stored(model), IDS, TARGET)["logits"]


def tuned(folder, init, config="finetune", **more):
    rows = made_up_prose(40).splitlines()
    records = (json.dumps({"text": x, "label": "ab"[n % 2]}) for n, x in enumerate(rows))
    (folder / "data.jsonl").write_text("\n".join(records))
    settings = {"init": str(init), "data.train": str(folder / "data.jsonl"), "data.context": 8}
    settings |= {"train.steps": 2, "train.batch_size": 4, "optimizer.learning_rate": 0.05}
    lm.train(lm.load_config(config, settings | {"lora.rank": 2} | more), folder / "run")
    return folder / "run"


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "gpt2", "gpt2")


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"alpha_pattern": {"1.attn.c_attn": 9, "0.attn.c_attn": 1}}, 0.5),
        ({"auto_mapping": {"parent_library": "absent", "base_model_class": "Never"}}, 3),
    ],
)
def test_an_adapter_is_added_to_its_base(base, tmp_path, settings, scale):
    tensors = weights("gpt2")
    [name] = (name for name in tensors if f"{FUSED}.weight".endswith(name))
    tensors[name] += scale * (FACTORS["B"] @ FACTORS["A"]).T
    expected = named(open_stored(write_model(tmp_path / "sum", "gpt2", tensors)).params)
    found = named(open_stored(write_adapter(tmp_path / "adapter", base, **settings)).params)
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"invented_later": 3}, "invented_later"),
        ({"task_type": "TOKEN_CLS"}, "task_type"),
        ({"lora_alpha": "8"}, "lora_alpha is '8'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "neither a folder"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(base, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        lm.load(write_adapter(tmp_path / "adapter", base, **settings))


def test_a_pickle_is_not_opened_and_another_base_is_noticed(base, tmp_path):
    folder = write_adapter(tmp_path / "adapter", write_model(tmp_path / "llama", "llama"))
    with pytest.raises(UserError, match="fit no tensor of its base"):
        lm.load(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(UserError, match="no pickle"):
        lm.load(folder)
    assert "not a LoRA run" in export(base, tmp_path / "out", status=2).stderr


def export(run, output, **more):
    return call_lm("export", f"--model={run}", f"--output={output}", "--format=peft", **more)


def test_a_run_from_an_adapter_exports_with_its_base_and_can_be_moved(base, tmp_path):
    run = tuned(tmp_path, write_adapter(tmp_path / "first", base), **{"lora.targets": "key,value"})
    export(run, tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    np.testing.assert_allclose(logits(moved), logits(run), atol=1e-4)
    assert not np.allclose(logits(moved / "base"), logits(run), atol=1e-3)


def test_an_adapter_that_peft_would_refuse_is_not_written(tmp_path):
    mamba = read_pretrained(write_model(tmp_path, "mamba2"))
    readout = {"kernel": {"down": np.ones((16, 2)), "up": np.ones((2, 8))}}
    factors = {"stack": {"layer_0": {"mixer": {"readout": readout}}}}
    with pytest.raises(UserError, match=r"readout.*lora\.targets"):
        adapter_of(
            mamba.read_params(), factors, 1.0, MAMBA2, MAMBA2.architectures["Mamba2ForCausalLM"]
        )


def their_base(folder, problem):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, KINDS[problem][1]).from_pretrained(folder)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "config", "targets"),
    [
        ("gpt2", "finetune", "query,value,mlp,embedding"),
        ("llama", "finetune", "stack,unembedding"),
        ("bert_masked", "classify", "stack"),
        ("mamba2", "finetune", "*_projection,output_gate,step"),
    ],
)
def test_peft_loads_a_run_onto_its_base(tmp_path, name, config, targets):
    peft, base = pytest.importorskip("peft"), write_model(tmp_path / name, name)
    run = tuned(tmp_path, base, config, **{"lora.targets": targets})
    export(run, tmp_path / "out")
    named_base = peft.PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path
    assert named_base == str(base if config == "finetune" else tmp_path / "out" / "base")
    model = their_base(base, problem_of(open_stored(run)))
    model = peft.PeftModel.from_pretrained(model, tmp_path / "out").eval()
    np.testing.assert_allclose(their_outputs(model, IDS, TARGET)["logits"], logits(run), atol=1e-4)
    np.testing.assert_allclose(logits(tmp_path / "out"), logits(run), atol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "problem", "settings"),
    [
        ("gpt2", "LanguageModelling", {"target_modules": ["c_attn", "wte"], "bias": "all"}),
        ("llama_tied", "LanguageModelling", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", "LanguageModelling", {"rank_pattern": {"q_proj": 3}, "use_rslora": True}),
        ("t5", "Translation", {"alpha_pattern": {"v": 3}}),
        ("distilbert_masked", "Classification", {"task_type": "SEQ_CLS"}),
    ],
)
def test_an_adapter_of_peft_gives_its_logits(tmp_path, name, problem, settings):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(their_base(write_model(tmp_path / name, name), problem), config)
    for key, x in model.named_parameters():
        if x.requires_grad:
            x.data = torch.tensor(weight(key, x.shape)) / 2
    model.eval().save_pretrained(tmp_path / "adapter")
    expected = their_outputs(model, IDS, TARGET)["logits"]
    np.testing.assert_allclose(logits(tmp_path / "adapter"), expected, atol=1e-4)
