"""What a layer is given, what a mixer must do, and how one module is the template for many."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
from flax import linen as nn
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from lm.layers.positions import Positions

State = Any
Module = TypeVar("Module", bound=nn.Module)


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
    visible: Array | None = None  # [B, T, T] a further mask, which only `Attention` itself obeys.
    encoding: Positions = struct.field(default_factory=Positions)
    causal: bool = struct.field(pytree_node=False, default=True)
    packed: bool = struct.field(pytree_node=False, default=True)  # False: one document a row.
    train: bool = struct.field(pytree_node=False, default=False)
    fresh: bool = struct.field(pytree_node=False, default=False)  # The state is known to be empty.
    mup: bool = struct.field(pytree_node=False, default=False)  # The network has a `base_width`.
    tokens: Array | None = None  # [B, T] for value embeddings, which have `vocab_size` rows.
    vocab_size: int = struct.field(pytree_node=False, default=0)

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


def fresh(template: Module, **changes: Any) -> Module:
    """An unbound copy, as are the modules that it holds. Reusing an object shares its weights."""
    copies = jax.tree.map(
        lambda value: fresh(value) if _is_module(value) else value,
        _settings(template) | changes,
        is_leaf=_is_module,
    )
    return type(template)(**copies, parent=None)


def nested(template: nn.Module) -> Iterator[nn.Module]:
    """`template` and every module among its settings, at any depth."""
    yield template
    for value in filter(_is_module, jax.tree.leaves(_settings(template), _is_module)):
        yield from nested(value)


def _settings(template: nn.Module) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(template) if field.init}
    # Not getattr: on a bound module that would adopt the nested templates.
    return {name: vars(template)[name] for name in names - {"parent", "name"}}


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)
