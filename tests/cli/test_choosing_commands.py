"""choose, correct and score's words, on an n-gram model."""

import json
import os
import pty
import re
import subprocess

import pytest

import lm
from support import LM, call_lm, made_up_prose, user_environment


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("choosing")
    (home / "train.txt").write_text(made_up_prose(400))
    config = lm.load_config("text:ngram")
    config.data.update(train=f"{home}/train.txt", split="lines")
    config.tokenizer.kind, config.model.order = "words", 3
    lm.train(config, home / "run")
    return home / "run"


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line, *more, **kw: call_lm(*line.split(), f"--model={run}", *more, **kw)


def rows(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_choices_from_flags(command, run):
    line = "choose --choice=owl --choice=sees", "--context=the old ship"
    [row] = rows(command(*line, "--json"))
    wholes = lm.score(lm.load(run), ["the old ship owl", "the old ship sees"])
    assert row["logprob"] == pytest.approx([scored.logprobs[3] for scored in wholes])
    assert (row["choice"], row["text"], row["tokens"]) == (1, "sees", [1, 1])
    assert re.search(r"^\* +sees", command(*line).stdout, re.MULTILINE)


def test_a_file_gives_a_line_for_each_question_and_the_accuracy(command):
    pairs = [
        ("the owl sees the cat .", "the sees owl the cat ."),
        ("x\x1b", "the cat sees the owl ."),
    ]
    text = "".join(json.dumps({"good": good, "bad": bad}) + "\n" for good, bad in pairs)
    done = command("choose --input=- --by=per_token", input=text)
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == ["0", "1"]
    assert "accuracy 0.5" in done.stderr
    [summary] = rows(command("choose --input=- --by=per_token --summary --json", input=text))
    assert summary["examples"] == 2 and summary["accuracy"] == summary["accuracy_per_token"] == 0.5


def test_prompting_classifies_with_examples_and_by_vote(command, tmp_path):
    (tmp_path / "a.txt").write_text("verb ||| the owl\nnoun ||| the red\nverb ||| the ship\n")
    line = "choose --input=a.txt --labels=noun=cat,verb=sees --template={text} --json"
    for more in ("", "--examples=a.txt --shots=2"):
        assert [row["label"] for row in rows(command(f"{line} {more}"))] == ["verb", "noun", "verb"]
    voted = rows(command(f"{line} --reason --samples=3 --max_tokens=2 --opening= --closing=the"))
    assert [(row["votes"], len(row["reasonings"])) for row in voted] == [([3, 0], 3)] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("choose", "either --input"),
        ("choose --choice=a", "two choices or more"),
        ("choose --choice=a --choice=b --shots=2", "--shots needs --examples"),
        ("choose --choice=a --choice=b --summary", "needs answers"),
        ("choose --choice=a --choice=b --reason --temperature=-1", "temperature must be"),
        ("choose --input=missing.jsonl", "does not exist"),
        ("correct", "either --input"),
        ("correct --text=a --edit_cost=-1", "edit_cost must be"),
    ],
)
def test_mistakes_exit_with_a_message(command, line, message):
    assert message in command(line, status=2).stderr


def test_correct_annotates_applies_or_gives_json(command):
    text = "the owl sees the gardn .\n\nthe cat sees the owl .\n"
    assert command("correct --input=- --apply", input=text).stdout == text.replace("dn", "den")
    assert "the [gardn -> garden +" in command("correct --input=-", input=text).stdout
    [mark] = rows(command("correct --input=- --json", input=text))[0]["marks"]
    assert (mark["start"], mark["end"], mark["suggestions"][0]["word"]) == (17, 22, "garden")


def test_score_gives_words(command):
    [row] = rows(command("score --input=- --tokens --json", input="the Zebra\n"))
    assert (row["words"], row["word_logprobs"]) == (["the", "Zebra", "</s>"], row["logprobs"])
    assert "\tZebra -" in command("score --input=- --words", input="the Zebra\n").stdout


@pytest.mark.parametrize(("no_colour", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_is_refused(run, no_colour, coloured):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*LM, "score", f"--model={run}", "--input=-", "--tokens"],
        input=b"the [blink]\x1b[2J\n",
        stdout=theirs,
        env=user_environment(TERM="xterm", NO_COLOR=no_colour),
        check=True,
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16).decode()
    assert ("\x1b[32mthe" in shown, bool(re.search(r"3[13]m\[blink", shown))) == (
        coloured,
        coloured,
    )
    assert "[blink]\\x1b[2J" in shown and "bits" in shown
