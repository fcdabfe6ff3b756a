"""A run keeps its stored settings when a default changes, and what the user gives must agree."""

import json
import shutil

import pytest

import lm
from lm.config import spec
from lm.configs import text
from lm.errors import UserError
from lm.experiment.resuming import resumed
from lm.layers import LSTM
from lm.saved.directory import RunDirectory
from support import ROOT, TINY, call_lm, made_up_prose

OWN_FILE = """
import lm

def get_config():
    config = lm.load_config("text:ngram")
    {line}
    return config
"""


@pytest.fixture(autouse=True)
def beside_a_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(made_up_prose(200))


def improve(monkeypatch, change):
    usual = text.get_config

    def get_config(family="transformer"):
        config = usual(family)
        change(config)
        return config

    monkeypatch.setattr(text, "get_config", get_config)


def train(config, *flags, status=0):
    flags = f"--config={config}", "--workdir=run", "--config.data.train=book.txt", *flags
    return call_lm("train", *flags, "--json", status=status)


def test_a_new_default_leaves_an_older_run_as_it_was(monkeypatch):
    first = train("text:ngram")
    improve(monkeypatch, lambda config: config.model.update(order=2))
    again = train("text:ngram")
    assert again.stdout == first.stdout and "keeps its own model.order=5" in again.stderr
    refusal = train("text:ngram", "--config.model.order=2", status=2).stderr
    assert "model.order: 5 there, 2 here" in refusal


def test_a_users_file_conflicts_even_where_it_sets_the_default(tmp_path, monkeypatch):
    file = tmp_path / "mine.py"
    file.write_text(OWN_FILE.format(line="config.model.order = 3"))
    first = train("mine.py")
    improve(monkeypatch, lambda config: config.tokenizer.update(kind="bytes"))
    assert train("mine.py").stdout == first.stdout
    file.write_text(OWN_FILE.format(line="config.model.order = 5"))
    assert "model.order: 3 there, 5 here" in train("mine.py", status=2).stderr


def test_a_key_that_a_script_sets_is_given():
    lm.train(lm.load_config("text:ngram", {"data.train": "book.txt", "model.order": 2}), "run")
    config = lm.load_config("text:ngram", {"data.train": "book.txt"})
    config.model.order = 5
    with pytest.raises(UserError, match="2 there, 5 here"):
        lm.train(config, "run")


def test_a_rerun_keeps_a_fitted_model_and_replaces_only_a_damaged_one(tmp_path):
    first, fitted = train("text:ngram"), tmp_path / "run/checkpoints/fitted/ngram.npz"
    written = fitted.stat().st_mtime_ns
    assert train("text:ngram").stdout == first.stdout and fitted.stat().st_mtime_ns == written
    fitted.write_bytes(b"cut")
    assert train("text:ngram").stdout == first.stdout
    assert (tmp_path / "run/checkpoints/fitted.damaged/ngram.npz").read_bytes() == b"cut"


def test_a_metric_that_validation_lacks_is_refused_before_anything_is_written(tmp_path):
    assert "train.best_by" in train("text", "--config.train.best_by=acc", status=2).stderr
    assert not (tmp_path / "run").exists()


def test_another_built_in_config_is_another_run():
    train("text:ngram")
    assert "holds a different run" in train("text:lstm", status=2).stderr


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(ROOT / "tests/frozen/artefacts/0.1.0.tar.xz", tmp_path / "released")
    return RunDirectory(tmp_path / "released" / "llama")


def test_a_released_run_keeps_a_part_that_the_default_has_swapped(released, monkeypatch):
    def swap(config):
        config.model.mixer, config.model.mlp = spec(LSTM), None

    improve(monkeypatch, swap)
    config = resumed(lm.load_config("text"), released)
    stored = json.loads((released.path / "config.json").read_text())["config"]
    assert config.model.mixer.call == "lm.layers.Attention" and config.model.mlp.gated
    assert config.train.steps == stored["train"]["steps"]
    assert resumed(lm.load_config("text:cnn"), released).model.width == 128


def test_the_machine_and_a_new_length_are_the_commands(released):
    path = released.path / "config.json"
    record = json.loads(path.read_text())
    record["config"]["mesh"]["fsdp"], record["config"]["distil"]["trust_code"] = 4, True
    path.write_text(json.dumps(record))
    config = resumed(lm.load_config("text", {"train.epochs": 20}), released)
    assert (config.mesh.fsdp, config.distil.trust_code, config.train.steps) == (1, False, 0)


def test_a_sweep_gains_seeds_and_variants_with_the_defaults_that_it_began_with(monkeypatch):
    keys = {"data.train": "book.txt", "tokenizer.kind": "chars"}
    first = lm.sweep("text:ngram", "sweep", {"model.order": [2]}, 1, overrides=keys)
    improve(monkeypatch, lambda config: config.model.update(smoothing="additive"))
    table = lm.sweep("text:ngram", "sweep", {"model.order": [2, 3]}, 2, overrides=keys)
    assert table.variants[0].mean == first.variants[0].mean
    runs = [RunDirectory(run.workdir) for variant in table.variants for run in variant.runs]
    assert [run.read()["config"]["model"]["smoothing"] for run in runs] == ["kneser_ney"] * 4


def test_a_sweep_of_classes_keeps_the_settings_that_each_had(monkeypatch):
    keys = TINY | {"data.train": "book.txt", "train.steps": 1}
    first = lm.sweep("text", "sweep", {"model.mixer": ["Attention"]}, 1, overrides=keys)
    improve(monkeypatch, lambda config: config.model.mixer.update(heads=1))
    again = lm.sweep("text", "sweep", {"model.mixer": ["Attention"]}, 1, overrides=keys)
    assert again.variants[0].mean == first.variants[0].mean


def test_stored_code_imports_a_name_from_where_it_was(tmp_path):
    train("text:ngram")
    record = json.loads((tmp_path / "run/config.json").read_text())
    record["config"]["problem"]["call"] = "old.py:Mine"
    (tmp_path / "run/config.json").write_text(json.dumps(record))
    (tmp_path / "run/code").mkdir(exist_ok=True)
    (tmp_path / "run/code/old.py").write_text(
        "from lm.experiment.problems import LanguageModelling\nclass Mine(LanguageModelling): pass"
    )
    assert lm.load("run", trust_code=True).kind == "language_model"


def test_a_fault_is_blamed_on_a_config_file_only_if_it_is_the_files(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(OWN_FILE.format(line="config.model.ordr = 3"))
    with pytest.raises(UserError, match=r"line 6.*ordr"):
        lm.load_config("mine.py")
    improve(monkeypatch, lambda config: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lm.load_config("mine.py")


def test_a_stored_setting_that_its_part_lacks_is_named():
    with pytest.raises(UserError, match="hiden"):
        lm.config.build(dict(spec(LSTM), hiden=3))
