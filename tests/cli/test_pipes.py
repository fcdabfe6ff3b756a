"""Commands answer a pipe line by line, and read a file in full batches."""

import itertools
import json
import subprocess
import threading

import pytest
from toy_models import counted

from lm.classical import write_arpa
from lm.errors import UserError
from lm.ui.output import arriving_batches
from support import LM, call_lm, user_environment


def test_a_file_comes_in_full_batches_and_is_not_read_ahead():
    numbers = itertools.count()
    assert next(arriving_batches(numbers, "file.txt", 3)) == [0, 1, 2]
    assert next(numbers) == 3
    assert list(arriving_batches(["ab", "cd", "e"], "file.txt", 4, len)) == [["ab", "cd"], ["e"]]


def test_a_pipe_gives_what_has_arrived_and_then_its_error():
    answered = threading.Event()

    def typed():
        yield "first"
        assert answered.wait(60)
        yield "second"
        raise UserError("line 3 is damaged")

    batches = arriving_batches(typed(), "-", 16)
    assert next(batches) == ["first"]
    answered.set()
    assert next(batches) == ["second"]
    with pytest.raises(UserError, match="line 3"):
        next(batches)


@pytest.mark.parametrize("command", ["score", "generate", "correct"])
def test_each_line_is_answered_before_the_next_is_written(tmp_path, command):
    model, lines = counted("a b c\nb a\n"), ["a\n", "b é\n"]
    write_arpa(model.model, model.tokenizer, tmp_path / "model.arpa")
    (tmp_path / "lines.txt").write_text("".join(lines), "utf-8")
    arguments = [command, f"--model={tmp_path}/model.arpa", "--json"]
    expected = call_lm(*arguments, f"--input={tmp_path}/lines.txt").stdout.splitlines()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    environment = user_environment(PYTHONUNBUFFERED=None)
    with subprocess.Popen([*LM, *arguments, "--input=-"], env=environment, **pipes) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.daemon = True
        watchdog.start()
        for line, answer in zip(lines, expected, strict=True):
            print(line, end="", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline()) == json.loads(answer)
        watchdog.cancel()
    assert process.returncode == 0
