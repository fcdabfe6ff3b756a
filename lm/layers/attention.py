"""Multi-head attention over the whole document, with a key-value cache as its state."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import UserError, require, require_choice
from lm.layers import fused
from lm.layers.context import Context, Shared, State
from lm.layers.device import bernoulli, masked, over_rows, query_key_products, shard, softmax
from lm.layers.pointwise import dense, drop, normalize
from lm.layers.positions import Positions, Rotary
from lm.layers.tiles import Inputs, Keys, Queries, in_tiles, is_long
from lm.layers.timeline import Cache, extend_cache
from lm.layers.weights import accepts_weights, matrix, rows
from lm.roles import Role

# Values are about this many times as large as embeddings, and both tables learn at one rate.
VALUE_GAIN = 10.0
MUP_HEAD_WIDTH = 32  # That at which muP's scale of the scores is the usual one.


class View(NamedTuple):
    """K candidate keys for each query. The arrays broadcast to `[B, H, T, K]`."""

    scores: Array
    distance: Array
    visible: Array
    read: Callable[[Array], Array]  # Weights -> the weighted sum of values, [B, H, T, d].


@accepts_weights
class Attention(nn.Module):
    """Vaswani et al. (2017), with grouped queries (Ainslie et al., 2023).

    Packed documents do not see each other. A subclass changes the pattern by overriding `mix`.
    """

    heads: int = 4
    kv_heads: int = 0  # 0: as many as `heads`.
    head_width: int = 0  # 0: the width over `heads`.
    scaled: bool = True  # Divide the scores by the root of the head's width.
    query_key_norm: bool = False
    dropout: float = 0.0  # Of the attention weights.
    bias: bool = False
    zero_init: bool = False  # Start the output projection at zero, so the block is the identity.
    kernel: str = "auto"  # Or another of `fused.KERNELS`.
    out_bias: bool = True  # Whether `bias` holds for the output projection too.
    norm: str = "rms"  # The kind of `query_key_norm`.
    norm_epsilon: float = 1e-5
    norm_across_heads: bool = False  # Normalise all the heads as one vector.
    scale_width: int = 0  # `scaled` divides by the root of this instead.
    score_cap: float = 0.0  # Scores become `cap * tanh(score / cap)`. 0: no cap.
    gated: bool = False  # A sigmoid gate on each channel of the heads' output (Qiu et al., 2025).
    positions: Rotary | None = None  # In place of the network's encoding.

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Cache:
        shape = (batch, capacity, *self._kv_shape(width))
        empty = jnp.full(shape[:2], -1, jnp.int32)
        return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), empty).swapped()

    @nn.compact
    def __call__(self, x: Array, state: Cache, ctx: Context) -> tuple[Array, Cache]:
        width = x.shape[-1]
        query, keys, values = (self._project(x, part, width) for part in ("query", "key", "value"))
        if ctx.tokens is not None:
            values += self._embedded(values, ctx.tokens, ctx.vocab_size)
        encoding = (self.positions or ctx.encoding).in_layer(self, query.shape[-1])
        query = self._scale(encoding.rotate(query, ctx.positions), ctx)
        new = Cache(encoding.rotate(keys, ctx.positions), values, ctx.positions)
        y, state = self.mix(query, new, state, ctx.replace(encoding=encoding))
        if self.gated:
            y *= nn.sigmoid(self._project(x, "gate", width))
        return self._out(y, width), state

    def mix(self, query: Array, new: Cache, cache: Cache, ctx: Context) -> tuple[Array, Cache]:
        """Queries `[B, T, H, d]` and this chunk's keys -> `[B, T, H, d]` and the next cache."""
        if (kernel := self._kernel(query, new, cache, ctx)) != "plain":
            return fused.attend(kernel, query, new.keys, new.values, ctx), cache
        return self._through_cache(query, new, cache, ctx)

    @nn.nowrap
    def attend(self, query: Array, views: Sequence[View], ctx: Context) -> Array:
        """One float32 softmax over the keys of all `views`. `[B, H, T, d]` in and out.

        The weights are sown as the intermediate `attention`, beside each key's `distance`.
        """
        scores = [_scores(view, query, ctx.encoding, self.score_cap) for view in views]
        weights = softmax(jnp.concatenate(scores, -1))
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "attention", weights)
            distances = [jnp.broadcast_to(view.distance, view.scores.shape) for view in views]
            self.sow("intermediates", "distance", jnp.concatenate(distances, -1))
        cuts = np.cumsum([part.shape[-1] for part in scores])[:-1]
        parts = jnp.split(drop(weights, self.dropout, ctx.train), cuts, -1)
        reads = [
            _read(view, query, ctx.encoding, part) for view, part in zip(views, parts, strict=True)
        ]
        return sum(reads[1:], reads[0]).astype(query.dtype)

    @nn.nowrap
    def _kernel(self, query: Array, new: Cache, cache: Cache, ctx: Context, window: int = 0) -> str:
        require_choice("attention kernel", self.kernel, fused.KERNELS)
        if self.is_initializing():
            return "plain"  # Only the parameters are kept, so no kernel would run.
        if cache.positions.size or self.is_mutable_collection("intermediates"):
            return "plain"  # Decoding needs the cache, and a heat map the weights.
        obstacle = "dropout of the attention weights" if self.dropout and ctx.train else ""
        obstacle = obstacle if ctx.visible is None else "a mask"
        obstacle = "a cap on the scores" if self.score_cap else obstacle
        return fused.choose(self.kernel, query, new.keys, ctx, window, obstacle)

    @nn.nowrap
    def _through_cache(
        self, query: Array, new: Cache, cache: Cache, ctx: Context
    ) -> tuple[Array, Cache]:
        documents = jnp.cumsum(ctx.starts, 1)  # The cache belongs to document 0.
        seen, key_documents, cache = extend_cache(cache, new.swapped(), documents, ctx.fresh)
        queries = Queries(query.swapaxes(1, 2), ctx.positions, documents)
        return self._attend_to_all(queries, Keys(*seen, key_documents), ctx), cache

    @nn.nowrap
    def _attend_to_all(self, queries: Queries, keys: Keys, ctx: Context, window: int = 0) -> Array:
        """`[B, T, H, d]`. With a `window`, `keys` must be a line that ends with the queries'."""

        causal, cap, rate = ctx.causal, self.score_cap, self.dropout if ctx.train else 0

        def whole(queries: Queries, keys: Keys, visible: Array | None) -> Array:
            view = _view_by_place(queries, keys, visible, causal, window)
            return self.attend(queries.heads, [view], ctx).swapaxes(1, 2)

        def score(tile: Inputs) -> tuple[Array, Callable[[Array], Array]]:
            view = _view_by_place(tile.queries, tile.keys, tile.visible, causal, window)
            parts = view, tile.queries.heads, tile.encoding
            kept: Array | float = 1.0
            if tile.noise is not None:
                kept = bernoulli(tile.noise, 1 - rate, view.scores.shape) / (1 - rate)
            return _scores(*parts, cap), lambda weights: _read(*parts, weights * kept)

        is_mapped = self.is_mutable_collection("intermediates")  # A heat map needs all weights.
        if is_long(queries.positions.shape[1]) and not (is_mapped or self.is_initializing()):
            noise = self.make_rng("dropout") if rate else None
            inputs = Inputs(queries, keys, ctx.visible, ctx.encoding, noise)
            return in_tiles(score, inputs, causal, window).swapaxes(1, 2)
        separable = ctx.train and not (rate or is_mapped)
        return over_rows(whole, queries, keys, ctx.visible, separable=separable)

    @nn.nowrap
    def _project(self, x: Array, part: str, width: int) -> Array:
        """`[B, T, D]` -> the heads `[B, T, H or G, d]` of a layer of that `width`."""
        groups, head_width = self._kv_shape(width)
        heads = self.heads if part in ("query", "gate") else groups
        y = dense(x, heads * head_width, part, self.bias)
        kind = self.norm if self.query_key_norm and part in ("query", "key") else "none"
        norm = functools.partial(normalize, kind, name=f"{part}_norm", epsilon=self.norm_epsilon)
        if self.norm_across_heads:
            return shard(norm(y).reshape(*x.shape[:2], heads, head_width), 2)
        return norm(shard(y.reshape(*x.shape[:2], heads, head_width), 2))

    @nn.nowrap
    def _embedded(self, values: Array, tokens: Array, vocab_size: int) -> Array:
        """modded-nanogpt's value embeddings, to be added to `values`."""
        shape = vocab_size, values.shape[2] * values.shape[3]
        table = matrix(self, "embedding", nn.initializers.zeros, shape, Role.EMBEDDING)
        own = shard(rows(table, tokens).reshape(values.shape), 2)
        return (VALUE_GAIN * own).astype(values.dtype)

    @nn.nowrap
    def _scale(self, query: Array, ctx: Context) -> Array:
        if ctx.mup:  # Trained queries and keys align, so their product grows as a head's width.
            query *= (MUP_HEAD_WIDTH / query.shape[-1]) ** 0.5
        return query * (self.scale_width or query.shape[-1]) ** -0.5 if self.scaled else query

    @nn.nowrap
    def _out(self, y: Array, width: int) -> Array:
        joined = shard(y, 2).reshape(*y.shape[:2], -1)
        return dense(joined, width, "out", self.bias and self.out_bias, self.zero_init, Role.OUTPUT)

    def _kv_shape(self, width: int) -> tuple[int, int]:
        groups = self.kv_heads or self.heads
        require(self.heads > 0, f"The number of heads must be at least 1, not {self.heads}.")
        for setting in ("head_width", "scale_width", "score_cap"):
            value = getattr(self, setting)
            require(0 <= value < math.inf, f"{setting} cannot be negative, and is {value}.")
        require(
            self.head_width or width % self.heads == 0,
            f"{self.heads} heads do not divide the width of {width}. Change one of the two.",
        )
        require(
            groups > 0 and self.heads % groups == 0,
            f"kv_heads={groups} does not divide the {self.heads} heads. Change one of the two.",
        )
        return groups, self.head_width or width // self.heads


@accepts_weights
class CrossAttention(Attention):
    """Attends to `ctx.memory`. The first call projects its keys, which the state then holds."""

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        return ()

    @nn.compact
    def __call__(self, x: Array, state: State, ctx: Context) -> tuple[Array, State]:
        width = x.shape[-1]
        if not state:
            if ctx.memory is None or ctx.memory_mask is None:
                raise UserError("Cross-attention needs an encoder's output as `memory`.")
            memory = ctx.memory.astype(x.dtype)
            heads = (self._project(memory, part, width).swapaxes(1, 2) for part in ("key", "value"))
            state = Shared((*heads, ctx.memory_mask))
        keys, values, mask = state.value
        beams = x.reshape(len(keys), -1, width)  # All the beams of a source read its keys at once.
        query = self._scale(self._project(beams, "query", width), ctx).swapaxes(1, 2)
        view = _whole_view(query, keys, values, jnp.zeros((1, 1, 1), int), mask[:, None])
        y = self.attend(query, [view], ctx.replace(encoding=Positions()))
        return self._out(y.swapaxes(1, 2), width).reshape(x.shape), state


def _scores(view: View, query: Array, encoding: Positions, cap: float) -> Array:
    scores = view.scores + encoding.score_bias(query, view.distance)
    return masked(cap * jnp.tanh(scores / cap) if cap else scores, view.visible)


def _read(view: View, query: Array, encoding: Positions, weights: Array) -> Array:
    return view.read(weights.astype(query.dtype)) + encoding.value_bias(weights, view.distance)


def _view_by_place(
    queries: Queries, keys: Keys, allowed: Array | None, causal: bool, window: int
) -> View:
    distance = queries.positions[:, :, None] - keys.positions[:, None]
    visible = queries.documents[:, :, None] == keys.documents[:, None]
    visible &= keys.positions[:, None] >= 0
    if causal:
        visible &= distance >= 0
    if window:
        visible &= abs(distance) < window
    if allowed is not None:
        visible &= allowed
    return _whole_view(queries.heads, keys.keys, keys.values, distance, visible)


def _whole_view(query: Array, keys: Array, values: Array, distance: Array, visible: Array) -> View:
    """Queries `[B, H, T, d]` against all of the keys `[B, G, S, d]`. The masks are `[B, T, S]`."""

    def by_group(a: Array) -> Array:  # [B, H, T, n] -> [B, G, H / G * T, n]
        return a.reshape(*keys.shape[:2], -1, a.shape[-1])

    scores = query_key_products(by_group(query), keys, is_step=query.shape[2] == 1)
    return View(
        scores.reshape(*query.shape[:3], -1),
        distance[:, None],
        visible[:, None],
        lambda w: jnp.einsum("bgts,bgsd->bgtd", by_group(w), values).reshape(query.shape),
    )
