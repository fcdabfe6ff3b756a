"""Windows from several token stores, in the shares of a mixture."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from lm.data.batches.windows import TokenBatch, TrainingWindows, ValidationWindows
from lm.data.mix import Mix
from lm.data.store import TokenStore


@dataclasses.dataclass(frozen=True)
class MixedWindows:
    """Endless batches. Each source is read as `TrainingWindows` reads it, at a pace of its own.

    With `carry`, a row stays in one source for `restart_every` batches, and then begins anew.
    """

    mix: Mix
    stores: Sequence[TokenStore]
    bos_id: int
    batch_size: int
    context: int
    carry: bool = False
    seed: int = 0
    restart_every: int = 0
    samples: int = 1  # How many times a store holds its text.

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self.batch_size

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> TokenBatch:
        stretch, part = divmod(cursor, self._span)
        before, after = (self._drawn(stretch * self.batch_size + rows + n) for n in (0, 1))
        length, restart_every = self._span * self.context, self.carry or self.restart_every
        whole = np.empty((len(TokenBatch._fields), len(rows), length), np.int32)
        for source, store in enumerate(self.stores):
            if (is_its := after[source] > before[source]).any():
                seed = self.seed * len(self.stores) + source
                windows = TrainingWindows(store, self.bos_id, 1, length, False, seed, restart_every)
                whole[:, is_its] = windows.batch(0, shuffle, before[source, is_its])
        return TokenBatch(*whole[:, :, part * self.context : (part + 1) * self.context].copy())

    def figures(self, cursor: int) -> dict[str, float]:
        """How often each source has been read, before batch number `cursor`."""
        stretch, part = divmod(cursor, self._span)
        done, begun = self._drawn(np.array([stretch, stretch + 1]) * self.batch_size).T
        tokens = (done * self._span + (begun - done) * part) * self.context * self.samples
        each = zip(self.mix.names, tokens.tolist(), self.stores, strict=True)
        return {f"epochs/{name}": count / len(store) for name, count, store in each}

    @property
    def _span(self) -> int:
        return self.restart_every if self.carry else 1

    def _drawn(self, rows: np.ndarray) -> np.ndarray:
        return self.mix.drawn(rows, self.batch_size, self._span)


@dataclasses.dataclass(frozen=True)
class MixedValidation:
    """One source's batches after another's. The trainer measures each of the `parts` apart."""

    parts: Mapping[str, ValidationWindows]

    @property
    def batch_size(self) -> int:
        return next(iter(self.parts.values())).batch_size

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def rows_in(self, cursor: int, shuffle: int) -> int:
        return self.batch_size

    def batch(self, cursor: int, shuffle: int, rows: np.ndarray) -> TokenBatch:
        for part in self.parts.values():
            if cursor < len(part):
                return part.batch(cursor, shuffle, rows)
            cursor -= len(part)
        raise IndexError("There are no more validation batches.")
