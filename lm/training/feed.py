"""Gets batches onto the devices ahead of time. A process reads only its own devices' rows."""

import collections
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

from lm.training.protocols import Batches, Tree
from lm.training.sharding import by_rows

# Batches are made in bursts, because each waking of the reader holds up a CPU's step.
FEWEST_AHEAD, BURST = 2, 16


def feed(data: Batches, cursors: Iterable[int], shuffle: int, mesh: Mesh) -> Iterator[Tree]:
    sharding = by_rows(mesh)
    on_one_cpu = mesh.size == 1 and jax.default_backend() == "cpu"

    @functools.cache
    def own_rows(count: int) -> np.ndarray:
        parts = sharding.addressable_devices_indices_map((count,)).values()
        return np.unique(np.concatenate([np.arange(count)[part] for part in parts]))

    def load(cursor: int) -> Tree:
        count = data.rows_in(cursor, shuffle)
        batch = data.batch(cursor, shuffle, own_rows(count))
        if on_one_cpu:  # The step takes NumPy's arrays sooner than they can be put on the device.
            return batch
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(sharding, x, (count, *x.shape[1:])),
            batch,
        )

    with ThreadPoolExecutor(1) as reader:
        ahead: collections.deque[Future[Tree]] = collections.deque()
        for cursor in cursors:
            ahead.append(reader.submit(load, cursor))
            if len(ahead) == FEWEST_AHEAD + BURST:
                yield from (ahead.popleft().result() for _ in range(BURST))
        while ahead:
            yield ahead.popleft().result()


def batch_shapes(data: Batches) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((data.rows_in(0, 0), *x.shape[1:]), x.dtype),
        data.batch(0, 0, np.arange(1)),
    )
