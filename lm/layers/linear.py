"""Mixers whose state is a matrix of fixed size for each head, so that their cost is linear."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from lm.errors import require
from lm.layers import timeline
from lm.layers.chunked import Tokens, linear_attention
from lm.layers.context import Context
from lm.layers.device import pinned, shard, standardize
from lm.layers.pointwise import dense, normalize
from lm.layers.weights import accepts_weights, parameter
from lm.roles import Role

Shapes = Mapping[str, tuple[int, ...]]


class Memory(NamedTuple):
    recent: Mapping[str, Array]  # [B, size - 1, channels]: what each convolution has read last.
    matrices: Array  # [B, G, K, R, V] in float32, for G groups of R heads.


class _ShortConvolution(nn.Module):
    """A causal filter for each channel. A row's padding must come last."""

    bias: bool

    @nn.compact
    def __call__(self, x: Array, recent: Array, positions: Array) -> tuple[Array, Array]:
        (_, length, channels), size = x.shape, recent.shape[1] + 1
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        kernel = parameter(self, "kernel", init, (size, 1, channels), Role.OTHER)
        taps = kernel.astype(x.dtype).astype(jnp.float32)  # Rounded, as every kernel is.
        line, recent = timeline.extend(recent, x, positions >= 0)
        line = pinned(line)
        y = x * taps[-1]
        for lag in range(1, size):
            earlier = line[:, size - 1 - lag :][:, :length]
            y += earlier * pinned((positions >= lag).astype(x.dtype))[..., None] * taps[-1 - lag]
        if self.bias:
            y += parameter(self, "bias", nn.initializers.zeros, (channels,), Role.BIAS)
        return pinned(y).astype(x.dtype), recent


class _Linear(nn.Module):
    """What the two share: queries, keys and values from short convolutions, and a learned decay.

    A subclass gives `_sizes`, which are G, K, R and V as in `Memory`, and `_mix`.
    """

    convolution: int = 4  # The tokens that each short convolution reads.
    chunk: int = 32  # Tokens that are taken at once. It changes the speed, and not the result.
    norm_epsilon: float = 1e-5
    zero_init: bool = False  # Start the output projection at zero, so the block is the identity.

    @nn.nowrap
    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> Memory:
        _require_positive(self, "convolution", "chunk")
        recent = {
            part: jnp.zeros((batch, self.convolution - 1, math.prod(shape)), dtype)
            for part, shape in self._shapes(width).items()
        }
        return Memory(recent, jnp.zeros((batch, *self._sizes(width))))

    @nn.compact
    def __call__(self, x: Array, state: Memory, ctx: Context) -> tuple[Array, Memory]:
        if x.shape[1] == 1:
            return self._mix(x, state, ctx.positions)
        (x, positions), restore = timeline.close_gaps((x, ctx.positions), ctx.real)
        y, state = self._mix(x, state, positions)
        return restore(y), state

    def _sizes(self, width: int) -> tuple[int, int, int, int]:
        raise NotImplementedError

    def _mix(self, x: Array, state: Memory, positions: Array) -> tuple[Array, Memory]:
        raise NotImplementedError

    @nn.nowrap
    def _shapes(self, width: int) -> Shapes:
        groups, key_width, *heads = self._sizes(width)
        return {"query": (groups, key_width), "key": (groups, key_width), "value": (groups, *heads)}

    @nn.nowrap
    def _project(
        self, x: Array, state: Memory, positions: Array, bias: bool, convolution_bias: bool
    ) -> tuple[list[Array], dict[str, Array]]:
        """The query, key and value as in `Tokens`, and the next `Memory.recent`."""
        parts, recent = [], {}
        for part, shape in self._shapes(x.shape[-1]).items():
            y = shard(dense(x, math.prod(shape), f"{part}_projection", bias), -1)
            convolve = _ShortConvolution(convolution_bias, name=f"{part}_convolution")
            y, recent[part] = convolve(y, state.recent[part], positions)
            parts.append(nn.silu(y).reshape(*x.shape[:2], *shape))
        return parts, recent

    @nn.nowrap
    def _per_head(self, x: Array, name: str, bias: bool) -> Array:
        """`[B, T, D]` -> float32 `[B, T, G, R]`."""
        groups, _, heads, _ = self._sizes(x.shape[-1])
        y = dense(x, groups * heads, name, bias).astype(jnp.float32)
        return y.reshape(*x.shape[:2], groups, heads)

    @nn.nowrap
    def _decay(self, x: Array, bias: bool) -> tuple[Array, Array]:
        """Each head's step in time, Δ, and the logarithm of its decay, Δ A."""
        step = self._per_head(x, "step", bias)
        heads = step.shape[2:]
        offset = parameter(self, "step_bias", _initial_steps, (math.prod(heads),), Role.BIAS)
        log_rate = parameter(self, "log_rate", _initial_rates, offset.shape, Role.OTHER)
        step = nn.softplus(step + offset.reshape(heads))
        return step, -jnp.exp(log_rate.astype(jnp.float32)).reshape(heads) * step


@accepts_weights
class Mamba2(_Linear):
    """The state-space layer of Dao and Gu (2024), whose C, B and x are its query, key and value.

    It has a gate and widens its input, so a block of it needs no MLP.
    """

    expand: int = 2  # The heads together are so many times as wide as the input.
    head_width: int = 64
    state_size: int = 64  # The width of a query and of a key.
    groups: int = 1  # Of heads that share their queries and keys, and are normalised together.
    bias: bool = False
    convolution_bias: bool = True

    @nn.nowrap
    def _sizes(self, width: int) -> tuple[int, int, int, int]:
        _require_positive(self, "expand", "head_width", "state_size", "groups")
        heads, rest = divmod(self.expand * width, self.groups * self.head_width)
        require(
            rest == 0,
            f"groups={self.groups} times head_width={self.head_width} does not divide "
            f"expand={self.expand} times the width of {width}. Change one of the four.",
        )
        return self.groups, self.state_size, heads, self.head_width

    @nn.nowrap
    def _mix(self, x: Array, state: Memory, positions: Array) -> tuple[Array, Memory]:
        width, inner = x.shape[-1], self.expand * x.shape[-1]
        (query, key, value), recent = self._project(
            x, state, positions, self.bias, self.convolution_bias
        )
        step, log_decay = self._decay(x, self.bias)
        tokens = Tokens(query, key, value, log_decay, step)
        y, matrices = linear_attention(tokens, state.matrices, positions, self.chunk, False)
        skip = parameter(self, "skip", nn.initializers.ones, (step[0, 0].size,), Role.OTHER)
        y = (y + skip.reshape(self.groups, -1, 1) * value).reshape(*x.shape[:2], inner)
        y = pinned(y * nn.silu(shard(dense(x, inner, "output_gate", self.bias), -1)))
        y = standardize(y.reshape(*x.shape[:2], self.groups, -1), False, self.norm_epsilon)
        scale = parameter(self, "scale", nn.initializers.ones, (inner,), Role.NORM)
        y = shard((y.reshape(*x.shape[:2], inner) * scale).astype(x.dtype), -1)
        y = dense(y, width, "readout", self.bias, self.zero_init, Role.OUTPUT)
        return y, Memory(recent, matrices)


@accepts_weights
class GatedDeltaNet(_Linear):
    """Yang et al. (2025). The memory decays, and a token replaces what it holds for its key."""

    heads: int = 4
    key_heads: int = 0  # Of queries and keys. 0: as many as `heads`.
    head_width: int = 0  # Of a value. 0: the width over `heads`.
    key_width: int = 0  # Of a query and of a key. 0: that of a value.

    @nn.nowrap
    def _sizes(self, width: int) -> tuple[int, int, int, int]:
        _require_positive(self, "heads")
        groups, head_width = self.key_heads or self.heads, self.head_width or width // self.heads
        require(
            min(self.head_width, self.key_width) >= 0,
            f"A head cannot have the negative width {min(self.head_width, self.key_width)}.",
        )
        require(
            self.head_width or width % self.heads == 0,
            f"{self.heads} heads do not divide the width of {width}. Change one of the two.",
        )
        require(
            groups > 0 and self.heads % groups == 0,
            f"key_heads={groups} does not divide the {self.heads} heads. Change one of the two.",
        )
        return groups, self.key_width or head_width, self.heads // groups, head_width

    @nn.nowrap
    def spelled_out(self, width: int) -> "GatedDeltaNet":
        """With a size in place of each 0, for a layer of that `width`."""
        groups, key_width, _, head_width = self._sizes(width)
        return self.clone(key_heads=groups, key_width=key_width, head_width=head_width)

    @nn.nowrap
    def _mix(self, x: Array, state: Memory, positions: Array) -> tuple[Array, Memory]:
        (query, key, value), recent = self._project(x, state, positions, False, False)
        query, key = _unit(query) * key.shape[-1] ** -0.5, _unit(key)
        strength = nn.sigmoid(self._per_head(x, "strength", False))
        tokens = Tokens(query, key, value, self._decay(x, False)[1], strength)
        y, matrices = linear_attention(tokens, state.matrices, positions, self.chunk, True)
        y = normalize("rms", y, "norm", epsilon=self.norm_epsilon).reshape(*x.shape[:2], -1)
        y = y.astype(x.dtype) * nn.silu(shard(dense(x, y.shape[-1], "output_gate", False), -1))
        y = dense(y, x.shape[-1], "readout", False, self.zero_init, Role.OUTPUT)
        return y, Memory(recent, matrices)


def _unit(x: Array) -> Array:
    width = x.shape[-1]
    y = standardize(pinned(x.astype(jnp.float32)), False, 1e-6 / width)
    return (y * width**-0.5).astype(x.dtype)


def _initial_steps(key: Array, shape: tuple[int, ...]) -> Array:
    """Offsets whose softplus lies between 0.001 and 0.1, evenly in the logarithm."""
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, minval=-3, maxval=-1)))


def _initial_rates(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def _require_positive(mixer: nn.Module, *settings: str) -> None:
    for setting in settings:
        value = getattr(mixer, setting)
        require(value > 0, f"The mixer's {setting} must be at least 1, not {value}.")
