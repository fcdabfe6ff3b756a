"""The user's code, and the models that a run starts from, are part of what the run is."""

import linecache
import os
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest

import lm
from lm.config import spec
from lm.config.names import code_of, edited_since, import_file, name_of, resolve
from lm.config.trust import stored_config
from lm.errors import UserError
from lm.experiment.sweeps.directory import SweepDirectory
from lm.saved.directory import write_code
from support import ROOT, call_lm, made_up_prose, train_flags

MINE = '''
import lm
from lm.classical import fit_ngram
from lm.config import spec
from parts.orders import order
import keys

KIND = "words"


def fit(extra=0, **data):
    """An n-gram model."""
    return fit_ngram(**data, order=order() + extra)


def get_config():
    print(keys.KEY)
    config = lm.load_config("text:ngram")
    config.tokenizer.kind = KIND
    config.model = spec(fit)
    config.train.keep = 2
    return config
'''
FILES = {
    "mine.py": MINE,
    "keys.py": "KEY = 'hunter2'",
    "parts/__init__.py": "",
    "parts/orders.py": "def order():\n    from .sizes import SIZES\n    return SIZES['order']",
    "parts/sizes.py": "SIZES = {}\nSIZES['order'] = 2",
}
TRAIN = "train --config=mine.py --config.data.train=book.txt --workdir=run"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("parts").mkdir()
    for name, text in (FILES | {"book.txt": made_up_prose(200)}).items():
        Path(name).write_text(text)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def command(line, status=0):
    return call_lm(*shlex.split(line), status=status).stderr


def stored(name, folder):
    call = stored_config({"call": str(name)}, "run", lm.storage.as_path(folder), trust_code=True)
    return resolve(call["call"])


@pytest.mark.parametrize(
    ("file", "old", "new", "matters"),
    [
        ("mine.py", "+ extra", "- extra", True),
        ("mine.py", "import keys", "import keys\nfit_ngram = None", True),
        ("parts/sizes.py", "= 2", "= 3", True),
        ("parts/sizes.py", "= 2", "= 2\nSIZES.update(order=3)", True),
        ("mine.py", "An n-gram model.", "Mine.", False),
        ("mine.py", "+ extra)", "+ (extra))  # Why.", False),
        ("mine.py", "keep = 2", "keep = 5", False),
        ("mine.py", "import keys", "import keys, os\ndef other(): return os.sep", False),
        ("keys.py", "hunter2", "hunter3", False),
    ],
)
def test_only_an_edit_to_what_a_part_needs_changes_it(tmp_path, file, old, new, matters):
    write_code(spec(import_file("mine.py").fit), tmp_path / "code")
    edit(file, old, new)
    assert edited_since(["mine.py:fit"], tmp_path / "code") == [file] * matters


def test_a_run_lists_the_code_that_it_keeps_and_goes_on_with_no_other():
    assert "code/: mine.py, parts/__init__.py, parts/orders.py, parts/sizes.py." in command(TRAIN)
    assert not any(b"hunter2" in file.read_bytes() for file in Path("run/code").rglob("*.py"))
    edit("mine.py", "keep = 2", "keep = 5  # More.")
    command(TRAIN)
    edit("parts/sizes.py", "= 2", "= 3")
    assert "parts/sizes.py has changed" in command(TRAIN, status=2)
    assert stored("mine.py:order", "run/code")() == 2 and resolve("mine.py:order")() == 3


def test_a_sweep_does_not_mix_two_versions_of_the_code():
    sweep = "sweep --config=mine.py --config.data.train=book.txt --workdir=s --vary=model.extra=0,1"
    command(f"{sweep} --seeds=1")
    edit("parts/sizes.py", "= 2", "= 3")
    for seeds in (1, 2):
        assert "parts/sizes.py has changed" in command(f"{sweep} --seeds={seeds}", status=2)


def test_an_edit_in_the_middle_of_a_sweep_stops_it(monkeypatch):
    record = SweepDirectory.record

    def record_and_edit(*arguments):
        record(*arguments)
        Path("parts/sizes.py").write_text("SIZES = {'order': 3}")

    monkeypatch.setattr(SweepDirectory, "record", record_and_edit)
    sweep = "sweep --config=mine.py --config.data.train=book.txt --workdir=s --seeds=2"
    assert "parts/sizes.py has changed" in command(f"{sweep} --vary=model.extra=0,1", status=2)


def test_code_that_never_trained_can_be_mended():
    command(TRAIN)
    shutil.rmtree("run/checkpoints")
    edit("parts/sizes.py", "= 2", "= 3")
    command(TRAIN)
    assert stored("mine.py:order", "run/code")() == 3


def test_a_package_that_has_changed_gives_way_to_the_copy(tmp_path, monkeypatch):
    Path("parts").rename("own_parts")
    monkeypatch.syspath_prepend(tmp_path)
    order = resolve("own_parts.orders.order")
    write_code(spec(order), tmp_path / "code")
    assert stored(name_of(order), "code") is order
    edit("own_parts/sizes.py", "= 2", "= 3")
    assert stored(name_of(order), "code")() == 2 and order() == 3


def test_a_starting_points_copy_and_the_edited_file_may_be_one_file(tmp_path):
    edit("mine.py", "import keys", "")
    write_code(spec(import_file("mine.py").fit), tmp_path / "code")
    inherited = name_of(stored("mine.py:fit", "code"))
    edit("mine.py", "def get_config", "def head():\n    return 1\ndef get_config")
    for names in ([inherited, "mine.py:head"], ["mine.py:head", inherited]):
        assert code_of(names)["mine.py"] == Path("mine.py").read_bytes()
    edit("mine.py", "+ extra", "- extra")
    with pytest.raises(UserError, match=r"two different files named mine\.py"):
        code_of([inherited, "mine.py:head"])


def as_main(monkeypatch, text, file):
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(compile(text, file, "exec"), vars(main))
    return main


SCRIPT = """
import math
SCALE, steps = 2, 5
class Layer:
    def apply(self):
        return SCALE * math.floor(1.5)
open("ran", "w").close()
"""


@pytest.mark.parametrize("file", ["train.py", "<cell 1>"])
def test_code_from_a_script_or_a_notebook_loads_without_running_it(tmp_path, monkeypatch, file):
    with monkeypatch.context() as patch:
        main = as_main(patch, SCRIPT, file)
        if file.endswith(".py"):
            main.__file__ = str(tmp_path / file)
            Path(file).write_text(SCRIPT)
        else:  # As IPython keeps a cell.
            patch.setitem(linecache.cache, file, (1, None, SCRIPT.splitlines(True), file))
        config = spec(main.Layer)
        write_code(config, tmp_path / "code")
        assert not edited_since([config.call], tmp_path / "code")
    os.remove("ran")
    assert stored(config.call, "code")().apply() == 2 and not Path("ran").exists()


def test_code_that_has_no_source_is_refused(monkeypatch):
    main = as_main(monkeypatch, SCRIPT, "<stdin>")
    with pytest.raises(UserError, match=r"source of Layer .* Move the code to a \.py file"):
        code_of([name_of(main.Layer)])


@pytest.mark.parametrize("key", ["init", "distil.teacher"])
def test_another_model_at_the_same_path_is_refused(tmp_path, key):
    shutil.unpack_archive(ROOT / "tests/frozen/artefacts/0.1.0.tar.xz", "old")
    shutil.copytree("old/llama", "origin")
    flags = train_flags("run", "book.txt", train__steps=1, **{key: "origin"})
    left_out = ("tokenizer.", "model.") if key == "init" else ("tokenizer.",)
    flags = [flag for flag in flags if not flag.removeprefix("--config.").startswith(left_out)]
    call_lm("train", *flags)
    shutil.rmtree("origin")
    shutil.copytree("old/int8", "origin")
    assert f"origin ({key}) is not the model" in call_lm("train", *flags, status=2).stderr
    if key == "init":
        assert "set init=run." in call_lm("train", *flags, status=2).stderr
        assert "Resuming from step 1 " in call_lm("train", *flags, "--config.init=run").stderr
    shutil.rmtree("origin")
    shutil.copytree("old/llama", "origin")
    call_lm("train", *flags)


def test_other_word_vectors_at_the_same_path_are_refused():
    rows = made_up_prose(40).splitlines()
    Path("labelled.txt").write_text("".join(f"{i % 2} ||| {row}\n" for i, row in enumerate(rows)))
    Path("vectors.txt").write_text("the 1 2 3 4\ncat 4 3 2 1\n")
    keys = {"data.train": "labelled.txt", "vectors": "vectors.txt", "model.width": 4}
    config = lm.load_config("classify:cnn", keys | {"train.steps": 1})
    lm.train(config, "run")
    edit("vectors.txt", "4 3", "4 5")
    with pytest.raises(UserError, match=r"vectors\.txt \(vectors\) is not the model"):
        lm.train(config, "run")
