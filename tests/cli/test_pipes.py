"""Commands answer a pipe line by line, and read a file in full batches."""

import itertools
import threading

import pytest

from lm.errors import UserError
from lm.ui.output import arriving_batches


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
