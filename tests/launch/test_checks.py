"""Each launcher refuses a config that will not fit its devices, before it submits or prints."""

import re
import shlex
from pathlib import Path

import pytest

from lm import launch
from lm.errors import UserError
from lm.launch.train import HEARTBEAT_SECONDS
from lm.ui.flags import config_overrides
from support import ROOT, call_lm, made_up_prose, run_lm, train_flags

POD = {"name": "a", "image": "b"}
SLICE = {"name": "a", "zone": "z", "runtime_version": "v", "package": "https://example.invalid/w"}
EXAMPLES = re.findall(
    r"(?m)^lm (launch .*)", (ROOT / "docs/clusters.md").read_text().replace("\\\n", " ")
)[1:]  # The first is the usage.


def on_pods(*flags):
    options = launch.K8sOptions(**POD, nodes=2, gpus_per_node=8)
    return launch.describe_k8s(["--workdir=gs://b/r", *flags], options)


@pytest.mark.parametrize(
    ("name", "options", "devices"),
    [
        ("local", launch.LocalOptions(processes=3), 3),
        ("slurm", launch.SlurmOptions(nodes=4, gpus_per_node=8), 32),
        ("slurm", launch.SlurmOptions(nodes=2, sbatch=["--gres=gpu:a100:8"]), 16),
        ("slurm", launch.SlurmOptions(nodes=2, tasks_per_node=3), 6),
        ("tpu", launch.TpuOptions(**SLICE, accelerator_type="v4-32"), 16),
        ("k8s", launch.K8sOptions(**POD, nodes=4, gpus_per_node=8), 32),
        ("k8s", launch.K8sOptions(**POD, nodes=4, resource=["google.com/tpu=4"]), 16),
        ("k8s", launch.K8sOptions(**POD, nodes=3, env=["JAX_NUM_CPU_DEVICES=2"]), 6),
    ],
)
def test_the_batch_and_the_mesh_must_fit(name, options, devices):
    describe, start = (getattr(launch, f"{verb}_{name}") for verb in ("describe", "launch"))
    flags = ["--workdir=gs://b/r", "--config=text"]
    for function in (describe, start):
        with pytest.raises(UserError, match=f"batch_size=8 .* multiple of {devices}\\."):
            function(flags, options)
    flags += ["--config.train.batch_size", str(devices)]
    assert describe([*flags, f"--config.mesh.fsdp={devices}"], options)
    with pytest.raises(UserError, match=f"does not fit the {devices} device"):
        describe([*flags, "--config.mesh.fsdp=5"], options)
    with pytest.raises(UserError, match=f"multiple of {2 * devices}"):
        describe([*flags, "--config.train.microbatches=2"], options)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.split()[1])
def test_the_manuals_examples_fit(example):
    done = call_lm(*shlex.split(example), "--print")
    assert "-m" in done.stdout and not done.stderr


@pytest.mark.parametrize("config", ["text:ngram", "word2vec"])
def test_a_config_with_no_batch_size_of_its_own_passes(config):
    assert on_pods(f"--config={config}")


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config=txet", "Did you mean text?"), ("--config.model.layrs=2", "model.layers")],
)
def test_a_mistyped_config_is_refused(flag, message):
    with pytest.raises(UserError, match=message):
        on_pods(flag)


def test_a_config_file_is_checked_if_it_is_here(caplog):
    assert on_pods("--config=mine.py")  # It may be in the image.
    assert "cannot be checked" in caplog.text
    with pytest.raises(UserError, match=r"mine\.py"):
        launch.describe_slurm(["--workdir=run", "--config=mine.py"], launch.SlurmOptions())
    Path("mine.py").write_text("import lm\nget_config = lambda: lm.load_config('text')")
    with pytest.raises(UserError, match="multiple of 16"):
        on_pods("--config=mine.py")


@pytest.mark.parametrize("init", ["/data/runs/later", "gs://b/earlier"])
def test_an_init_that_only_the_run_can_see_is_no_obstacle(init, caplog):
    flags = "--config=text", f"--config.init={init}", "--config.model.key_of_its_own=1"
    assert on_pods(*flags)
    assert "The batch size depends on init" in caplog.text
    with pytest.raises(UserError, match="multiple of 16"):
        on_pods(*flags, "--config.train.batch_size=8")
    with pytest.raises(UserError, match="does not fit"):
        on_pods(*flags, "--config.mesh.fsdp=3")


def test_a_hub_model_is_not_downloaded_for_a_pod_but_its_batch_is_checked(monkeypatch):
    monkeypatch.setattr("lm.experiment.configs.open_origin", lambda *_: pytest.fail("Opened."))
    with pytest.raises(UserError, match="batch_size=4 "):
        on_pods("--config=text", "--config.init=hf:a/b")
    assert on_pods("--config=text", "--config.init=hf:a/b", "--config.train.batch_size=16")


def test_an_init_that_is_here_is_read_and_no_device_is_started():
    Path("text.txt").write_text(made_up_prose(100))
    call_lm("train", *train_flags("first", "text.txt", train__steps=1, model__layers=0))
    flags = "slurm", "--print", "--workdir=run", "--config=text", "--config.init=first"
    assert not run_lm("launch", *flags, JAX_PLATFORMS="absent").stderr
    call_lm("launch", *flags, "--config.model.layrs=2", status=2)


def test_flags_are_read_as_lm_train_reads_them(awkward):
    from absl.flags import FlagValues

    from lm.cli import train

    words = [*awkward, "--config.a", "--noconfig.b", "--config.c", "-1", "--config.d"]
    train.define_train(flags := FlagValues())
    assert config_overrides(None, ["--json", *words]) == config_overrides(flags, words)
    assert flags["heartbeat_timeout"].default <= HEARTBEAT_SECONDS
