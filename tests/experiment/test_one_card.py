"""Post-training on one card of 24 GB, as a dry run plans it."""

import pytest
from tiny_models import write_json, write_model

import lm
from lm.errors import UserError
from lm.experiment import run
from lm.saved.directory import RunDirectory
from support import made_up_prose

LLAMA = {  # Llama 3.2 1B, with an output layer of its own.
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@pytest.mark.parametrize("stage", ["finetune", "dpo", "grpo"])
def test_each_stage_of_a_llama_of_1_5b_fits_an_rtx4090(tmp_path, stage):
    write_json(tmp_path / "config.json", LLAMA)
    config = lm.load_config(f"{stage}:lora", {"init": str(tmp_path), "data.context": 1024})
    plan = lm.dry_run(config, "rtx4090")
    assert 1.5e9 < plan.parameters < 1.52e9 and plan.state_bytes_per_device > 4 * 1.5e9
    assert plan.bytes_per_device <= plan.usable_bytes_per_device < 24e9
    # Keys and values in bfloat16, for each layer, token and completion.
    cache = 2 * 2 * 512 * 16 * 1024 * config.train.batch_size * config.task.get("group", 0)
    sampling = plan.sampling_bytes_per_device or 0
    assert cache <= sampling <= 4 * cache


def test_a_config_alone_cannot_be_trained(tmp_path):
    write_json(tmp_path / "llama" / "config.json", LLAMA)
    (tmp_path / "prose.txt").write_text(made_up_prose(30))
    settings = {"init": str(tmp_path / "llama"), "data.train": str(tmp_path / "prose.txt")}
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        lm.train(lm.load_config("finetune:lora", settings), tmp_path / "run")


def test_a_run_makes_room_with_what_the_user_left_open_and_a_resume_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_usable_bytes", lambda: 40_000)
    monkeypatch.setattr(run, "_optimize", lambda *_: lm.training.Outcome(None, 0, 0))
    (tmp_path / "prose.txt").write_text(made_up_prose(30))
    settings = {"init": str(write_model(tmp_path / "base", "llama")), "lora.rank": 1}
    settings |= {"data.train": str(tmp_path / "prose.txt"), "data.context": 16}

    def settled(name, **more):
        lm.train(lm.load_config("finetune", settings | more), tmp_path / name)
        config = RunDirectory(tmp_path / name).read()["config"]
        return config["train"]["microbatches"], config["model"]["remat"]

    assert settled("open") == (2, True)  # Each of four devices has two rows.
    assert settled("given", **{"train.microbatches": 1}) == (1, True)
    monkeypatch.setattr(run, "_usable_bytes", lambda: 10**9)
    assert settled("open") == (2, True) and settled("roomy") == (1, False)
