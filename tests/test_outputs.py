"""The one rule for every path that a user names as an output."""

import os
import subprocess
import sys

import pytest

from lm import storage
from lm.errors import UserError
from lm.ui.figures import new_figure

# Dies, with no chance to tidy up, at the Nth rename.
KILLED = """
import itertools, os, sys
from lm import storage
replace, count = os.replace, itertools.count(1)
os.replace = lambda *paths: os._exit(9) if next(count) == int(sys.argv[2]) else replace(*paths)
with storage.output_folder(sys.argv[1], last="about.json") as folder:
    for name in ("about.json", "deep/old", "weights"):
        storage.write_bytes(folder / name, b"old")
"""


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("rename", [2, 4, 7])  # While it writes, lists and moves.
def test_a_killed_writer_leaves_no_model_and_blocks_no_rerun(tmp_path, rename):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(rename)]).returncode == 9
    assert names(tmp_path) and not (tmp_path / "about.json").exists()
    (tmp_path / "notes.partial").write_text("mine")
    with pytest.raises(UserError, match="not an empty directory"):
        storage.new_folder(tmp_path)
    (tmp_path / "notes.partial").unlink()
    with storage.output_folder(tmp_path, last="about.json") as folder:
        storage.write_bytes(folder / "about.json", b"new")
    assert names(tmp_path) == ["about.json"]


def test_what_appears_during_the_work_is_not_overwritten(tmp_path):
    with pytest.raises(UserError), storage.output_folder(tmp_path, last="a") as folder:
        storage.write_bytes(folder / "a", b"ours")
        (tmp_path / "a").write_text("theirs")
    with pytest.raises(UserError), storage.output_file(tmp_path / "b"):
        (tmp_path / "b").write_text("theirs")
    assert [(tmp_path / name).read_text() for name in names(tmp_path)] == ["theirs"] * 2


def test_a_file_is_new_or_empty_and_clears_its_own_leftovers(tmp_path):
    for name in ("out", ".out.0123abcd.partial", ".other.0123abcd.partial"):
        (tmp_path / name).touch()
    for _ in range(2):
        with storage.output_file(tmp_path / "out") as file:
            file.write(b"x")
    with pytest.raises(UserError, match="exists"), storage.output_file(tmp_path / "out") as file:
        file.write(b"xy")
    assert names(tmp_path) == [".other.0123abcd.partial", "out"]
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("nowhere")
    for name, cause in {"out": "exists", "pipe": "not a file", "link": "not a file"}.items():
        with pytest.raises(UserError, match=cause):
            storage.new_file(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_figure_replaces_only_one_of_ours(tmp_path, name):
    for height in (1, 2):
        with new_figure(tmp_path / name, height) as figure:
            pass
    figure.savefig(tmp_path / name)  # As the user's own script would.
    theirs = (tmp_path / name).read_bytes()
    with pytest.raises(UserError, match="already exists"), new_figure(tmp_path / name, 1):
        pass
    assert (tmp_path / name).read_bytes() == theirs
