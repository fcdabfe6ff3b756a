"""What a mixer is given, and what it must do."""

from typing import Any, NamedTuple, Protocol

from flax import struct
from jax import Array
from jax.typing import DTypeLike

from lm.layers.positions import Positions

State = Any


class Shared(NamedTuple):
    """A part of a state that all beams of a prompt have in common, and that no step changes.

    Beam search leaves it alone. So each of its B rows must serve K consecutive rows of the batch.
    """

    value: State


class Context(struct.PyTreeNode):
    """Everything about a batch except its activations."""

    positions: Array  # [B, T] index in the document: 0 starts one, and -1 is padding.
    memory: Array | None = None  # [B, S, D] an encoder's output.
    memory_mask: Array | None = None  # [B, S]
    encoding: Positions = struct.field(default_factory=Positions)
    causal: bool = struct.field(pytree_node=False, default=True)
    packed: bool = struct.field(pytree_node=False, default=True)  # False: one document a row.
    train: bool = struct.field(pytree_node=False, default=False)

    @property
    def starts(self) -> Array:
        return self.positions == 0

    @property
    def real(self) -> Array:
        return self.positions >= 0


class Mixer(Protocol):
    """A Linen module that moves information along time. `lm.testing.check_mixer` has its laws."""

    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        """The state before any token, with room to look back on `capacity` of them."""

    def __call__(self, x: Array, state: State, ctx: Context) -> tuple[Array, State]:
        """`[B, T, D]` -> `[B, T, any width]`, and the state after the last real token."""
