"""Attention over part of the document. None of these forms the T x T matrix."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import require
from lm.layers import fused, timeline
from lm.layers.attention import Attention, View
from lm.layers.context import Context
from lm.layers.device import to_float32
from lm.layers.tiles import Keys, Queries
from lm.layers.timeline import Cache, Ring
from lm.layers.weights import accepts_weights

WIDEST_BAND = 128  # Up to this window, the scores of all queries are few enough to keep.


class _SparseAttention(Attention):
    """Keeps its cache in order, so that a subclass can pick keys by their offset."""

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Cache:
        return super().init_state(batch, width, capacity, dtype).swapped()  # Time comes first.

    def mix(self, query: Array, new: Cache, cache: Cache, ctx: Context) -> tuple[Array, Cache]:
        (query, new), restore = timeline.close_gaps((query, new), ctx.real)
        line, cache = timeline.extend(cache, new, ctx.real)
        repeats = query.shape[2] // line.keys.shape[2]
        keys, values = (jnp.repeat(a, repeats, 2) for a in (line.keys, line.values))
        views = self.views(query, Cache(keys, values, line.positions), ctx.causal)
        return restore(self.attend(query.swapaxes(1, 2), views, ctx).swapaxes(1, 2)), cache

    def views(self, query: Array, line: Cache, causal: bool) -> Sequence[View]:
        """Disjoint sets of keys for queries `[B, T, H, d]`, which are the last T of `line`."""
        raise NotImplementedError


@accepts_weights
class LocalAttention(_SparseAttention):
    """Sees the tokens less than `window` away. Cost: T x window."""

    window: int = 64

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Cache:
        require(self.window > 0, f"The window must be at least 1, not {self.window}.")
        if capacity in (0, timeline.CARRIED):
            return super().init_state(batch, width, min(capacity, self.window - 1), dtype)
        return Ring(*Attention.init_state(self, batch, width, min(capacity, self.window), dtype))

    def mix(self, query: Array, new: Cache, cache: Cache, ctx: Context) -> tuple[Array, Cache]:
        if not isinstance(cache, Ring):
            return self._along_line(query, new, cache, ctx)
        if query.shape[1] == 1:  # It takes the slot of the token that has left the window.
            y, cache = self._through_cache(query, new, cache, ctx)
            return y, Ring(*cache)
        y, _ = self._along_line(query, new, cache.line(), ctx)
        return y, Ring(*timeline.write(cache, new.swapped(), jnp.cumsum(ctx.starts, 1)))

    def views(self, query: Array, line: Cache, causal: bool) -> Sequence[View]:
        return [_band(query, line, self.window, causal)]

    @nn.nowrap
    def _along_line(
        self, query: Array, new: Cache, history: Cache, ctx: Context
    ) -> tuple[Array, Cache]:
        kernel = self._kernel(query, new, history, ctx, self.window)
        if kernel == "plain" and self.window <= WIDEST_BAND:
            return super().mix(query, new, history, ctx)
        (query, new), restore = timeline.close_gaps((query, new), ctx.real)
        if kernel != "plain":
            ctx = ctx.replace(positions=new.positions)
            y = fused.attend(kernel, query, new.keys, new.values, ctx, self.window)
            return restore(y), history
        line, history = timeline.extend(history, new, ctx.real)
        documents = line.positions - jnp.arange(line.positions.shape[1])
        queries = Queries(query.swapaxes(1, 2), new.positions, documents[:, -query.shape[1] :])
        keys, ctx = Keys(*line.swapped(), documents), ctx.replace(visible=None)
        return restore(self._attend_to_all(queries, keys, ctx, self.window)), history


@accepts_weights
class StridedAttention(_SparseAttention):
    """Sees the last `stride` tokens, and every `stride`-th before them (Child et al., 2019).

    Cost: T x (stride + T / stride), which is T^1.5 with a stride near the root of the length.
    """

    stride: int = 16

    def views(self, query: Array, line: Cache, causal: bool) -> Sequence[View]:
        require(self.stride > 0, f"The stride must be at least 1, not {self.stride}.")
        length, stride = query.shape[1], self.stride
        before, rounds = -(-(line.keys.shape[1] - length) // stride), -(-length // stride)
        phases = np.arange(min(stride, length))[:, None]
        far = _grouped(
            query,
            line,
            phases + stride * np.arange(rounds),
            phases + stride * np.arange(-before, rounds),
        )
        beyond_band = (far.distance if causal else abs(far.distance)) >= stride
        return [_band(query, line, stride, causal), far._replace(visible=far.visible & beyond_band)]


@accepts_weights
class TopKBlockAttention(_SparseAttention):
    """Sees its own block, and the `top_k` whole blocks whose mean key best fits the query.

    This is mixture-of-block attention (Lu et al., 2025). Cost: T x (T / block + top_k x block).
    """

    block: int = 16
    top_k: int = 2

    def views(self, query: Array, line: Cache, causal: bool) -> Sequence[View]:
        require(self.block > 0, f"The block size must be at least 1, not {self.block}.")
        require(self.top_k > 0, f"top_k must be at least 1, not {self.top_k}.")
        position = line.positions[:, None, -query.shape[1] :, None]
        near = _band(query, line, self.block, causal)
        own_block = (position - near.distance) // self.block == position // self.block
        near = near._replace(visible=near.visible & own_block)
        if line.positions.shape[1] < self.block:
            return [near]
        return [near, self._chosen_blocks(query, line, position, causal)]

    def _chosen_blocks(self, query: Array, line: Cache, position: Array, causal: bool) -> View:
        size, length, total = self.block, query.shape[1], line.positions.shape[1]
        # A row may begin inside a block, which is then not whole.
        first = jnp.pad(line.positions, ((0, 0), (size - 1, 0)), constant_values=-1)[:, :total]
        is_end = (first >= 0) & (first % size == 0) & (line.positions == first + size - 1)
        ends = jnp.argsort(~is_end, axis=1, stable=True)[:, : total // size]  # [B, N]
        members = ends[..., None] + jnp.arange(1 - size, 1)
        keys, values = (  # [B, H, N, size, d]
            jnp.moveaxis(timeline.take(a, members), 3, 1) for a in (line.keys, line.values)
        )
        end_position = timeline.take(jnp.where(is_end, line.positions, -1), ends)[:, None, None]
        offset = jnp.arange(total - length, total)[:, None] - ends[:, None, None]  # [B, 1, T, N]
        allowed = (end_position >= 0) & (position - end_position == offset)
        allowed &= offset > 0 if causal else end_position // size != position // size

        query = query.swapaxes(1, 2)
        fit = jnp.einsum("bhtd,bhnd->bhtn", query.astype(jnp.float32), keys.mean(3, jnp.float32))
        best, chosen = jax.lax.top_k(
            jnp.where(allowed, fit, -jnp.inf), min(self.top_k, ends.shape[1])
        )
        keys, values = (
            jax.vmap(timeline.take)(a, chosen).reshape(*query.shape[:3], -1, query.shape[-1])
            for a in (keys, values)
        )
        distance = jnp.take_along_axis(offset, chosen, -1)[..., None] - jnp.arange(1 - size, 1)
        return View(
            to_float32("bhtd,bhtkd->bhtk", query, keys),
            distance.reshape(keys.shape[:4]),
            jnp.repeat(best > -jnp.inf, size, -1),
            lambda weights: jnp.einsum("bhtk,bhtkd->bhtd", weights, values),
        )


def _band(query: Array, line: Cache, window: int, causal: bool) -> View:
    """The keys less than `window` away, computed for blocks of neighbouring queries."""
    length, reach = query.shape[1], min(window, line.positions.shape[1]) - 1
    size = min(max(window // 2, 16), length)
    firsts = np.arange(0, length, size)[:, None]
    span = np.arange(-reach, size + (0 if causal else reach))
    view = _grouped(query, line, firsts + np.arange(size), firsts + span)
    inside = (view.distance <= reach) & (view.distance >= (0 if causal else -reach))
    return view._replace(visible=view.visible & inside)


def _grouped(query: Array, line: Cache, queries: np.ndarray, keys: np.ndarray) -> View:
    """One small dense product per group: the queries `[N, Q]` against the keys `[N, K]`.

    Both count from the start of the chunk. Those that fall off the line are ignored.
    """
    batch, length, heads, _ = query.shape
    total = line.positions.shape[1]
    place = np.argsort(queries, axis=None)[:length]  # Of each query, among the flattened groups.
    group = place // queries.shape[1]
    index = keys + total - length
    on_line, index = (index >= 0) & (index < total), index.clip(0, total - 1)
    queries = queries.clip(max=length - 1)

    def ungroup(a: Array) -> Array:  # [B, H, N, Q, n] -> [B, H, T, n]
        return a.reshape(batch, heads, -1, a.shape[-1])[:, :, place]

    def read(weights: Array) -> Array:
        values = line.values.swapaxes(1, 2)[:, :, index]
        return ungroup(jnp.einsum("bhnqk,bhnkd->bhnqd", weights[:, :, queries], values))

    scores = to_float32(
        "bhnqd,bhnkd->bhnqk",
        query.swapaxes(1, 2)[:, :, queries],
        line.keys.swapaxes(1, 2)[:, :, index],
    )
    distance = jnp.arange(length)[:, None] - jnp.asarray(keys)[group]
    key_positions = jnp.where(on_line, line.positions[:, index], -1)[:, group]
    same_document = key_positions == line.positions[:, -length:, None] - distance
    visible = same_document & (key_positions >= 0)
    return View(ungroup(scores), distance[None, None], visible[:, None], read)
