import json
import os
import shutil
import stat
import subprocess
import sys

import pytest

from support import ROOT, call_lm, made_up_prose, run_lm, train_flags, user_environment


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text(made_up_prose(300))
    return path


def test_help_and_import_do_not_load_jax():
    code = "import sys, lm.cli.main as m; m._dispatch(['train', '--help']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lm.cli.train" in modules
    assert "jax" not in modules


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--wrkdir=x"], "Did you mean --workdir"),
        (["--config.train.stepz", "3"], "Did you mean train.steps"),
        (["--coordinator=127.0.0.1:9", "--num_processes=2", "--process_id=2"], "out of range"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_nothing_written(
    tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    done = call_lm("train", *flags, status=2)
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_users_own_mixer_trains_reloads_and_generates(tmp_path, corpus):
    source = shutil.copy(ROOT / "examples/moving_average.py", tmp_path)
    laws = subprocess.check_output([sys.executable, source], text=True, env=user_environment())
    assert "keeps the laws" in laws
    flags = train_flags(tmp_path / "run", corpus, source, model__mixer__hidden=8)
    figures = json.loads(run_lm("train", *flags, "--json").stdout)
    assert figures["bits_per_byte"] < 7
    os.remove(source)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    refusal = call_lm("generate", f"--model={moved}", status=2).stderr
    assert "moving_average.py:MovingAverage" in refusal
    assert "--trust_code" in refusal
    done = run_lm("generate", f"--model={moved}", "--trust_code", "--temperature=0.8", "--json")
    assert json.loads(done.stdout)["text"] == figures["sample"]


def test_tokenize_prepares_what_training_uses_and_shows_the_pieces(tmp_path, corpus):
    cache, flags = tmp_path / "cache", [f"--config.data.train={corpus}", "--config=text:ngram"]
    done = run_lm("tokenize", *flags, "--text=the owl", "--json", LM_CACHE_DIR=cache)
    assert json.loads(done.stdout)["pieces"] == ["the", "▁owl"]
    stores = set(cache.rglob("store.json"))
    trained = run_lm("train", *flags, cwd=tmp_path, LM_CACHE_DIR=cache)
    assert set(cache.rglob("store.json")) == stores
    assert "lm generate --model=runs/text-ngram-corpus " in trained.stdout


def test_a_dry_run_shards_and_counts_with_no_data(tmp_path):
    keys = {"layers": 1, "width": 64, "mixer.heads": 4, "mixer.query_key_norm": False}
    flags = [f"--config.model.{key}={value}" for key, value in keys.items()]
    flags += ["--config=llama_7b", "--config.mesh.tensor=2", "--config.model.remat=False"]
    flags += ["--config.data.context=32", "--config.train.batch_size=128"]
    done = run_lm("train", "--dry_run", "--devices=8", "--json", *flags, cwd=tmp_path)
    plan, weights = json.loads(done.stdout), 4 * 64 * 64 + 3 * 64 * 172 + 64 * 32_000
    assert "rematerialization" not in done.stderr
    assert plan["parameters"] == weights + 64 * 32_000 + 3 * 64
    assert plan["flops_per_step"] == 128 * 32 * (6 * weights + 12 * 32 * 64)
    # Each of 8 devices holds its share of the weights and of Adam's two moments.
    assert plan["state_bytes_per_device"] == pytest.approx(plan["parameters"] * 12 / 8, rel=0.01)
    assert all(None not in a["sharding"] for a in plan["arrays"] if len(a["shape"]) == 2)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_plans_for_a_target(tmp_path):
    flags = ["--config=text:small", "--config.model.layers=1", "--config.mesh.fsdp=2", "--json"]
    done = run_lm("train", "--dry_run", "--target=v5litepod-16", *flags, cwd=tmp_path)
    plan = json.loads(done.stdout)
    assert (plan["devices"], plan["dtype"]) == ("16 x TPU v5 lite", "bfloat16")
    assert plan["mesh"] == {"data": 8, "fsdp": 2, "tensor": 1}
    assert plan["bytes_per_device"] < plan["usable_bytes_per_device"] == 16 * 2**30
    assert "splash" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dry_run --target=v5e-16", "Make it a positive multiple of 16"),
        ("--dry_run --target=8xH100 --config.mesh.tensor=3", "does not fit the 8 device(s)"),
        ("--dry_run --target=8xH10", "Did you mean h100?"),
        ("--dry_run --target=H100 --devices=2", "Leave out --devices"),
        ("--target=H100", "--target is for --dry_run"),
        (
            "--dry_run --target=L4 --config.model.layers=1 --config.train.batch_size=131072",
            "raise train.microbatches",
        ),
    ],
)
def test_a_dry_run_exits_2_on_what_will_not_fit(flags, message):
    assert message in call_lm("train", "--config=text", *flags.split(), status=2).stderr


def test_doctor_warns_of_a_gpu_that_jax_cannot_use(tmp_path):
    stand_in = tmp_path / "nvidia-smi"
    stand_in.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
    stand_in.chmod(stat.S_IRWXU)
    done = run_lm("doctor", "--json", PATH=tmp_path)
    assert "A GPU is present (GPU 0: NVIDIA H100)" in done.stderr
    assert json.loads(done.stdout)["devices"] == {"cpu": 1}
