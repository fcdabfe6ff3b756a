"""Progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

from lm.training.journal import Row

_SECONDS_PER_LINE = 5.0

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def show_progress(steps: int) -> Iterator[Callable[[Row], None]]:
    """Gives a hook for `train`."""
    bar = rich.progress.Progress(
        rich.progress.BarColumn(20),
        rich.progress.TextColumn("{task.description}"),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task, on_terminal = bar.add_task("compiling", total=steps), sys.stderr.isatty()
    first: tuple[int, float] | None = None
    last_line = -_SECONDS_PER_LINE

    def show(row: Row) -> None:
        nonlocal first, last_line
        step, now = row["step"], time.monotonic()
        text = f"step {step}/{steps}  loss {row['loss']:.4f}"
        text += f"  {row['tokens_per_second']:,.0f} tokens/s, {row['share_of_peak']:.0%} of peak"
        if first is None or step <= first[0]:
            first = step, now
        else:
            left = (now - first[1]) / (step - first[0]) * (steps - step)
            text += f"  {datetime.timedelta(seconds=round(left))} left"
        bar.update(task, completed=step, description=text)
        if "valid_loss" in row:
            _log.info("%s  valid_loss %.4f", text, row["valid_loss"])
        elif not on_terminal and now - last_line >= _SECONDS_PER_LINE:
            _log.info("%s", text)
            last_line = now

    with bar if on_terminal else contextlib.nullcontext():
        yield show
