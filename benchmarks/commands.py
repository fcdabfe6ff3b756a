"""What the commands add to the work itself: `lm --help`, and a second start."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sides import LM, CannotRun, Options, Row, Side, Work, compare, run, take_turns

RECIPE = "shakespeare"


def program(*command: str) -> Work:
    return lambda: run(*command)


def help_rows(options: Options) -> Iterator[Row]:
    with (
        Side(program, *LM, "--help") as ours,
        Side(program, sys.executable, "-c", "import jax") as theirs,
    ):
        take_turns([ours, theirs], options.rounds(5))
    yield compare("lm --help", "import jax", 1 / 0.3, ours, theirs)


def start(folder: Path) -> Work:
    """Each turn is a new run with the same cache, and gives how many programs it compiled."""
    cache = folder / "compiled"
    flags = f"--config={RECIPE}", "--config.train.steps=10", "--json"
    every = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}

    def work() -> int:
        before = set(cache.glob("*"))
        run(*LM, "train", *flags, f"--workdir={tempfile.mkdtemp(dir=folder)}", **every)
        return len(set(cache.glob("*")) - before)

    return work


def start_rows(options: Options) -> Iterator[Row]:
    with (
        Side(start, options.scratch, warm_up=False) as first,
        Side(start, options.scratch, warm_up=False) as second,
    ):
        take_turns([first, second], 1)
    if second.result or not first.result:
        raise CannotRun(f"Two starts compiled {first.result} and then {second.result} programs.")
    notes = {"programs_compiled": second.result, "at_the_first_start": first.result}
    yield compare(f"a second start of {RECIPE}", "the first", 1.0, second, first, **notes)
