"""Linear attention with a decay, and perhaps the delta rule, computed a chunk at a time.

Each head has a memory `S`, a `[K, V]` matrix. For a token with the decay `a`:

    S = a S + outer(k, u)    where u = v, or under the delta rule u = beta (v - k (a S))
    y = q S

Within a chunk that is masked attention, so only the chunks are taken in turn (Dao and Gu, 2024;
Yang et al., 2025). In the subscripts, `n` counts chunks, `i` and `j` the tokens of one, `g` the
groups of heads that share queries and keys, and `r` the heads of a group.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lm.layers.device import pinned, to_float32


class Tokens(NamedTuple):
    query: Array  # [B, T, G, K]
    key: Array  # [B, T, G, K]
    value: Array  # [B, T, G, R, V]
    log_decay: Array  # [B, T, G, R], in float32, and at most 0.
    strength: Array  # [B, T, G, R], in float32: a factor on what is written.


def linear_attention(
    tokens: Tokens, memory: Array, positions: Array, chunk: int, delta_rule: bool
) -> tuple[Array, Array]:
    """Gives `[B, T, G, R, V]` and the next `memory`, `[B, G, K, R, V]`, both in float32.

    Position 0 empties the memory, and position -1 leaves it as it is.
    """
    real, length = (positions >= 0)[..., None, None], positions.shape[1]
    tokens = tokens._replace(
        log_decay=jnp.where(real, tokens.log_decay, 0), strength=jnp.where(real, tokens.strength, 0)
    )
    if length == 1:
        return _one_token(tokens, memory, positions[:, 0] == 0, delta_rule)
    chunk = min(chunk, length)

    def split(x: Array) -> Array:  # [B, T, G, ...] -> [N, B, G, C, ...]
        x = jnp.pad(x, [(0, 0), (0, -length % chunk), *[(0, 0)] * (x.ndim - 2)])
        return pinned(jnp.moveaxis(x.reshape(len(x), -1, chunk, *x.shape[2:]), (1, 2), (0, 3)))

    starts = split(positions[..., None] == 0)
    y, memory = _in_chunks(jax.tree.map(split, tokens), memory, starts, delta_rule)
    y = jnp.moveaxis(y, (0, 3), (1, 2))
    return pinned(y.reshape(len(y), -1, *y.shape[3:])[:, :length]), memory


def _one_token(tokens: Tokens, memory: Array, starts: Array, delta: bool) -> tuple[Array, Array]:
    query, key, value, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in tokens)
    query, key = query[..., None, None], key[..., None, None]
    decay = jnp.where(starts[:, None, None], 0, jnp.exp(log_decay))
    memory = decay[:, :, None, :, None] * memory
    if delta:
        value -= (key * memory).sum(2)
    memory += key * (strength[..., None] * value)[:, :, None]
    return (query * memory).sum(2)[:, None], memory


def _in_chunks(tokens: Tokens, memory: Array, starts: Array, delta: bool) -> tuple[Array, Array]:
    """The leaves of `tokens` are `[N, B, G, C, ...]`, as is the output."""
    query, key, value, log_decay, strength = tokens
    dtype = value.dtype
    between, from_start, to_end = _decays(log_decay, starts)
    written, erased = strength[..., None] * value, None
    if delta:
        written, erased = _delta_rule(key, written, strength, between, from_start)

    def step(memory: Array, chunk: Any) -> tuple[Array, Any]:
        key, written, erased, to_end, kept = chunk
        if erased is not None:
            written -= to_float32("bgjrk,bgkrv->bgjrv", erased, memory)
        added = to_float32("bgkj,bgjrv->bgkrv", key, to_end[..., None] * written)
        return kept * memory + added, (memory.astype(dtype), written.astype(dtype))

    kept = from_start[:, :, :, -1:, :, None]
    chunks = key.swapaxes(-1, -2), written, erased, to_end, kept
    memory, stacked = jax.lax.scan(step, memory, pinned(chunks))
    before, written = stacked
    weights = pinned((_scores(query, key, between)).astype(dtype))
    within = to_float32("nbgrij,nbgjrv->nbgirv", weights, written)
    earlier = to_float32("nbgik,nbgkrv->nbgirv", query, before)
    return within + from_start[..., None] * earlier, memory


def _decays(log_decay: Array, starts: Array) -> tuple[Array, Array, Array]:
    """How much is left at token `i` of token `j`, `[N, B, G, R, C, C]`; at each token of the memory
    before its chunk, `[N, B, G, C, R]`; and at the chunk's end of each token, likewise.

    No exponent is above 0, so nothing overflows, however strong the decay.
    """
    causal = np.tri(starts.shape[-1], dtype=bool)
    documents = jnp.cumsum(starts, -1)  # The memory belongs to document 0.
    visible = (documents[..., :, None] == documents[..., None, :]) & causal
    total = pinned(jnp.cumsum(log_decay.swapaxes(-1, -2), -1))

    def left(exponent: Array, visible: Array) -> Array:
        return pinned(jnp.exp(jnp.where(visible[:, :, None], exponent, -jnp.inf)))

    return (
        left(total[..., :, None] - total[..., None, :], visible),
        left(total, documents == 0).swapaxes(-1, -2),
        left(total[..., -1:] - total, visible[..., -1, :]).swapaxes(-1, -2),
    )


def _delta_rule(
    key: Array, written: Array, strength: Array, between: Array, from_start: Array
) -> tuple[Array, Array]:
    """`U` and `W`, such that a chunk that starts from the memory `S` writes `u = U - W S`.

    Each `u` depends on the earlier ones of its chunk, so together they solve a triangular system.
    """
    system = strength.swapaxes(-1, -2)[..., None] * _scores(key, key, between)
    inverse = _inverse(pinned(jnp.tril(system, -1).astype(key.dtype)))
    erased = (strength * from_start)[..., None] * key[..., None, :]
    written, erased = (to_float32("nbgrij,nbgjrd->nbgird", inverse, x) for x in (written, erased))
    return written, erased.astype(key.dtype)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Of `I + lower`, from the inverses of its diagonal blocks, which double in size at each turn.

    A series in the powers of `lower` is shorter, but loses all precision when a key recurs.
    """
    index = np.arange(lower.shape[-1])
    level = np.frexp(index[:, None] ^ index)[1]  # i and j first share a block of 2 ** level.
    inverse = jnp.eye(len(index), dtype=lower.dtype) - jnp.where(level == 1, lower, 0)
    for turn in range(2, level.max() + 1):
        inverse -= inverse @ jnp.where(level == turn, lower, 0) @ inverse
    return inverse


@_inverse.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -(inverse @ tangents[0] @ inverse)


def _scores(query: Array, key: Array, between: Array) -> Array:
    """`[N, B, G, R, C, C]`. The heads of a group share the product, and differ in their decay."""
    shared = to_float32("nbgik,nbgjk->nbgij", query, key)[:, :, :, None]
    return pinned(jnp.broadcast_to(shared, between.shape)) * between
