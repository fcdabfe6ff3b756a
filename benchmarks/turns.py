"""What the benchmarks share: the trainer's own step, and timing two sides in turns."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sides import SETTLE_SECONDS

Steps = Callable[[int], float]  # Trains for that many steps, and gives the last loss.


def load_as_the_command(name: str, overrides: dict[str, Any] | None = None) -> Any:
    """A config, with this process set up for it as `lm train` would be."""
    from lm.cli.train import set_up_process

    gc.set_threshold(50_000)
    return set_up_process(name, overrides)


def random_batch(rows: int, length: int, vocab_size: int) -> Any:
    from lm.data import TokenBatch

    tokens = np.random.default_rng(0).integers(vocab_size, size=(rows, length + 1), dtype=np.int32)
    return TokenBatch(tokens[:, :-1], tokens[:, 1:], np.indices((rows, length), np.int32)[1])


def trainer_steps(
    stepper: Any, batch: Any, params: Any = None
) -> tuple[Steps, dict[str, np.ndarray]]:
    """The step that `lm train` takes, again and again on one batch, and its first weights."""
    import jax

    from lm.training.sharding import by_rows
    from lm.training.step import Controls
    from lm.training.trees import named

    jax.set_mesh(stepper.mesh)
    state, counter, signals = stepper.init(params), itertools.count(), stepper.signals(0)
    batch = jax.device_put(batch, by_rows(stepper.mesh))

    def steps(count: int) -> float:
        nonlocal state
        for step in itertools.islice(counter, count):
            state, report = stepper.train(state, batch, Controls(np.int32(step)), signals)
        jax.block_until_ready(state)
        return float(report.metrics["loss"].value)

    return steps, {name: np.array(x) for name, x in named(state.params).items()}


def seconds(work: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(sides: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """Seconds, `[rounds, sides]`. Each side must wait for its own results."""
    return np.array([[seconds(side) for side in sides] for _ in range(rounds)])


def ratio(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    """The peer's time over ours, so that higher is better."""
    ratios = (theirs / ours).round(3).tolist()
    return {"median_ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}
