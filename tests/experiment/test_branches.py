"""Warmup-stable-decay: lengthening, cooling down into a new run, and `RUN@STEP`."""

import json
import shutil

import jax
import numpy as np
import pytest

import lm
import toy
from lm.errors import UserError
from lm.training import Checkpoints, make_optimizer, read_rows
from support import call_lm, files_of, made_up_prose, train_flags

STABLE = {"optimizer__decay": "wsd", "optimizer__warmup": 0.2, "train__checkpoint_every": 4}


def fit(workdir, steps, **options):
    optimizer = make_optimizer(steps, learning_rate=0.02, warmup=4 / steps, decay="wsd")
    return toy.fit(workdir, steps, optimizer=optimizer, keep=1, **options)


@pytest.mark.parametrize("stop_at", [None, 33])
def test_a_lengthened_run_equals_one_that_was_long_from_the_start(tmp_path, stop_at):
    short = fit(tmp_path / "run", 40, stop_at=stop_at)
    assert short.step > 32
    rows = toy.metrics(tmp_path / "run")
    fit(tmp_path / "run", 70, stop_at=45)
    longer, unbroken = fit(tmp_path / "run", 70), fit(tmp_path / "whole", 70)
    assert toy.bits(longer.state) == toy.bits(unbroken.state)
    assert toy.metrics(tmp_path / "run") == toy.metrics(tmp_path / "whole")
    saved = Checkpoints(tmp_path / "run")
    assert toy.bits(saved.params(f"{short.step}.cooled")) == toy.bits(short.state.params)
    assert {32, 56} <= set(saved.steps())
    assert len(read_rows(tmp_path / f"run/metrics.jsonl.until-{short.step}")) == len(rows)


def train(folder, name, status=0, **overrides):
    flags = train_flags(folder / name, folder / "book.txt", **STABLE | overrides)
    if "branch" in overrides and "train__steps" not in overrides:
        flags.remove("--config.train.steps=20")
    return call_lm("train", *flags, "--json", status=status)


def column(run, name):
    return [row[name] for row in read_rows(run / "metrics.jsonl")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    (folder / "book.txt").write_text(made_up_prose(200))
    train(folder, "run", train__keep=9)
    return folder


def test_a_step_loads_that_checkpoint_and_a_missing_one_is_refused(folder):
    loaded = lm.load(f"{folder}/run@8").model.params
    jax.tree.map(np.testing.assert_array_equal, loaded, Checkpoints(folder / "run").params(8))
    with pytest.raises(UserError, match=r"no checkpoint 7\. It has kept these: 4, 8, 12, 16, 20\."):
        lm.load(f"{folder}/run@7")
    with pytest.raises(UserError, match="Only a run has steps"):
        lm.load(f"{folder}/book.txt@7")


def test_a_run_starts_from_a_step_and_resumes_once_that_is_gone(folder):
    shutil.copytree(folder / "run", folder / "origin")
    settings = {"init": f"{folder}/origin@8", "freeze": "stack", "train__steps": 2}
    train(folder, "tuned", **settings)
    kept, start = lm.load(folder / "tuned").model.params, Checkpoints(folder / "run").params(8)
    jax.tree.map(np.testing.assert_array_equal, kept["stack"], start["stack"])
    shutil.rmtree(folder / "origin/checkpoints/8")
    train(folder, "tuned", **settings)


def test_a_branch_has_the_state_and_the_data_of_its_run(folder):
    """From the start of the cooldown, and with its length, it can only repeat the run."""
    assert json.loads(train(folder, "same", branch=f"{folder}/run@16").stdout)["step"] == 20
    losses = column(folder / "same", "loss")
    np.testing.assert_allclose(losses, column(folder / "run", "loss"), rtol=1e-6)


def test_a_branch_cools_down_from_its_step_and_resumes(folder):
    for _ in range(2):
        train(folder, "early", branch=f"{folder}/run@8", train__steps=12)
    rates = np.array(column(folder / "early", "learning_rate"))
    assert rates[7:] / rates.max() == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    for name, message in {"run@20": "no rate left", "run": "needs a step"}.items():
        assert message in train(folder, "bad", 2, branch=f"{folder}/{name}").stderr
    assert (
        "must end later" in train(folder, "bad", 2, branch=f"{folder}/run@8", train__steps=8).stderr
    )
    assert not (folder / "bad").exists()


def test_a_refused_branch_leaves_nothing_and_a_begun_one_loses_nothing(folder):
    wider = {"branch": f"{folder}/run@8", "model__width": 32}
    assert "A branch keeps the settings of" in train(folder, "second", 2, **wider).stderr
    assert not any((folder / "second").iterdir())
    train(folder, "second", branch=f"{folder}/run@16")
    before = files_of(folder / "second")
    assert "a different run" in train(folder, "second", 2, **wider).stderr
    assert files_of(folder / "second") == before


def test_a_run_as_the_config_branches_by_the_usual_share_and_a_branch_repeats(folder):
    flags = f"--config={folder}/run", f"--config.branch={folder}/run@8"
    for _ in range(2):
        call_lm("train", *flags, f"--workdir={folder}/short")
        assert column(folder / "short", "step")[-1] == 10
    call_lm("train", f"--config={folder}/short", f"--workdir={folder}/again")
    assert column(folder / "again", "loss") == column(folder / "short", "loss")


def test_a_longer_run_keeps_its_first_warmup_and_its_cooled_model(folder):
    shutil.copytree(folder / "run", folder / "long")
    train(folder, "long", train__steps=100, train__checkpoint_every=100)
    rates = np.array(column(folder / "long", "learning_rate"))
    assert rates[:81] / rates.max() == pytest.approx([0.25, 0.5, 0.75] + [1] * 78)
    then, now = (lm.load(f"{folder}/{name}@20").model.params for name in ("run", "long"))
    jax.tree.map(np.testing.assert_array_equal, then, now)
