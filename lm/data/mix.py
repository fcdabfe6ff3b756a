"""A mixture of corpora: its sources, and their shares of the tokens at each step."""

import dataclasses
import os
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lm.errors import UserError, require

_ENTRY = re.compile(r"\s*(.+?)=\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?(?:/\d+)?)\s*(?:,|$)")
_FINEST = 10**6  # The denominator of a share, so that counts of rows stay within 64 bits.


class Phase(NamedTuple):
    start: int  # The first batch that is drawn by these weights.
    weights: tuple[Fraction, ...]


@dataclasses.dataclass(frozen=True)
class Mix:
    sources: tuple[str, ...]
    phases: tuple[Phase, ...]

    @classmethod
    def parse(cls, mix: str, weights: str = "") -> "Mix":
        """`mix` is `PATH=W,...`. `weights` is `W:W,STEP=W:W,...`, to replace or follow its own."""
        entries = _entries(mix)
        require(entries, f"Write data.mix as PATH=WEIGHT,PATH=WEIGHT, not as {mix!r}.")
        sources, first = zip(*entries, strict=True)
        twice = [source for source in sources if sources.count(source) > 1]
        require(not twice, f"data.mix names {''.join(twice[:1])} twice. Give it one weight.")
        given, last = {0: _weights("data.mix", first)}, -1
        for entry in filter(None, map(str.strip, weights.split(","))):
            step, _, listed = entry.rpartition("=")
            require(
                (not step or step.isdecimal()) and listed.count(":") == len(sources) - 1,
                f"data.weights has {entry!r}. Give a weight to each of the {len(sources)} sources "
                f"of data.mix, perhaps after a step, as in 800={':'.join('1' * len(sources))}.",
            )
            require(int(step or 0) > last, f"The steps of data.weights must rise: {weights}.")
            last = int(step or 0)
            given[last] = _weights("data.weights", listed.split(":"))
        return cls(sources, tuple(Phase(*phase) for phase in given.items()))

    @property
    def names(self) -> list[str]:
        """For the log: each source's file name less its suffixes, if that tells them apart."""
        short = [os.path.basename(name.rstrip("/")).partition(".")[0] for name in self.sources]
        are_clear = len(set(short)) == len(short) and all(re.match(r"\w", name) for name in short)
        return short if are_clear else list(self.sources)

    def drawn(self, rows: np.ndarray, batch_size: int, every: int = 1) -> np.ndarray:
        """`[S, N]`: of the first `rows` `[N]` of a run, how many come from each source.

        Each source in turn takes its share of the rows that those before it left. So the counts
        never fall, and are exact wherever the shares of a phase's rows are whole numbers. A row
        lasts for `every` batches.
        """
        counts = np.zeros((len(self.sources), len(rows)), np.int64)
        starts = [-(-phase.start // every) * batch_size for phase in self.phases]
        for phase, start, stop in zip(self.phases, starts, [*starts[1:], None], strict=True):
            left = np.clip(rows.astype(np.int64), start, stop) - start
            for source, weight in enumerate(phase.weights):
                if weight:
                    share = (weight / sum(phase.weights[source:])).limit_denominator(_FINEST)
                    taken = (2 * left * share.numerator // share.denominator + 1) // 2
                    counts[source] += taken
                    left = left - taken
        return counts


def sources_of(mix: str) -> list[str]:
    """The paths in `data.mix`, or none if it is not well formed."""
    return [source for source, _ in _entries(mix)]


def with_sources(mix: str, changed: Callable[[str], str]) -> str:
    """`mix`, with what `changed` makes of each path."""
    entries = _entries(mix)
    others = [(changed(source), weight) for source, weight in entries]
    return mix if others == entries else ",".join(map("=".join, others))


def _entries(mix: str) -> list[tuple[str, str]]:
    """A path may hold commas and equals signs, as `label=pos/a,b.txt` does."""
    entries, place = [], 0
    while entry := _ENTRY.match(mix, place):
        entries.append((entry[1].strip(), entry[2]))
        place = entry.end()
    return entries if place == len(mix) else []


def _weights(key: str, texts: list[str] | tuple[str, ...]) -> tuple[Fraction, ...]:
    try:
        weights = tuple(map(Fraction, texts))
    except (ValueError, ZeroDivisionError):
        raise UserError(f"The weights of {key} must be numbers, not {', '.join(texts)}.") from None
    require(
        min(weights) >= 0 < max(weights),
        f"The weights of {key} must be 0 or more, and not all 0. They are {', '.join(texts)}.",
    )
    return weights
