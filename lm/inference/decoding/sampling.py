"""Greedy, ancestral, temperature, top-k and nucleus decoding."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from lm.errors import require
from lm.inference.decoding import host
from lm.inference.decoding.search import (
    DEAD_END,
    Decoding,
    Hypothesis,
    Limits,
    each_row,
    explore,
    last,
    written,
)
from lm.inference.protocol import Array, LanguageModel


def sample(
    model: LanguageModel,
    prompts: Sequence[np.ndarray],
    decoding: Decoding | Sequence[Decoding],
    ends: Sequence[int] = (),
    banned: Sequence[int] = (),
    limits: Sequence[int] | np.ndarray | None = None,
    draws: Sequence[int] | None = None,
) -> list[Hypothesis]:
    """One continuation of each prompt, which does not depend on the rest of the batch.

    Args:
      prompts: Ids of any lengths. An empty one is a spare row, which fills a batch to its shape.
      decoding: The settings of all the rows, or of each.
      ends: The tokens that end a continuation.
      banned: The tokens that are never chosen.
      limits: The most tokens for each row, in place of `decoding.max_tokens`.
      draws: A number for each row. Rows differ in their luck if these or their prompts differ.
    """
    results = last(sample_gradually(model, prompts, decoding, ends, banned, limits, draws, False))
    require(all(np.isfinite(result.logprob) for result in results), DEAD_END)
    return results


def sample_gradually(
    model: LanguageModel,
    prompts: Sequence[np.ndarray],
    decoding: Decoding | Sequence[Decoding],
    ends: Sequence[int] = (),
    banned: Sequence[int] = (),
    limits: Sequence[int] | np.ndarray | None = None,
    draws: Sequence[int] | None = None,
    watched: bool = True,
) -> Iterator[list[Hypothesis]]:
    """`sample`, as it stands every few tokens. A row at a dead end has no finite `logprob`."""
    search = Samples.of(model.vocab_size, prompts, decoding, ends, banned, limits, draws)
    if len(prompts) == 1 and hasattr(model, "speculate"):
        return map(Samples.hypotheses, model.speculate(prompts[0], search))
    return map(Samples.hypotheses, explore(model, prompts, search, watched))


def sampling_distribution(
    logprobs: np.ndarray, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
) -> np.ndarray:
    """`[V]` -> probabilities `[V]`: tempered, cut to the `top_k`, then cut to a mass of `top_p`.

    A temperature of 0 is greedy, and a `top_k` of 0 keeps all.
    """
    decoding = Decoding(temperature=temperature, top_k=top_k if temperature else 1, top_p=top_p)
    with np.errstate(over="ignore"):
        weights = np.exp(_Shaping.of([decoding]).logits(np.array([logprobs], float), host)[0])
    return weights / weights.sum()


class _Shaping(NamedTuple):
    """Arrays `[B, 1]`, so that other values are the same program. A cut that is None is free."""

    temperature: Array
    top_k: Array | None  # Each of the two is infinite in a row that does not use it.
    top_p: Array | None

    @classmethod
    def of(cls, settings: Sequence[Decoding]) -> Self:
        columns = [[d.temperature, min(d.top_k, 2**31), d.top_p] for d in settings]
        temperature, top_k, top_p = np.array(columns, float).T[..., None]
        return cls(
            np.where(temperature > 0, temperature.clip(1e-30, 1e30), 0),
            np.where(top_k > 0, top_k, np.inf) if top_k.any() else None,
            np.where(top_p < 1, top_p.clip(1e-30), np.inf) if (top_p < 1).any() else None,
        )

    def logits(self, logprobs: Array, backend: ModuleType) -> Array:
        """`[B, V]` -> the logits to draw from, of which the largest is 0."""
        xp, gaps = backend.xp, abs(logprobs.max(1, keepdims=True) - logprobs)
        logits = -gaps / xp.where(self.temperature > 0, self.temperature, 1)
        if self.top_k is not None:
            kept = _leading(gaps, xp.ones_like(gaps), self.top_k, backend)
            logits = xp.where(kept, logits, -xp.inf)
        if self.top_p is not None:
            weights = xp.exp(logits)
            wanted = self.top_p * weights.sum(1, keepdims=True)
            logits = xp.where(_leading(gaps, weights, wanted, backend), logits, -xp.inf)
        return logits


def _leading(gaps: Array, weights: Array, wanted: Array, backend: ModuleType) -> Array:
    """Marks the fewest tokens, from the smallest gap up, whose `weights` reach `wanted`.

    Sorting a vocabulary can take as long as a network's step. So this finds the last gap one bit
    at a time, since the bits of floats that are not negative are in the order of their values.
    """
    xp = backend.xp
    bits = gaps.astype(xp.float32).view(xp.int32)

    def weight_before(edge: Array) -> Array:
        return (weights * (bits < edge)).sum(1, keepdims=True)

    def next_bit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        edge, bit = carry
        return xp.where(weight_before(edge | bit) < wanted, edge | bit, edge), bit >> 1

    first = xp.zeros((len(gaps), 1), xp.int32), xp.int32(1 << 30)
    edge, _ = backend.loop(lambda carry: carry[1] > 0, next_bit, first)
    tied = weights * (bits == edge)  # Of equals, the lower ids come first.
    fits = weight_before(edge) + (xp.cumsum(tied, 1) - tied) < wanted
    return (bits < edge) | ((bits == edge) & fits)


class Samples(NamedTuple):
    """A batch that is being sampled. As in a model's state, `put_rows` can replace a row."""

    limits: Limits
    shaping: _Shaping
    seeds: Array  # [B, 2]
    steps: Array  # [B]
    done: Array  # [B]
    tokens: Array  # [B, L], of which a row's first `steps` count.
    logprobs: Array  # [B]
    parents: None = None

    @classmethod
    def of(
        cls,
        vocab_size: int,
        prompts: Sequence[np.ndarray],
        decoding: Decoding | Sequence[Decoding],
        ends: Sequence[int] = (),
        banned: Sequence[int] = (),
        lengths: Sequence[int] | np.ndarray | None = None,
        draws: Sequence[int] | None = None,
    ) -> Self:
        rows = len(prompts)
        settings, draws = each_row(decoding, rows), [0] * rows if draws is None else draws
        seeds = [
            np.random.SeedSequence([own.seed, draw, len(prompt), *prompt]).generate_state(2)
            for prompt, own, draw in zip(prompts, settings, draws, strict=True)
        ]
        limits = Limits.of(vocab_size, prompts, settings, ends, banned, lengths)
        return cls(
            limits,
            _Shaping.of(settings),
            np.stack(seeds),
            steps=np.zeros(rows, np.int32),
            done=limits.lengths <= 0,
            tokens=limits.blank(),
            logprobs=np.zeros(rows),
        )

    def advance(self, logprobs: Array, backend: ModuleType) -> Self:
        xp, limits = backend.xp, self.limits
        logprobs = limits.applied(logprobs, self.steps, backend)
        # The largest logit after Gumbel noise is a fair draw, and one that rounding rarely changes.
        random = (self.shaping.temperature[:, 0] > 0) & ~self.done
        noise = backend.gumbel(self.seeds, self.steps, logprobs.shape[1], needed=random)
        token = (self.shaping.logits(logprobs, backend) + noise).argmax(1).astype(xp.int32)
        chosen = logprobs[xp.arange(len(token)), token]
        added = ~self.done & xp.isfinite(chosen)
        steps = self.steps + added
        return self._replace(
            limits=limits.after(token, slice(None), xp),
            steps=steps,
            done=~added | (token[:, None] == limits.ends).any(1) | (steps >= limits.lengths),
            tokens=written(self.tokens, self.steps, token, xp),
            logprobs=self.logprobs + xp.where(self.done, 0, chosen),
        )

    def hypotheses(self) -> list[Hypothesis]:
        ends, tokens = np.asarray(self.limits.ends), np.asarray(self.tokens)
        rows = zip(tokens, self.steps.tolist(), self.logprobs.tolist(), ends, strict=True)
        return [Hypothesis.of(row[:steps], total, total, own) for row, steps, total, own in rows]
