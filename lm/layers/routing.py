"""Takes tokens to their experts and back, at a cost that follows the tokens and not the experts.

`jax.lax.ragged_dot` is a masked product over all experts on a CPU, and by default on a GPU. Here
the tokens are sorted by expert into tiles of equal size, as in MegaBlocks (Gale et al., 2023), and
a loop visits the tiles that are in use. There is room for the worst case, so no token is dropped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from lm import xla
from lm.errors import require
from lm.layers.device import pinned
from lm.layers.weights import Matrix, Weight, times

Kernels = dict[str, Matrix]  # `out` is `[experts, inner, D]`, and the others `[experts, D, inner]`.
Activation = Callable[[dict[str, Array]], Array]  # Of the products with those others, by name.


def through_experts(
    activation: Activation, kernels: Kernels, x: Array, chosen: Array, gates: Array
) -> Array:
    """`[N, D]` -> `[N, D]`: for each token, the sum of its experts' outputs times their `gates`.

    `chosen` and `gates` are `[N, K]`, and -1 chooses no expert. On a mesh, a device gathers the
    tokens along the `expert` axis and applies its own experts, and the results are summed.
    """
    mesh = jax.sharding.get_abstract_mesh()
    experts, parts = len(jax.tree.leaves(kernels)[0]), mesh.shape.get("expert", 1)
    require(
        experts % parts == 0,
        f"{experts} experts cannot be split over mesh.expert={parts}. Make it divide {experts}.",
    )

    def on_device(kernels: Kernels, x: Array, chosen: Array, gates: Array) -> Array:
        load, own = chosen.size / experts, experts // parts
        if parts > 1:
            chosen -= own * jax.lax.axis_index("expert")
        size = _tile_size(load, len(x))
        tiles = _sort_into_tiles(chosen, own, size)
        y: Array = _apply(activation, own * load / size, kernels, x, gates, tiles)
        return y

    if mesh.size <= 1:
        return on_device(kernels, x, chosen, gates)

    def dividing(size: int, *axes: str) -> tuple[str, ...]:
        axes = tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)
        return () if size % math.prod(mesh.shape[axis] for axis in axes) else axes

    stack, rows = dividing(experts, "expert"), PartitionSpec(dividing(len(x), "data", "fsdp"))
    plain = not any(isinstance(kernel, Weight) for kernel in kernels.values())
    inner = dividing(jax.tree.leaves(kernels["out"])[0].shape[1], "tensor") if plain else ()
    sides = {name: (inner,) if name == "out" else (None, inner) for name in kernels}
    specs = {name: PartitionSpec(stack, *(sides[name] if inner else ())) for name in kernels}
    return jax.shard_map(
        lambda *arguments: jax.lax.psum(on_device(*arguments), stack + inner),
        in_specs=(specs, rows, rows, rows),
        out_specs=rows,
        check_vma=False,
    )(kernels, x, chosen, gates)


def _tile_size(load: float, tokens: int) -> int:
    """An expert wastes half a tile on average, and each tile reads its expert's weights again.

    The sum of those two costs is least at a multiple of the root of an expert's mean `load`.
    """
    factor, multiple = (8, 16) if xla.platform() == "cpu" else (32, 128)
    return min(multiple * math.ceil(factor * math.sqrt(load) / multiple), tokens)


class _Tiles(NamedTuple):
    """A choice is an index into the flat `[N, K]`. A slot is one into the flat `[tiles, size]`."""

    used: Array  # How many tiles hold a token. They come first.
    experts: Array  # [tiles]
    choices: Array  # [tiles, size]. It is past the end for an empty slot.
    slots: Array  # [N, K]. It is past the end for a choice of none of these experts.


def _sort_into_tiles(chosen: Array, experts: int, size: int) -> _Tiles:
    count = (chosen.size + min(experts, chosen.size) * (size - 1)) // size
    indices = jnp.arange(chosen.size)
    keys = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    keys, order = jax.lax.sort_key_val(keys, indices)
    loads = jnp.sum(keys == jnp.arange(experts)[:, None], 1)
    needed = -(-loads // size)
    ends = needed.cumsum()
    gaps = (ends - needed) * size - (loads.cumsum() - loads)  # The empty slots before each expert.
    slots = indices + gaps.at[keys].get(mode="fill", fill_value=count * size)
    choices = jnp.full(count * size, chosen.size).at[slots].set(order, unique_indices=True)
    return _Tiles(
        ends[-1],
        jnp.sum(ends <= jnp.arange(count)[:, None], 1),
        choices.reshape(count, size),
        jnp.zeros_like(slots).at[order].set(slots, unique_indices=True).reshape(chosen.shape),
    )


def _enter(kernels: Kernels, x: Array) -> dict[str, Array]:
    return {name: times(x, kernel) for name, kernel in kernels.items() if name != "out"}


def _leave(activation: Activation, kernels: Kernels, inner: Any, gates: Array) -> Array:
    hidden = activation(inner)
    return times((hidden * gates[:, None]).astype(hidden.dtype), kernels["out"])


def _run(
    activation: Activation, turns: float, kernels: Kernels, x: Array, gates: Array, tiles: _Tiles
) -> tuple[Array, dict[str, Array]]:
    """Also gives each tile's products before the activation, for the backward pass."""

    def tile(index: Array) -> tuple[Array, dict[str, Array]]:
        own, tokens, gate = _contents(index, kernels, gates, tiles)
        inner = _enter(own, _rows(x, tokens))
        return _leave(activation, own, inner, gate), inner

    def turn(index: Array, results: Any) -> Any:
        return _put(results, index, tile(index))

    empty = _room(len(tiles.experts), jax.eval_shape(tile, 0))
    y, inner = _loop(turns, tiles.used, turn, empty)
    return _by_token(y, tiles).sum(1), inner


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(
    activation: Activation, turns: float, kernels: Kernels, x: Array, gates: Array, tiles: _Tiles
) -> Array:
    """The derived gradient would add up a whole stack for each tile, and scatter the tokens."""
    return _run(activation, turns, kernels, x, gates, tiles)[0]


def _forward(activation: Activation, turns: float, *arguments: Any) -> Any:
    learning = [x.value if x.perturbed else None for x in jax.tree.leaves(arguments[0])]
    values = custom_vjp_primal_tree_values(arguments)
    y, inner = _run(activation, turns, *values)
    return y, (*values, inner, learning)


def _backward(activation: Activation, turns: float, saved: Any, d_y: Array) -> Any:
    kernels, x, gates, tiles, inner, learning = saved
    structure = jax.tree.structure(kernels)

    def turn(index: Array, results: Any) -> Any:
        own, tokens, gate = _contents(index, kernels, gates, tiles)
        leaves, expert = jax.tree.leaves(own), tiles.experts[index]

        def whole(parts: list[Any]) -> Any:  # What is frozen or quantized gets no gradient.
            pairs = zip(leaves, parts, strict=True)
            return jax.tree.unflatten(
                structure, (old if new is None else new for old, new in pairs)
            )

        def tile(parts: list[Any], x: Array, gate: Array) -> Array:
            again = _enter(whole(parts), x)  # Only its derivative is used.
            stored = jax.tree.map(_known, again, _pick(inner, index))
            return _leave(activation, whole(parts), stored, gate)

        pull = jax.vjp(tile, _pick(learning, expert), _rows(x, tokens), gate)[1]
        d_own, *d_rows = pull(_rows(d_y, tokens))
        sums = jax.tree.map(jnp.add, _pick(results[0], expert), d_own)
        return _put(results[0], expert, sums), _put(results[1], index, d_rows)

    shape = tiles.choices.shape
    sums = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.float32), learning)
    rows = [jnp.zeros((*shape, x.shape[1]), x.dtype), jnp.zeros(shape, gates.dtype)]
    sums, (d_x, d_gates) = _loop(turns, tiles.used, turn, (sums, rows))
    sums = jax.tree.map(lambda d, w: d.astype(w.dtype), sums, learning)
    d_kernels = jax.tree.unflatten(structure, sums)
    return d_kernels, _by_token(d_x, tiles).sum(1), _by_token(d_gates, tiles), None


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


@jax.custom_jvp
def _known(computed: Array, stored: Array) -> Array:
    """The value that is `stored`, with the derivative of the same value as it is `computed`."""
    return stored


_known.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _loop(turns: float, used: Array, turn: Callable[[Array, Any], Any], first: Any) -> Any:
    # Only the data knows the length. `matmul_flops` counts the `turns` that the tokens would fill.
    with jax.named_scope(f"turns={turns}"):
        return jax.lax.fori_loop(0, used, turn, first)


def _contents(index: Array, kernels: Kernels, gates: Array, tiles: _Tiles) -> Any:
    """A tile's kernels, tokens and gates. An empty slot has a gate of 0."""
    choices = tiles.choices[index]
    gate = gates.ravel().at[choices].get(mode="fill", fill_value=0)
    return _pick(kernels, tiles.experts[index]), *pinned((choices // gates.shape[1], gate))


def _rows(x: Array, tokens: Array) -> Array:
    return pinned(x.at[tokens].get(mode="clip"))


def _by_token(values: Array, tiles: _Tiles) -> Array:
    """`[tiles, size, ...]` -> `[N, K, ...]`."""
    return jax.lax.collapse(values, 0, 2).at[tiles.slots].get(mode="fill", fill_value=0)


def _room(count: int, shapes: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), shapes)


def _pick(stacks: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), stacks)


def _put(stacks: Any, index: Array, values: Any) -> Any:
    update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return jax.tree.map(update, stacks, values)
