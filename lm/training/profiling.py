"""A profiler's trace of a few training steps."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator

import jax

from lm import storage
from lm.training.journal import Row

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def profile(folder: storage.PathLike | None) -> Iterator[list[Callable[[Row], None]]]:
    """Hooks for `train` that trace from its first logged row, when all is compiled, to the next."""
    rows = itertools.count()

    def hook(row: Row) -> None:
        if (number := next(rows)) == 0:
            tracing.callback(_log.info, "The trace is in %s. Open it in XProf or Perfetto.", folder)
            tracing.enter_context(jax.profiler.trace(str(folder), create_perfetto_trace=True))
        elif number == 1:
            tracing.close()

    with contextlib.ExitStack() as tracing:
        yield [hook] if folder else []
