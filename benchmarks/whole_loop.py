"""`lm train`, with its batches, logs, validation and checkpoints, beside its step alone.

The real command runs once, and is frozen while the bare step has its turn. So what it does in the
background, such as saving, is done in its own time.
"""

import itertools
import multiprocessing.util
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sides import LM, CannotRun, Options, Row, Side, Work, compare, take_turns
from turns import load_as_the_command, random_batch, trainer_steps

import lm

RECIPE = "shakespeare"
# Looking takes a core from the run. What a turn overshoots by, the next has less to do.
POLL_SECONDS = 0.05


def bare_steps(steps: int) -> Work:
    from lm.config import build
    from lm.experiment.assembly import stepper_for
    from lm.experiment.run import read_data
    from lm.problem import Setup, Start
    from lm.training.loop import batch_shapes

    config = load_as_the_command(RECIPE)
    config, data = read_data(config)
    plan = build(config.problem).plan(Setup.of(config), data, Start(None, {}, None))
    stepper = stepper_for(config, plan.task, batch_shapes(plan.batches), config.train.steps)
    batch = random_batch(config.train.batch_size, config.data.context, plan.tokenizer.vocab_size)
    take = trainer_steps(stepper, batch)[0]
    return lambda: take(steps)


def validation_share(config: Any, steps: int) -> int:
    """As many batches as the recipe validates on for each `steps` of training."""
    from lm.problem.corpora import open_corpora

    train = config.train
    batches = open_corpora(config).valid.summary.bytes / train.batch_size / config.data.context
    return max(round(min(batches, train.eval_batches or batches) * steps / train.eval_every), 1)


def command(folder: Path, turn: int, last_step: int, settings: dict[str, int]) -> Work:
    """Each turn lets `lm train` run until it has logged `turn` more steps."""
    flags = [f"--config.train.{key}={value}" for key, value in settings.items()]
    words = [*LM, "train", f"--config={RECIPE}", f"--workdir={folder / 'run'}", *flags]
    log, metrics = folder / "log", folder / "run" / "metrics.jsonl"
    with log.open("w") as file:
        process = subprocess.Popen(words, stdout=file, stderr=file)
    multiprocessing.util.Finalize(process, process.kill, exitpriority=0)  # A side has no `atexit`.
    steps = itertools.count(turn, turn)

    def work() -> None:
        process.send_signal(signal.SIGCONT)
        step = next(steps)
        while not (metrics.exists() and b'"step": %d,' % step in metrics.read_bytes()):
            if process.poll() is not None:
                raise CannotRun(f"The run ended before step {step}:\n{log.read_text()[-2000:]}")
            time.sleep(POLL_SECONDS)
        process.send_signal(signal.SIGSTOP)
        if step == last_step:  # Its memory is told only once it has ended.
            process.kill()
            process.wait()

    return work


def rows(options: Options) -> Iterator[Row]:
    """A round is some short turns, among them one with a validation and a checkpoint."""
    config = lm.load_config(RECIPE)
    turn, period = (10, 20) if options.tiny else (50, config.train.checkpoint_every)
    rounds = options.rounds(5) + 1  # The first compiles the validation, and does not count.
    settings = {
        "steps": (rounds + 1) * period,
        "checkpoint_every": period,
        "eval_every": period,
        "eval_batches": validation_share(config, period),
    }
    last_step = turn + rounds * period
    with (
        Side(command, options.scratch, turn, last_step, settings) as ours,
        Side(bare_steps, turn) as bare,
    ):
        take_turns([ours, bare], rounds * period // turn)
    for side in (ours, bare):
        side.seconds = np.reshape(side.seconds, (rounds, -1)).mean(1)[1:].tolist()
    yield compare(f"lm train, {turn} steps of {RECIPE}", "its bare step", 0.95, ours, bare)
