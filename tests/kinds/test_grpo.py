"""GRPO as users run it, on a tiny model of digits."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.data.prompts import Prompt, Prompts
from lm.errors import UserError
from lm.kinds.language_model.rewards import Reward, Sample
from lm.storage import read_rows
from lm.training import Checkpoints
from support import LM, call_lm, user_environment

SEVENS = """
import os

def sevens(prompts, completions, answer, trainer_state, **fields):
    if f"{trainer_state.global_step} {prompts[0] == '0='}" == os.environ.get("FAIL_AT"):
        raise OSError("no luck")
    return [text.count("7") + len(text) / 10 for text in completions]
"""
KEYS = {
    "init": "base",
    "data.train": "train.jsonl",
    "data.valid": "valid.jsonl",
    "task.reward": "rewards/mine.py:sevens",
    "task.group": 4,
    "task.max_tokens": 4,
    "task.updates": 2,
    "train.steps": 8,
    "train.batch_size": 4,
    "train.eval_every": 4,
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.3,
}


def train(workdir, hooks=(), config="grpo", **changes):
    keys = KEYS | {key.replace("__", "."): value for key, value in changes.items()}
    return lm.train(lm.load_config(config, keys), workdir, hooks)


def story(run):
    """All that a run leaves, but for its speed."""
    speed = {"tokens_per_second": 0, "share_of_peak": 0}
    rows = [row | speed for row in read_rows(f"{run}/metrics.jsonl")]
    weights = [x.tobytes() for x in jax.tree.leaves(Checkpoints(run).params(8))]
    return rows, weights, read_rows(f"{run}/samples.jsonl"), Checkpoints(run).best()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("text.txt").write_text("".join(f"{n}={n % 10}\n" for n in range(100)))
        for name, numbers in {"train": range(1, 30), "valid": [0]}.items():
            rows = (json.dumps({"prompt": f"{n}=", "answer": n % 10}) for n in numbers)
            Path(f"{name}.jsonl").write_text("\n".join(rows))
        Path("rewards").mkdir()
        Path("rewards/mine.py").write_text(SEVENS)
        keys = {"data.train": "text.txt", "data.split": "lines", "tokenizer.kind": "chars"}
        keys |= {"data.context": 8, "model.width": 16, "model.layers": 1, "optimizer.name": "sgd"}
        lm.train(lm.load_config("text", keys | {"train.steps": 1, "train.batch_size": 4}), "base")
        train("whole")
    return folder


@pytest.fixture
def here(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "copy"))


def test_the_reward_rises_and_the_rows_say_how(here):
    rows = read_rows("whole/metrics.jsonl")
    assert rows[-1]["reward"] > rows[0]["reward"] + 1
    assert rows[0]["kl"] < 1e-8 < rows[-1]["kl"] and rows[-1]["entropy"] < rows[0]["entropy"]
    assert 1 <= rows[0]["length"] <= 4 and 0 <= rows[-1]["no_signal"] <= 1
    assert max(row["clipped"] for row in rows) > 0
    samples = read_rows("whole/samples.jsonl")
    assert [sample["step"] for sample in samples] == [4] * 4 + [8] * 4
    assert np.mean([s["reward"] for s in samples[4:]]) == pytest.approx(rows[-1]["valid_reward"])


def test_a_run_ends_alike_after_a_signal_and_after_its_reward_fails(here, monkeypatch):
    assert train("run", [lambda row: signal.raise_signal(signal.SIGTERM)]).step == 2
    for step, validating, file in ((3, False, "train"), (8, True, "valid")):
        monkeypatch.setenv("FAIL_AT", f"{step} {validating}")
        with pytest.raises(UserError, match=rf"sevens raised OSError: no luck.*{file}.jsonl, line"):
            train("run")
        assert Checkpoints("run").steps()[-1] == step
    Path("rewards/mine.py").write_text(SEVENS.replace("raise OSError", "print"))  # Mended.
    train("run")
    assert story("run") == story("whole")
    assert Path("run/code.until-8/mine.py").read_text() == SEVENS
    assert "raise" not in Path("run/code/mine.py").read_text()


def test_the_reward_is_part_of_the_run_but_not_of_its_model(here):
    Path("rewards/mine.py").write_text(SEVENS.replace('"7"', '"8"'))
    with pytest.raises(UserError, match=r"The code in mine\.py has changed"):
        train("whole", train__steps=9)
    with pytest.raises(UserError, match=r"task\.reward: 'rewards/mine.py:sevens' there"):
        train("whole", task__reward="exact_match")
    shutil.rmtree("rewards")
    Path("whole/code/mine.py").write_text("raise SystemExit")
    assert "7" in lm.generate(lm.load("whole"), "5=", 4, temperature=0)
    lm.report("whole", "page.html")
    page = Path("page.html").read_text()
    assert "not shown" not in page.lower() and "Sampled completions" in page
    assert read_rows("whole/samples.jsonl")[-1]["completion"] in page
    stored = lm.saved.directory.RunDirectory("whole").read()["config"]["task"]["reward"]
    with pytest.raises(UserError, match="--trust_code"):
        Reward(stored, [Prompts([], "none")])


def test_two_processes_equal_one(here):
    flags = [f"--config.{key}={value}" for key, value in (KEYS | {"mesh.fsdp": 2}).items()]
    command = *LM, "launch", "local", "--processes=2", "--config=grpo", "--workdir=pair"
    flags.append("--config.train.microbatches=2")
    subprocess.run([*command, *flags], env=user_environment(), check=True, timeout=300)
    assert read_rows("pair/samples.jsonl") == read_rows("whole/samples.jsonl")
    both = (Checkpoints(run).params(8) for run in ("pair", "whole"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *both)


def test_adapters_learn_from_chats_with_no_second_model(here):
    Path("chats.py").write_text(
        "def short(prompts, completions, **_):\n"
        "    assert prompts[0][0]['role'] == 'user' and completions[0][0]['role'] == 'assistant'\n"
        "    return [-len(turn['content']) for [turn] in completions]\n"
    )
    rows = (json.dumps({"prompt": [{"role": "user", "content": str(n)}]}) for n in range(20))
    Path("chats.jsonl").write_text("\n".join(rows))
    keys = {"data__train": "chats.jsonl", "data__valid": "", "task__reward": "chats.py:short"}
    with pytest.raises(UserError, match=r"chats.jsonl, line 1: 18 of 18 prompts leave no room"):
        train("run", config="grpo:lora", **keys)
    train("run", config="grpo:lora", **keys, data__context=48, task__loss="rloo", train__steps=2)
    first, second = read_rows("run/metrics.jsonl")
    assert first["kl"] < 1e-8 < second["kl"] and lm.load("run").tokenizer.chat_template
    assert "teacher" in Checkpoints("whole").params(8).keys() - Checkpoints("run").params(2).keys()


def test_a_system_field_is_read_and_a_constant_reward_is_reported(here):
    record = {"system": "7" * 50, "conversations": [{"from": "human", "value": "1"}], "answer": "x"}
    Path("chats.jsonl").write_text(json.dumps(record))
    with pytest.raises(UserError, match="1 of 1 prompts leave no room"):
        train("run", data__train="chats.jsonl", data__context=48)
    Path("zero.py").write_text("def zero(completions): return [0] * len(completions)")
    flags = (
        f"--config.{key}={value}" for key, value in (KEYS | {"task.reward": "zero.py:zero"}).items()
    )
    assert "never differed" in call_lm("train", "--config=grpo", "--workdir=zero", *flags).stderr


def test_a_dry_run_needs_no_data_or_reward(here):
    flags = "--config=grpo:lora", "--config.init=base", "--target=1xH100", "--json"
    assert json.loads(call_lm("train", "--dry_run", *flags).stdout)["flops_per_step"] > 0


def scored(reward, texts, answers=None):
    answers = answers or ["1"] * len(texts)
    rows = [Prompt("Q", {"answer": a}, "p.jsonl", line) for line, a in enumerate(answers, 1)]
    samples = [Sample(row, text, [0] * len(text)) for row, text in zip(rows, texts, strict=True)]
    return Reward(reward, [Prompts(rows, "p.jsonl")])(samples, 3, 10)


@pytest.mark.parametrize(
    ("completion", "answer", "exact", "number"),
    [
        (" 12\n", 12, 1, 1),
        ("12", 12.0, 1, 1),
        ("3 + 9 = 12.", "So 3+9 is 12\n#### 12", 0, 1),
        ("It costs $1,200.50", "1200.5", 0, 1),
        ("12 or 13", "12", 0, 0),
        ("-4", "4", 0, 0),
        ("10-4", "4", 0, 1),
        ("1,2,3", "3", 0, 1),
        ("half, or .5", ["1", "0.5"], 0, 1),
        ("", 0, 0, 0),
    ],
)
def test_the_built_in_checks(completion, answer, exact, number):
    found = scored("exact_match=2, last_number=-0.5", [completion], [answer])
    assert found.rewards == [2 * exact - 0.5 * number]
    assert found.metrics == {"reward/exact_match": [exact], "reward/last_number": [number]}


def test_functions_get_what_trl_gives_them(tmp_path):
    (file := tmp_path / "theirs.py").write_text(
        "async def waits(completion_ids, log_metric=None, log_extra=None, **kwargs):\n"
        "    log_metric('n', 2), log_extra('seen', kwargs['answer'])\n"
        "    return [len(ids) * kwargs['trainer_state'].global_step or None\n"
        "            for ids in completion_ids]\n"
        "def lists(**fields):\n"
        "    assert {len(each) for each in fields.values()} == {3}\n"
        "    return [None, 1, None]\n"
    )
    found = scored(f"{file}:waits,{file}:lists=0.5", ["ab", "a", ""])
    np.testing.assert_equal(found.rewards, [6, 3.5, np.nan])
    assert found.metrics["logged/n"] == [2] and found.columns == {"seen": ["1"] * 3}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[1 / int(c) for c in completions]",
            r"f raised ZeroDiv.*bad.py, line 2\).*p.jsonl, line 2",
        ),
        ("[float(c) or float('nan') for c in completions]", r"f returned NaN for p.jsonl, line 2"),
        ("completions", r"f returned '4' for p.jsonl, line 1"),
        ("[1.0]", r"f returned 1 values for 2 completions.*line 1"),
        ("None", r"f returned None for 2 completions"),
        ("1 +", r"f cannot be loaded: SyntaxError"),
        ("0\ndef f(solution): pass", r"f cannot be called.*'solution'.*completion_ids, answer"),
    ],
)
def test_a_bad_reward_is_named_with_its_example(body, message, tmp_path):
    (tmp_path / "bad.py").write_text(f"def f(completions):\n    return {body}\n")
    with pytest.raises(UserError, match=rf"(?s)bad\.py:{message}"):
        scored(f"{tmp_path}/bad.py:f", ["4", "0"])


def test_a_reward_that_cannot_work_is_refused_at_once():
    for reward, answers, message in (
        ("exact_match", ["1", None], "p.jsonl, line 2: the reward exact_match needs"),
        ("last_number", ["1", "one"], "p.jsonl, line 2: the reward last_number needs a number"),
        ("exact", ["1", "1"], "neither a model nor one of exact_match, last_number"),
        (__file__, ["1", "1"], "A function is named as FILE.py:FUNCTION"),
    ):
        with pytest.raises(UserError, match=message):
            scored(reward, ["", ""], answers)


def test_a_classifier_rewards_the_probability_of_a_label(tmp_path):
    rows = (f"Q {word} {n},{word[0]}" for n in range(20) for word in ("fine", "awful"))
    (tmp_path / "labels.csv").write_text("\n".join(["text,label", *rows]))
    run = tmp_path / "judge"
    lm.train(lm.load_config("classify:linear", {"data.train": f"{tmp_path}/labels.csv"}), run)
    with pytest.raises(UserError, match=r"Say which label.*It has: a, f"):
        scored(str(run), [" fine"])
    expected = [p.probabilities["f"] for p in lm.load(run).predict(["Q fine", "Q awful"])]
    assert scored(f"{run}#f", [" fine", " awful"]).rewards == pytest.approx(expected)
