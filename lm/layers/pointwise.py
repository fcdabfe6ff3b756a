"""Layers that treat each token alone. Call the functions inside a compact module."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.errors import require, require_choice
from lm.layers.context import Context
from lm.layers.device import bernoulli, shard, standardize
from lm.layers.weights import accepts_weights, matrix, parameter, times
from lm.roles import Role

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "squared_relu": lambda x: jnp.square(nn.relu(x)),
    "gelu": lambda x: x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2,  # nn.gelu's erfc is slow on a CPU.
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "silu": nn.silu,
    "tanh": jnp.tanh,
}


def activate(name: str, x: Array) -> Array:
    require_choice("activation", name, ACTIVATIONS)
    return ACTIVATIONS[name](x)


class _Dense(nn.Module):
    """`nn.Dense`, whose kernel may also be a `Weight`."""

    width: int
    bias: bool
    zero_init: bool
    role: Role

    @nn.compact
    def __call__(self, x: Array) -> Array:
        zeros, inputs = nn.initializers.zeros, x.shape[-1]
        init = zeros if self.zero_init else nn.initializers.normal(inputs**-0.5)
        y = times(x, matrix(self, "kernel", init, (inputs, self.width), self.role))
        if self.bias:
            y += parameter(self, "bias", zeros, (self.width,), Role.BIAS).astype(x.dtype)
        return y


def dense(
    x: Array,
    width: int,
    name: str,
    bias: bool = True,
    zero_init: bool = False,
    role: Role = Role.INPUT,
) -> Array:
    """`[..., D]` -> `[..., width]`, in the precision of `x`."""
    layer = _Dense(width, bias, zero_init, role, name=name)
    # XLA's CPU kernels are quicker on a plain matrix, above all for the weight's gradient.
    return layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], width)


class _Norm(nn.Module):
    """`nn.LayerNorm` if it is `centred` and `nn.RMSNorm` if not."""

    centred: bool
    bias: bool
    epsilon: float
    offset: bool  # The gain is 1 + `scale`.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        y = standardize(y, self.centred, self.epsilon)
        init = nn.initializers.zeros if self.offset else nn.initializers.ones
        scale = parameter(self, "scale", init, x.shape[-1:], Role.NORM)
        y *= 1 + scale.astype(y.dtype) if self.offset else scale
        if self.bias:
            y += parameter(self, "bias", nn.initializers.zeros, x.shape[-1:], Role.BIAS)
        return y.astype(x.dtype)


def normalize(kind: str, x: Array, name: str, bias: bool = True, epsilon: float = 1e-5) -> Array:
    """LayerNorm (`layer`), RMSNorm (`rms`) or `none` over the last axis, computed in float32.

    `offset_rms` is RMSNorm whose gain is one plus its weight.
    """
    require_choice("norm", kind, ("layer", "rms", "offset_rms", "none"))
    require(epsilon > 0, f"A norm's epsilon must be above 0, not {epsilon}.")
    if kind == "none":
        return x
    centred = kind == "layer"
    return _Norm(centred, centred and bias, epsilon, kind == "offset_rms", name=name)(x)


class Dropout(nn.Module):
    """`nn.Dropout`, with its masks, which depend on the name of the class."""

    rate: float
    shared_axes: tuple[int, ...]

    def __call__(self, x: Array, train: bool) -> Array:
        if not (train and self.rate):
            return x
        shape = tuple(1 if axis in self.shared_axes else n for axis, n in enumerate(x.shape))
        kept = bernoulli(self.make_rng("dropout"), 1 - self.rate, shape)
        return jnp.where(kept, x / (1 - self.rate), 0)


def drop(x: Array, rate: float, train: bool, shared_axes: tuple[int, ...] = ()) -> Array:
    """Dropout, with one mask along `shared_axes`."""
    require(0 <= rate < 1, f"A dropout rate must be at least 0 and below 1, not {rate}.")
    return Dropout(rate, shared_axes)(x, train)


@accepts_weights
class MLP(nn.Module):
    """A feed-forward layer, `ratio` times as wide inside. `gated` is Shazeer's (2020) form."""

    ratio: float = 4.0
    activation: str = "gelu"
    gated: bool = False
    bias: bool = False
    zero_init: bool = False  # Start the output projection at zero, so the block is the identity.
    dropout: float = 0.0  # Of the inner activations.

    @nn.compact
    def __call__(self, x: Array, ctx: Context | None = None) -> Array:
        width = x.shape[-1]
        require(0 < self.ratio < math.inf, f"The MLP's ratio must be above 0, not {self.ratio}.")
        inner = max(round(self.ratio * width), 1)
        x, shape = x.reshape(-1, width), x.shape
        up = shard(dense(x, inner, "up", self.bias), -1)
        if self.gated:
            hidden = activate(self.activation, shard(dense(x, inner, "gate", self.bias), -1)) * up
        else:
            hidden = activate(self.activation, up)
        hidden = drop(hidden, self.dropout, self.has_rng("dropout"))
        return dense(hidden, width, "out", self.bias, self.zero_init, Role.OUTPUT).reshape(shape)
