"""FlashAttention-2 (Dao, 2023) as Pallas kernels for a GPU, with a span of keys for each query.

Spans express causality, windows and packed documents alike, and a block of keys outside them is
never read. jax's own kernel has no windows, and reads the blocks of other documents.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from lm import xla

BLOCK = 64
WARPS, STAGES = 4, 3
_HIDDEN, _LOG2_E = -1e30, math.log2(math.e)

Ref = Any


class Spans(NamedTuple):
    """Each is int32 `[B, T]`. Query t sees the real keys from `first[t]` to `last[t]`."""

    first: Array  # Neither bound ever falls along T.
    last: Array
    real: Array


@jax.custom_vjp
def flash_attention(query: Array, keys: Array, values: Array, spans: Spans) -> Array:
    """Scaled queries `[B, T, H, d]` and `[B, T, G, d]` twice. `BLOCK` must divide T."""
    return _forward(query, keys, values, spans)[0]


def _forward(query: Array, keys: Array, values: Array, spans: Spans) -> tuple[Array, Any]:
    batch, length, heads, _ = query.shape
    by_head = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    out, log_totals = _launch(_output, [query, by_head], query, keys, values, *spans)
    return out, (query, keys, values, spans, out, log_totals)


def _backward(saved: Any, d_out: Array) -> tuple[Array, Array, Array, None]:
    query, keys, values, spans, out, log_totals = saved
    mean = jnp.sum(out.astype(jnp.float32) * d_out, -1).swapaxes(1, 2)
    given = query, keys, values, *spans, d_out, log_totals, mean
    (d_query,) = _launch(_query_gradient, [query], *given)
    # For each block of keys, the queries that see any of it.
    edges = jnp.arange(0, keys.shape[1], BLOCK)
    seers = (
        jnp.sum(spans.last[..., None] < edges, 1),
        jnp.sum(spans.first[..., None] < edges + BLOCK, 1),
    )
    d_keys, d_values = (
        by_head.reshape(*keys.shape[:3], -1, keys.shape[3]).sum(3)
        for by_head in _launch(_key_gradients, [query, query], *given, *seers)
    )
    return d_query, d_keys, d_values, None


flash_attention.defvjp(_forward, _backward)


def _launch(kernel: Callable[..., None], outputs: list[Any], *inputs: Array) -> list[Array]:
    """One program for each block, head and row. It sees that row's and head's part of an array."""
    batch, length, heads, _ = inputs[0].shape

    def part(x: Any) -> pl.BlockSpec:
        if x.ndim == 2:
            return pl.BlockSpec((None, x.shape[1]), lambda i, h, b: (b, 0))
        if x.ndim == 3:
            return pl.BlockSpec((None, None, length), lambda i, h, b: (b, h, 0))
        group = heads // x.shape[2]
        return pl.BlockSpec((None, length, None, x.shape[3]), lambda i, h, b: (b, 0, h // group, 0))

    return pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid=(length // BLOCK, heads, batch),
        in_specs=list(map(part, inputs)),
        out_specs=list(map(part, outputs)),
        compiler_params=triton.CompilerParams(num_warps=WARPS, num_stages=STAGES),
        interpret=xla.platform() == "cpu",
        name=f"flash{kernel.__name__}",
    )(*inputs)


def _output(
    q: Ref, k: Ref, v: Ref, first: Ref, last: Ref, real: Ref, out: Ref, log_total: Ref
) -> None:
    own = _block(pl.program_id(0))
    query, low, high = q[own, :], first[own], last[own]

    def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        (weighted, total, old_top), other = sums, _block(index)
        seen = _visible(low[:, None], high[:, None], _places(index, real)[None])
        scores = jnp.where(seen, _dot(query, k[other, :].T) * _LOG2_E, _HIDDEN)
        top = jnp.maximum(old_top, scores.max(1))
        weights, shrink = jnp.exp2(scores - top[:, None]), jnp.exp2(old_top - top)
        weighted = weighted * shrink[:, None] + _dot(weights.astype(query.dtype), v[other, :])
        return weighted, total * shrink + weights.sum(1), top

    # The top starts above `_HIDDEN`, so that a query that sees nothing gives nothing any weight.
    empty = jnp.zeros(query.shape), jnp.zeros(BLOCK), jnp.full(BLOCK, _HIDDEN / 2, jnp.float32)
    weighted, total, top = _over_blocks(low.min(), high.max() + 1, add, empty)
    total = jnp.maximum(total, 1)
    out[own, :] = (weighted / total[:, None]).astype(out.dtype)
    log_total[own] = top + jnp.log2(total)


def _query_gradient(*refs: Ref) -> None:
    q, k, v, first, last, real, d_out, log_total, mean, d_q = refs
    own = _block(pl.program_id(0))
    query, d_own, low, high = q[own, :], d_out[own, :], first[own], last[own]
    own_log_total, own_mean = log_total[own][:, None], mean[own][:, None]

    def add(index: Array, total: Array) -> Array:
        keys, values = k[_block(index), :], v[_block(index), :]
        seen = _visible(low[:, None], high[:, None], _places(index, real)[None])
        weights = jnp.where(seen, jnp.exp2(_dot(query, keys.T) * _LOG2_E - own_log_total), 0)
        d_scores = weights * (_dot(d_own, values.T) - own_mean)
        return total + _dot(d_scores.astype(keys.dtype), keys)

    total = _over_blocks(low.min(), high.max() + 1, add, jnp.zeros(query.shape))
    d_q[own, :] = total.astype(d_q.dtype)


def _key_gradients(*refs: Ref) -> None:
    q, k, v, first, last, real, d_out, log_total, mean, start, stop, d_k, d_v = refs
    number = pl.program_id(0)
    own = _block(number)
    keys, values, places = k[own, :], v[own, :], _places(number, real)[:, None]

    def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        other = _block(index)
        query, d_other = q[other, :], d_out[other, :]
        seen = _visible(first[other][None], last[other][None], places)  # [keys, queries]
        scores = _dot(keys, query.T) * _LOG2_E
        weights = jnp.where(seen, jnp.exp2(scores - log_total[other][None]), 0)
        d_scores = weights * (_dot(values, d_other.T) - mean[other][None])
        return (
            sums[0] + _dot(d_scores.astype(keys.dtype), query),
            sums[1] + _dot(weights.astype(keys.dtype), d_other),
        )

    totals = _over_blocks(start[number], stop[number], add, (jnp.zeros(keys.shape),) * 2)
    d_k[own, :], d_v[own, :] = (total.astype(d_k.dtype) for total in totals)


def _over_blocks(start: Array, stop: Array, add: Callable[..., Any], sums: Any) -> Any:
    """Folds `add` over the blocks that hold any of the tokens from `start` up to `stop`."""
    return jax.lax.fori_loop(
        jax.lax.div(start, BLOCK), jax.lax.div(stop + BLOCK - 1, BLOCK), add, sums
    )


def _block(index: Array) -> Any:
    return pl.ds(index * BLOCK, BLOCK)


def _places(index: Array, real: Ref) -> Array:
    """Where a block's keys are. Padding is at -1, outside every span."""
    return jnp.where(real[_block(index)] > 0, index * BLOCK + jnp.arange(BLOCK), -1)


def _visible(first: Array, last: Array, places: Array) -> Array:
    return (first <= places) & (places <= last)


_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
