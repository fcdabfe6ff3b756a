"""No model that someone sends runs their code, whatever its folder claims."""

import json
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import surface

import lm
from lm.config.overrides import with_settings
from lm.config.specs import called
from lm.config.trust import stored_config
from lm.experiment import builtin_configs
from support import ROOT, call_lm, train_flags

ARCHIVE = ROOT / "tests" / "frozen" / "artefacts" / "0.1.0.tar.xz"
FOREIGN = "net.py:Net"
SWEEP = (
    "sweep --config=text:ngram --workdir=sweep --config.data.train=book.txt --seeds=2"
    " --config.tokenizer.kind=words --vary=model.order=1,2"
)


@pytest.fixture(autouse=True)
def among_stored_models(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


def plant(folder, key, call=FOREIGN):
    """Makes a stored config call, at `key`, a file that leaves a trace when it is imported."""
    folder = Path(folder)
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / "net.py").write_text("open('trace', 'w').close()\n")
    (file,) = [path for name in ("config", "quantized") for path in folder.glob(f"{name}.json")]
    record = part = json.loads(file.read_text())
    for name in ["config", *key.split(".")]:
        part = part.setdefault(name, {})
    part["call"] = call
    file.write_text(json.dumps(record))


def refusal(command):
    message = call_lm(*shlex.split(command), status=2).stderr
    assert not Path("trace").exists()
    return message


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    "run", ["llama", "classifier", "tagger", "masked", "elmo", "contrast", "word2vec", "translator"]
)
def test_no_kind_of_run_imports_its_code_even_if_it_claims_to_be_fitted(run, fitted):
    plant(run, "model")
    if fitted:
        Path(run, "checkpoints", "fitted").mkdir()
    message = refusal(f"eval --model={run} --data=another.txt")
    assert fitted or "--trust_code" in message or run == "word2vec"  # Vectors need no network.
    call_lm("report", run, "--output=page.html")
    assert not Path("trace").exists()


@pytest.mark.parametrize(
    ("folder", "key", "command"),
    [
        ("llama", "problem", "generate --model=llama"),
        ("llama", "model.mlp", "quantize --model=llama --output=new --data=another.txt"),
        ("llama", "model.mixer", "attention --model=llama --text=the --json"),
        ("llama", "model.mixer", "train --config=text --config.init=llama --workdir=new"),
        ("llama", "model", "train --config=text --config.distil.teacher=llama --workdir=new"),
        ("tagger", "head", "predict --model=tagger --input=test.conllu"),
        ("int8", "model.mixer", "eval --model=int8 --data=another.txt"),
        ("mixture/components/*llama", "model", "eval --model=mixture --data=another.txt"),
    ],
)
def test_every_way_to_a_stored_name_asks_for_trust(folder, key, command):
    plant(next(Path().glob(folder)), key)
    command += " --config.data.train=book.txt" if command.startswith("train") else ""
    assert f"{FOREIGN}. If you trust it, add --trust_code" in refusal(command)
    call_lm(*shlex.split(command), "--trust_code", status=2)  # The file defines nothing.
    assert Path("trace").exists()


def test_a_run_cannot_vouch_for_its_teacher():
    command = shlex.join(["train", *train_flags("run", "book.txt", train__steps=1)])
    call_lm(*shlex.split(command))
    shutil.copytree("run", "teacher")
    plant("teacher", "model")
    record = json.loads(Path("run/config.json").read_text())
    record["config"]["distil"] |= {"call": "lm.unused", "teacher": "teacher", "trust_code": True}
    Path("run/config.json").write_text(json.dumps(record))
    assert "--trust_code" in refusal(command)


def test_a_field_of_the_data_is_never_taken_for_a_name():
    plant("llama", "model")
    config = lm.load_config("translate", {"data.text_field": None})  # As a run may have stored it.
    field = f"llama/code/{FOREIGN}"
    assert with_settings(config, {"data.text_field": field}).data.text_field == field
    assert not Path("trace").exists()


def test_a_sweep_hands_its_launcher_no_stored_name():
    plant("llama", "model")
    record = json.loads(Path("sweep/sweep.json").read_text())
    for variant in record["variants"]:
        variant["config"]["head"] = f"llama/code/{FOREIGN}"
    Path("sweep/sweep.json").write_text(json.dumps(record))
    shutil.rmtree("sweep/results")
    shutil.rmtree("sweep/runs")
    started = []
    launcher = mock.Mock(start=lambda _, flags: started.extend(flags), is_queued=lambda _: False)
    keys = {"data.train": "book.txt", "tokenizer.kind": "words"}
    lm.sweep("text:ngram", "sweep", {"model.order": [1, 2]}, 2, overrides=keys, launcher=launcher)
    assert started and not any(FOREIGN in flag for flag in started)


def test_an_index_does_not_vouch_for_its_model():
    call_lm("search", "--model=contrast", "--corpus=another.txt", "--index=new")
    plant("contrast", "head")
    assert "--trust_code" in refusal("search --index=new --query=king")


def test_a_sweep_does_not_vouch_for_its_runs():
    for run in Path("sweep/runs").glob("*/seed-1"):
        plant(run, "problem")
    shutil.rmtree("sweep/results")
    assert "--trust_code" in call_lm(*shlex.split(SWEEP), "--launcher=local").stderr
    call_lm("report", "sweep", "--output=page.html")
    assert not Path("trace").exists()


@pytest.mark.parametrize(
    ("key", "call"),
    [
        ("problem", "lm.training.Checkpoints"),
        ("problem", "lm.layers.MLP"),
        ("model", "lm.classical.write_arpa"),
        ("model.mlp", "lm.classical.classifiers.fit_rules"),
        ("model.mlp", "lm.kinds.tagger.Tagging"),
    ],
)
def test_a_stored_config_calls_only_the_parts_of_lm_that_belong_there(key, call):
    plant("llama", key, call)
    assert f"not meant for it: {call}" in refusal("generate --model=llama")


def test_a_function_that_fits_is_never_called_to_load_a_model():
    plant("llama", "model", "lm.classical.classifiers.fit_rules")
    assert "not a neural network" in refusal("generate --model=llama")


def test_a_finished_run_with_other_code_than_the_users_is_not_trusted():
    shutil.copy(ROOT / "examples" / "moving_average.py", "mine.py")
    keys = "data.train=book.txt", "data.context=8", "model.width=8", "model.layers=1"
    keys += "train.steps=1", "tokenizer.kind=bytes", "optimizer.name=sgd"
    command = shlex.join(["train", "--config=mine.py", "--workdir=run"])
    command += "".join(f" --config.{key}" for key in keys)
    call_lm(*shlex.split(command))
    with Path("run/code/mine.py").open("a") as copy:
        copy.write("open('trace', 'w').close()\n")
    assert "--trust_code" in refusal(command)


def test_no_built_in_config_needs_trust():
    for name in builtin_configs():
        for config in surface.variants(name).values():
            if not config.get("trained"):  # Otherwise no run stores it.
                for call in called(stored_config(config, name, Path(), trust_code=False)):
                    call.require_allowed()
