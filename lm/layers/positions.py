"""Position encodings. Each overrides the hooks of `Positions` that it needs."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct
from jax import Array

from lm.errors import require, require_choice
from lm.layers.device import look_up, turn
from lm.layers.weights import accepts_weights, parameter
from lm.roles import Role


@accepts_weights
class Positions(struct.PyTreeNode):
    """No encoding. In the hooks, `distance` is a query's position minus a key's."""

    absolute: ClassVar[bool] = False

    @property
    def biases(self) -> bool:
        """Whether it adds to the scores or the output, which a fused kernel cannot do."""
        hooks = ("score_bias", "value_bias")
        return any(getattr(type(self), hook) is not getattr(Positions, hook) for hook in hooks)

    def enter(
        self, stack: nn.Module, x: Array, positions: Array, length: int, heads: int
    ) -> tuple[Array, Self]:
        """Runs once, on the embeddings. Parameters made on `stack` serve all its layers."""
        return x, self

    def in_layer(self, attention: nn.Module, head_width: int) -> Self:
        """Runs in each attention layer. Parameters made on `attention` are that layer's own."""
        return self

    def rotate(self, x: Array, positions: Array) -> Array:
        """Transforms queries or keys, `[B, T, H, d]`."""
        return x

    def score_bias(self, query: Array, distance: Array) -> Array | float:
        """Scaled queries `[B, H, T, d]` and `[B, H, T, K]` -> a term for the scores."""
        return 0.0

    def value_bias(self, weights: Array, distance: Array) -> Array | float:
        """Attention weights `[B, H, T, K]` -> a term for the output, `[B, H, T, d]`."""
        return 0.0


@accepts_weights
class Sinusoidal(Positions):
    """Vaswani et al. (2017), with their scaling of the embeddings by the root of the width."""

    absolute: ClassVar[bool] = True
    base: float = struct.field(pytree_node=False, default=10_000.0)

    def enter(
        self, stack: nn.Module, x: Array, positions: Array, length: int, heads: int
    ) -> tuple[Array, Self]:
        width = x.shape[-1]
        angles = _angles(positions, _frequencies(width, self.base))
        waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*positions.shape, -1)
        return x * math.sqrt(width) + waves[..., :width].astype(x.dtype), self


@accepts_weights
class Learned(Positions):
    """A trained vector for each position up to the context length. Beyond it the result is NaN."""

    absolute: ClassVar[bool] = True
    offset: int = struct.field(pytree_node=False, default=0)  # Unused rows before position 0.

    def enter(
        self, stack: nn.Module, x: Array, positions: Array, length: int, heads: int
    ) -> tuple[Array, Self]:
        require(length > 0, f"Learned positions need a length of at least 1, not {length}.")
        table = _table(stack, "position_embedding", (self.offset + length, x.shape[-1]))
        index = self.offset + jnp.maximum(positions, 0)
        return x + look_up(table, index, mode="fill").astype(x.dtype), self


@accepts_weights
class Rotary(Positions):
    """Su et al. (2021). Channel `i` turns with channel `i + d / 2`.

    `stretch` slows every channel, to reach a longer context (Chen et al., 2023). Given an
    `original_context`, it slows only those that made under `low_turns` turns in it, spares those
    that made over `high_turns`, and blends between the two (Peng et al., 2023). With a `fraction`,
    `d` is that share of a head's channels, and the others do not turn.
    """

    base: float = struct.field(pytree_node=False, default=10_000.0)
    stretch: float = struct.field(pytree_node=False, default=1.0)
    original_context: int = struct.field(pytree_node=False, default=0)
    low_turns: float = struct.field(pytree_node=False, default=1.0)
    high_turns: float = struct.field(pytree_node=False, default=4.0)
    fraction: float = struct.field(pytree_node=False, default=1.0)

    def rotate(self, x: Array, positions: Array) -> Array:
        require(0 < self.fraction <= 1, f"The rotary fraction is {self.fraction}, not up to 1.")
        width = int(x.shape[-1] * self.fraction)
        require(
            width and width % 2 == 0,
            f"Rotary positions need an even width per head, not {width}. "
            "Change the width or the number of heads.",
        )
        turned = self._turn(x[..., :width], _angles(positions, self.frequencies(width))[:, :, None])
        return turned if width == x.shape[-1] else jnp.concatenate([turned, x[..., width:]], -1)

    def frequencies(self, width: int) -> np.ndarray:
        """Radians a token, for each pair of `width` turning channels."""
        require(self.stretch >= 1, f"The rotary stretch must be at least 1, not {self.stretch}.")
        require(0 <= self.low_turns < self.high_turns, "low_turns must be from 0 to high_turns.")
        plain = _frequencies(width, self.base)
        spared = self._spared(plain)
        return plain * (spared + (1 - spared) / self.stretch)

    def _spared(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_context / (2 * np.pi)
        return np.interp(turns, [self.low_turns, self.high_turns], [0, 1])

    def _turn(self, x: Array, angles: Array) -> Array:
        return turn(x, angles)


@accepts_weights
class YaRN(Rotary):
    """Peng et al. (2023), as their code has it: the blend is linear in the channel's number.

    Turned channels grow by `gain`, to keep attention sharp. 0 stands for `1 + ln(stretch) / 10`.
    """

    high_turns: float = struct.field(pytree_node=False, default=32.0)
    gain: float = struct.field(pytree_node=False, default=0.0)
    truncate: bool = struct.field(pytree_node=False, default=True)  # Blend between whole channels.

    def _spared(self, frequencies: np.ndarray) -> np.ndarray:
        require(
            self.original_context > 0 and self.low_turns > 0 and self.base > 1,
            "YaRN needs an original_context and low_turns above 0, and a base above 1.",
        )
        pairs, turns = len(frequencies), np.array([self.high_turns, self.low_turns])
        first, last = (
            pairs * np.log(self.original_context / (2 * np.pi * turns)) / np.log(self.base)
        )
        if self.truncate:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    def _turn(self, x: Array, angles: Array) -> Array:
        gain = self.gain or 1 + math.log(self.stretch) / 10
        return (gain * turn(x.astype(jnp.float32), angles)).astype(x.dtype)


@accepts_weights
class Shaw(Positions):
    """Shaw et al. (2018): in each layer, a vector for keys and for values at each distance."""

    clip: int = struct.field(pytree_node=False, default=16)
    keys: Array | None = None
    values: Array | None = None

    def in_layer(self, attention: nn.Module, head_width: int) -> Self:
        require(self.clip > 0, f"Shaw's clip must be at least 1, not {self.clip}.")
        shape = (2 * self.clip + 1, head_width)
        return self.replace(
            keys=_table(attention, "relative_key_embedding", shape),
            values=_table(attention, "relative_value_embedding", shape),
        )

    def score_bias(self, query: Array, distance: Array) -> Array:
        by_distance = jnp.einsum("bhtd,rd->bhtr", query.astype(jnp.float32), self.keys)
        return jnp.take_along_axis(by_distance, self._row(distance), -1)

    def value_bias(self, weights: Array, distance: Array) -> Array:
        rows = jnp.broadcast_to(self._row(distance), weights.shape)
        total = jnp.vectorize(
            lambda row, weight: jax.ops.segment_sum(weight, row, 2 * self.clip + 1),
            signature="(k),(k)->(r)",
        )
        return total(rows, weights) @ self.values

    def _row(self, distance: Array) -> Array:
        return jnp.clip(-distance, -self.clip, self.clip) + self.clip


@accepts_weights
class Buckets(Positions):
    """Raffel et al. (2020): one bias per head and bucket of distance, shared by all layers.

    Half the buckets hold one distance each, and the others widen up to `max_distance`. With
    `two_sided`, as an encoder needs, half of them are for later tokens.
    """

    buckets: int = struct.field(pytree_node=False, default=32)
    max_distance: int = struct.field(pytree_node=False, default=128)
    two_sided: bool = struct.field(pytree_node=False, default=False)
    table: Array | None = None

    def enter(
        self, stack: nn.Module, x: Array, positions: Array, length: int, heads: int
    ) -> tuple[Array, Self]:
        sides = 1 + self.two_sided
        require(
            0 < self.buckets // sides // 2 < self.max_distance,
            f"{self.buckets} buckets do not suit a max_distance of {self.max_distance}. "
            f"Give at least {2 * sides}, and fewer than {2 * sides} times max_distance.",
        )
        table = _table(stack, "relative_embedding", (self.buckets, heads))
        return x, self.replace(table=jnp.asarray(table))

    def score_bias(self, query: Array, distance: Array) -> Array:
        assert self.table is not None, "enter() makes the table"
        require(
            query.shape[1] <= self.table.shape[1],
            f"Bucketed positions were made for {self.table.shape[1]} heads, and a mixer uses "
            f"{query.shape[1]}. Give that mixer a setting `heads` that says so.",
        )
        reach = self.max_distance
        buckets = jnp.asarray(self._buckets(np.arange(-reach, reach + 1)))
        index, heads = buckets[jnp.clip(distance, -reach, reach) + reach], query.shape[1]
        if index.ndim == 4 and index.shape[1] == 1:  # All heads share one look-up and its gradient.
            return jnp.moveaxis(look_up(self.table[:, :heads], index[:, 0]), -1, 1)
        return self.table[index, jnp.arange(heads)[:, None, None]]

    def _buckets(self, distance: np.ndarray) -> np.ndarray:
        count = self.buckets // 2 if self.two_sided else self.buckets
        side = count * (distance < 0) if self.two_sided else 0
        size = np.abs(distance) if self.two_sided else np.maximum(distance, 0)
        exact = count // 2
        share = np.log(np.maximum(size, 1) / exact) / np.log(self.max_distance / exact)
        wide = np.minimum(exact + (share * (count - exact)).astype(int), count - 1)
        return side + np.where(size < exact, size, wide)


def position_encoding(choice: str | Positions, causal: bool) -> Positions:
    """An encoding with its default settings by name, or `choice` itself."""
    if isinstance(choice, Positions):
        return choice
    named = {
        "none": Positions(),
        "sinusoidal": Sinusoidal(),
        "learned": Learned(),
        "rotary": Rotary(),
        "shaw": Shaw(),
        "buckets": Buckets(two_sided=not causal),
    }
    require_choice("position encoding", choice, named)
    return named[choice]


def _table(module: nn.Module, name: str, shape: tuple[int, int]) -> Array:
    return parameter(module, name, nn.initializers.normal(0.02), shape, Role.TABLE)


def _frequencies(width: int, base: float) -> np.ndarray:
    require(base >= 1, f"The base of the position frequencies must be at least 1, not {base}.")
    return base ** (-np.arange(0, width, 2) / width)


def _angles(positions: Array, frequencies: np.ndarray) -> Array:
    """`[B, T]` and `[F]` -> `[B, T, F]`: position times frequency, modulo a full turn.

    Turns are counted in 32-bit fixed point, which wraps exactly. A float32 product would be off by
    a twentieth of a radian at the millionth token of a stream.
    """
    per_token = np.round(frequencies / (2 * np.pi) * 2**32).astype(np.int32)
    turns = jnp.asarray(positions, jnp.int32)[..., None] * per_token
    return turns.astype(jnp.float32) * (2 * np.pi / 2**32)
