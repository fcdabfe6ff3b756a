"""Checks a causal mixer or a whole decoder against the laws that scores and samples rely on."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from lm.errors import require
from lm.layers import Block, Context, Positions, Stack, State
from lm.layers.positions import position_encoding

__all__ = ["BrokenLaw", "check_decoder", "check_mixer"]

_ROWS = 4
_CHUNK = 5

_Step = Callable[[np.ndarray, np.ndarray, State], tuple[Array, State]]


class BrokenLaw(AssertionError):
    def __init__(self, law: str, finding: str):
        super().__init__(law, finding)
        self.law = law

    def __str__(self) -> str:
        return 'It breaks the law "{}": {}.'.format(*self.args)


def check_decoder(
    decoder: nn.Module, *, packed: bool = True, tolerance: float = 1e-4, **inputs: Any
) -> None:
    """Raises `BrokenLaw` for the first of these that a whole network's logits break.

    causal: a change to a later token changes no earlier output.
    rows: a row's output does not depend on the rest of the batch.
    padding: nor on the padding after it.
    documents: nor, if rows are `packed`, on an earlier document in its row.

    It reads 4 rows of `decoder.context` tokens. `inputs` go to `read`, as a `memory` does.
    """
    rng, length = np.random.default_rng(0), decoder.context
    tokens, other = rng.integers(decoder.vocab_size, size=(2, _ROWS, length))
    count, cuts = _count(tokens), _cuts(length)

    def logits(decoder: nn.Module, tokens: Array, positions: Array) -> Any:
        with jax.default_matmul_precision("highest"):
            return decoder.logits(decoder.read(tokens, positions, **inputs).final)

    initial = jax.jit(nn.init(logits, decoder))(jax.random.key(0), tokens, count)
    apply = jax.jit(nn.apply(logits, decoder))
    noisy = jax.tree.map(functools.partial(_perturbed, rng), initial["params"])
    for params in (noisy, initial["params"]):  # Noise may take a weight out of its domain.
        run = functools.partial(apply, {"params": params})
        if np.isfinite(reference := np.asarray(run(tokens, count))).all():
            break
    _hold(np.isfinite(reference).all(), "finite", "the output is not finite")

    def expect(law: str, what: str, y: Any, wanted: Any, where: np.ndarray) -> None:
        if where.any():
            _expect(tolerance, law, what, np.asarray(y)[where], np.asarray(wanted)[where])

    earlier, first = count < cuts, np.broadcast_to(np.arange(_ROWS)[:, None] % 2 == 1, count.shape)
    y = run(np.where(earlier, tokens, other), count)
    expect("causal", "changing later tokens", y, reference, earlier)
    expect("rows", "another row", run(np.where(first, tokens, other), count), reference, first)
    expect("padding", "padding", run(tokens, np.where(earlier, count, -1)), reference, earlier)
    if packed:
        two = np.where(earlier, count, count - cuts)
        y = run(np.where(earlier, other, tokens), two)
        expect("documents", "an earlier document", y, run(tokens, two), ~earlier)


def check_mixer(
    mixer: nn.Module,
    *,
    positions: str | Positions = "none",
    width: int = 16,
    length: int = 24,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> None:
    """Raises `BrokenLaw`, an `AssertionError`, for the first law that `mixer` breaks.

    causal: a change to a later token changes no earlier output.
    batch first: every leaf of the state has the batch first, so beam search can gather rows.
    chunks: any split into chunks equals one pass, and the state keeps its shapes.
    padding: padding changes nothing, wherever it is.
    documents: position 0 forgets the earlier document.

    The mixer reads rows of `length` vectors of `width`, under the encoding `positions`. Make
    `length` greater than any window that it has. Noise is added to its initial weights, since a
    layer that starts at zero keeps every law. `tolerance` is a share of the largest output.

    >>> check_mixer(LocalAttention(window=5), positions="rotary")
    """
    require(length >= 8, f"The length must be at least 8, not {length}.")
    rng = np.random.default_rng(seed)
    block = Block(mixer, norm="none", residual=False, parent=None)
    stack = Stack([block], position_encoding(positions, causal=True), length, parent=None)
    x = rng.standard_normal((_ROWS, length, width), np.float32)

    def empty(capacity: int) -> State:
        return stack.init_state(_ROWS, width, capacity, jnp.float32)

    try:
        initial = jax.jit(stack.init)(jax.random.key(seed), x, empty(0), Context(_count(x)))
    except (TypeError, ValueError):
        _check_batch_first(empty(length))  # The likely cause of shapes that do not fit.
        raise
    variables = jax.tree.map(functools.partial(_perturbed, rng), initial)

    @jax.jit
    def apply(variables: Any, x: Array, positions: Array, state: State) -> tuple[Array, State]:
        with jax.default_matmul_precision("highest"):
            stacked: Any = stack.apply(variables, x, state, Context(positions))
        return stacked.layers[-1], stacked.state

    _check_laws(functools.partial(apply, variables), empty, x, tolerance, rng)


def _check_laws(
    step: _Step,
    empty: Callable[[int], State],
    x: np.ndarray,
    tolerance: float,
    rng: np.random.Generator,
) -> None:
    length = x.shape[1]
    count, other = _count(x), rng.standard_normal(x.shape, np.float32)
    cuts = _cuts(length)

    def one_pass(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.asarray(step(x, positions, empty(0))[0])  # With no capacity, as in training.

    expect = functools.partial(_expect, tolerance)
    reference = one_pass(x, count)
    _hold(np.isfinite(reference).all(), "finite", "the output is not finite")
    earlier = count < cuts
    y = one_pass(np.where(earlier[..., None], x, other), count)
    expect("causal", "changing later tokens", y[earlier], reference[earlier])
    _check_batch_first(empty(length))

    splits = {"token by token": (1,), "in uneven chunks": (_CHUNK, 1, _CHUNK)}
    for how, sizes in splits.items():
        expect("chunks", f"reading {how}", _in_chunks(step, empty, x, count, sizes), reference)

    head, tail, rows = slice(_CHUNK), slice(_CHUNK, _CHUNK + 1), np.array([2, 0, 0, 1])
    state = step(x[:, head], count[:, head], empty(length))[1]
    state = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], state)
    y = np.asarray(step(x[rows, tail], count[:, tail], state)[0])
    expect("batch first", "gathering the state's rows", y, reference[rows, tail])

    # Each layout places the first tokens of `x` among others, and wants their outputs unchanged.
    gap, scattered = length // 3, rng.permutation(length) >= length // 3
    real = np.stack([count[0] >= gap, count[0] // gap != 1, count[0] < length - gap, scattered])
    padded = np.where(real, real.cumsum(1) - 1, -1)
    packed = np.where(earlier, count, count - cuts)
    both = np.where(real & (padded >= _CHUNK - 1), padded - (_CHUNK - 1), padded)
    for law, what, positions, ours in (
        ("padding", "padding", padded, real),
        ("documents", "an earlier document", packed, ~earlier),
        ("documents", "an earlier document with padding", both, padded >= _CHUNK - 1),
    ):
        place = np.arange(_ROWS)[:, None], positions
        laid_out, wanted = np.where(ours[..., None], x[place], other), reference[place][ours]
        expect(law, f"{what}, in one pass,", one_pass(laid_out, positions)[ours], wanted)
        for how, sizes in splits.items():
            y = _in_chunks(step, empty, laid_out, positions, sizes)
            expect(law, f"{what}, read {how},", y[ours], wanted)


def _in_chunks(
    step: _Step,
    empty: Callable[[int], State],
    x: np.ndarray,
    positions: np.ndarray,
    sizes: tuple[int, ...],
) -> np.ndarray:
    """Reads chunks of `sizes` in turn. The remainder goes singly, to compile no other shape."""
    length, turns = x.shape[1], itertools.cycle(sizes)
    state, outputs, start = empty(length), [], 0
    shapes = _shapes(state)
    while start < length:
        size = next(turns)
        part = slice(start, start + size if start + size <= length else start + 1)
        y, state = step(x[:, part], positions[:, part], state)
        _check_batch_first(state)
        _hold(_shapes(state) == shapes, "chunks", f"the state {shapes} became {_shapes(state)}")
        outputs.append(y)
        start = part.stop
    return np.concatenate(outputs, 1)


def _check_batch_first(state: State) -> None:
    for shape in map(np.shape, jax.tree.leaves(state)):
        found = f"a leaf of the state has shape {shape} for a batch of {_ROWS}"
        _hold(shape[:1] == (_ROWS,), "batch first", found)


def _expect(tolerance: float, law: str, what: str, y: np.ndarray, wanted: np.ndarray) -> None:
    error = np.abs(y - wanted).max() / max(np.abs(wanted).max(), np.finfo(np.float32).tiny)
    _hold(error <= tolerance, law, f"{what} changed the output by {error:.2g} of its size")


def _hold(condition: object, law: str, finding: str) -> None:
    if not condition:  # Not `assert`, which python -O removes.
        raise BrokenLaw(law, finding)


def _shapes(state: State) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(state)]


def _cuts(length: int) -> np.ndarray:
    """For each row, where its later part begins."""
    return np.array([[1], [_CHUNK], [length // 2], [length - 1]]).clip(1, None)


def _count(x: np.ndarray) -> Any:
    return np.tile(np.arange(x.shape[1], dtype=np.int32), (len(x), 1))


def _perturbed(rng: np.random.Generator, weights: Array) -> np.ndarray:
    scale = 0.5 * weights.shape[-2] ** -0.5 if weights.ndim > 1 else 0.1
    return np.asarray(weights) + scale * rng.standard_normal(weights.shape, np.float32)
