"""Plain operations, spelled as each device needs them. The layers hold the mathematics alone.

Nothing here changes a value by more than rounding.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from lm import xla

Tree = TypeVar("Tree")

_AXES = {"data", "fsdp", "tensor"}
_MANY_KEYS = 256  # From here on, attention's weights are much of a step's memory.
_FEW_QUERIES = 8
FEW_ROWS = range(1, 33)  # Are quicker `on_the_left`. Even a single one gains, by about 8%.


# On a mesh: activations are constrained, so that the compiler moves weights and not them.


def _row_axes() -> tuple[str, ...]:
    """Those of the current mesh's axes that split the batch."""
    names = jax.sharding.get_abstract_mesh().axis_names
    return tuple(axis for axis in ("data", "fsdp", "expert") if axis in names)


def _row_shards() -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _row_axes())


def shard(x: Array, tensor_axis: int | None = None) -> Array:
    """Splits axis 0 as the batch is split, and `tensor_axis` over `tensor`, under such a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _AXES.issubset(mesh.axis_names):
        return x
    axes: list[tuple[str, ...] | str | None] = [_row_axes(), *[None] * (x.ndim - 1)]
    if tensor_axis is not None and x.shape[tensor_axis] % mesh.shape["tensor"] == 0:
        axes[tensor_axis] = "tensor"
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*axes))


def on_each_device(attend: Callable[..., Array], *arrays: Array) -> Array:
    """Runs a kernel on each device's own rows and heads: of three `[B, T, H, d]` and a `[B, T]`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _AXES.issubset(mesh.axis_names):
        return attend(*arrays)
    rows = PartitionSpec(None if len(arrays[0]) % _row_shards() else _row_axes())
    divides = all(x.shape[2] % mesh.shape["tensor"] == 0 for x in arrays[:3])
    heads = PartitionSpec(*rows, None, "tensor" if divides else None)
    specs = heads, heads, heads, rows
    return jax.shard_map(attend, in_specs=specs, out_specs=heads, check_vma=False)(*arrays)


def whole_rows(table: Array) -> Array:
    """Gathers a table's columns, so that looking rows up leaves the batch split as it is."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _AXES.issubset(mesh.axis_names):
        return table
    rows = "tensor" if len(table) % mesh.shape["tensor"] == 0 else None
    return jax.lax.with_sharding_constraint(table, PartitionSpec(rows, None))


# On a CPU: XLA would rather compute a value again than store it. A pin holds only in a program
# that is compiled with `lm.xla.compiler_options`.


def pinned(x: Tree) -> Tree:
    """On a CPU, `x` and its gradient are each computed once, and not inside every use of them."""
    return jax.lax.optimization_barrier(x) if xla.platform() == "cpu" else x


def on_one_cpu() -> bool:
    return xla.platform() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def masked(scores: Array, visible: Array) -> Array:
    """Hidden scores become the lowest float. With -inf, a row that sees nothing would give NaN."""
    # A CPU reads a mask of floats several times as fast as one of booleans.
    return jnp.where(pinned(visible.astype(jnp.float32)) > 0, scores, jnp.finfo(jnp.float32).min)


def softmax(scores: Array) -> Array:
    """`jax.nn.softmax` over the last axis, with each stage stored."""
    is_large = xla.platform() == "cpu" and scores.shape[-1] >= _MANY_KEYS
    return _lean_softmax(scores) if is_large else _softmax(scores)


def _softmax(scores: Array) -> Array:
    scores = pinned(scores)
    peak = pinned(jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    powers = pinned(jnp.exp(scores - peak))
    return powers * pinned(1 / powers.sum(-1, keepdims=True))


@jax.custom_jvp
def _lean_softmax(scores: Array) -> Array:
    """Its gradient needs only the result, where the derived one keeps the powers as well."""
    return _softmax(scores)


@_lean_softmax.defjvp
def _softmax_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, d_scores = pinned(_softmax(*primals)), pinned(*tangents)
    return weights, weights * (d_scores - pinned((weights * d_scores).sum(-1, keepdims=True)))


def standardize(x: Array, centred: bool, epsilon: float) -> Array:
    """`x` over its root mean square along the last axis, after taking its mean out if `centred`."""
    if centred:
        x = pinned(x - pinned(x.mean(-1, keepdims=True)))
    return pinned(x * pinned(jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)))


def turn(x: Array, angles: Array) -> Array:
    """Turns each pair of channels `(i, i + d / 2)` of `[..., d]` by its angle, `[..., d / 2]`."""
    angles = angles[..., None, :]
    cos, sin = pinned((jnp.cos(angles), jnp.sin(angles) * np.array([[-1], [1]], np.float32)))
    halves = pinned(x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1))
    return pinned(halves * cos + halves[..., ::-1, :] * sin).reshape(x.shape).astype(x.dtype)


def bernoulli(key: Array, chance: float, shape: tuple[int, ...]) -> Array:
    """`jax.random.bernoulli`, bit for bit.

    On a CPU jax runs Threefry (Salmon et al., 2011) as a loop that stores every round. Written
    out, it stays in registers.
    """
    if not on_one_cpu() or jax.random.key_data(key).shape != (2,):
        return jax.random.bernoulli(key, chance, shape)
    first, second = jax.random.key_data(key)
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    a, b = first, second + jnp.arange(math.prod(shape), dtype=jnp.uint32)
    for turn in range(1, 6):
        for shift in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            a += b
            b = a ^ (b << shift | b >> 32 - shift)
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
    return pinned((a ^ b) >> 9 < math.ceil(np.float32(chance) * 2**23)).reshape(shape)


def over_rows(work: Callable[..., Array], *arrays: Any, separable: bool) -> Array:
    """`work(*arrays)`. If the rows are `separable`, one CPU device takes them in halves.

    XLA gives a batch of small products to one core, but runs independent operations at once.
    """
    rows = len(jax.tree.leaves(arrays)[0])
    if not separable or not on_one_cpu() or rows < 2:
        return work(*arrays)
    leaves, tree = jax.tree.flatten(arrays)
    halves = zip(*(jnp.split(x, [rows // 2]) for x in leaves), strict=True)
    return jnp.concatenate([work(*jax.tree.unflatten(tree, half)) for half in halves])


def product(x: Array, kernel: Array) -> Array:
    """`[N, in]` and `[in, out]` -> `[N, out]`."""
    if xla.platform() != "cpu":
        return x @ kernel
    if x.dtype == kernel.dtype == jnp.bfloat16:
        return _widening("ni,io->no", x, kernel).astype(x.dtype)
    return _cpu_product(x, kernel)


def on_the_left(matrix: Array, x: Array) -> Array:
    """`[out, in]` and `[N, in]` -> float32 `[N, out]`, in a form that is quick for `FEW_ROWS`.

    A CPU repacks the right side of a product on every call. For a batch of 8 tokens, repacking the
    matrix takes longer than the arithmetic.
    """
    # Without the barriers, XLA folds the transposes in and so swaps the sides back.
    barrier = jax.lax.optimization_barrier
    return barrier(to_float32("oi,in->on", matrix, barrier(x.T))).T


def query_key_products(queries: Array, keys: Array, is_step: bool) -> Array:
    """`[B, G, n, d]` and `[B, G, S, d]` -> float32 `[B, G, n, S]`.

    For a step of decoding, a CPU takes the few queries one by one, and so repacks no keys.
    """
    if is_step and on_one_cpu() and queries.shape[2] <= _FEW_QUERIES:
        return jnp.stack(
            [to_float32("bgd,bgsd->bgs", x, keys) for x in jnp.unstack(queries, axis=2)], 2
        )
    return to_float32("bgtd,bgsd->bgts", queries, keys)


def kernel_tangent(x: Array, d_kernel: Array) -> Array:
    """`x @ d_kernel`, spelled so that the kernel's gradient reads a stored transpose of `x`.

    The CPU's quick product cannot transpose its left side, and the other takes up to twice as long.
    """
    return jnp.einsum("in,io->no", pinned(x.T), pinned(d_kernel))


@jax.custom_jvp
def _cpu_product(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _tangent(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    x, kernel = pinned(primals[0]), primals[1]
    d_x, d_kernel = tangents
    terms = [] if isinstance(d_x, SymbolicZero) else [d_x @ kernel]
    if not isinstance(d_kernel, SymbolicZero):
        terms.append(kernel_tangent(x, d_kernel))
    return x @ kernel, pinned(sum(terms[1:], terms[0]))


_cpu_product.defjvp(_tangent, symbolic_zeros=True)


# In half precision: some products, such as logits and attention scores, are read in float32.


def to_float32(subscripts: str, x: Array, y: Array) -> Array:
    """An einsum in the precision of `x`, backward pass included, with a float32 result.

    With `preferred_element_type` alone the cotangent is float32, and so are both backward products.
    """
    if x.dtype == jnp.float32:
        return _einsum(subscripts, x, y.astype(x.dtype))
    widens = xla.platform() == "cpu" and x.dtype == jnp.bfloat16 and x.ndim == y.ndim == 2
    return (_widening if widens else _narrow)(subscripts, x, y.astype(x.dtype))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(subscripts, x, y, preferred_element_type=jnp.float32)


_narrow = jax.custom_jvp(_einsum, nondiff_argnums=(0,))


@functools.partial(_narrow.defjvp, symbolic_zeros=True)
def _narrow_tangent(subscripts: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, y), (d_x, d_y) = primals, tangents
    pairs = (p for p in ((d_x, y), (x, d_y)) if not any(isinstance(a, SymbolicZero) for a in p))
    first, *rest = (jnp.einsum(subscripts, *pair) for pair in pairs)
    return _narrow(subscripts, x, y), sum(rest, first).astype(jnp.float32)


# A CPU uses its bfloat16 instructions only where the result is float32, in the backward pass too.
_widening = jax.custom_vjp(_einsum, nondiff_argnums=(0,))


def _widening_forward(subscripts: str, x: Array, y: Array) -> tuple[Array, Any]:
    return _einsum(subscripts, x := pinned(x), y), (x, y)


def _widening_backward(subscripts: str, saved: Any, d_out: Array) -> tuple[Array, Array]:
    (x, y), (left, right, out) = saved, re.split(",|->", subscripts)
    d_out = pinned(d_out.astype(x.dtype))
    d_x = _einsum(f"{out},{right}->{left}", d_out, y)
    # As in `kernel_tangent`. Unless it is flat, XLA only relabels it, and widens the product.
    stored = pinned(x.T.ravel()).reshape(x.T.shape)
    d_y = pinned(jnp.matmul(stored, d_out, preferred_element_type=jnp.float32))
    return d_x.astype(x.dtype), (d_y if right[0] == left[1] else d_y.T).astype(y.dtype)


_widening.defvjp(_widening_forward, _widening_backward)


# On a GPU: the gradient of a look-up is a scatter, whose additions race. To make it deterministic
# XLA sorts every element of every row, which is hundreds of times the work of sorting the ids.


def look_up(table: Array, ids: ArrayLike, mode: str | None = None) -> Array:
    """`[V, D]` and `[B, ...]` -> `[B, ..., D]`. `mode` is jax's, for ids beyond the table."""
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    if not _in_order(ids):
        return table.at[ids].get(mode=mode)
    # Each device sorts its own part of the batch, so that only the sums travel.
    devices = _row_shards()
    return _look_up(len(table), 1 if len(ids) % devices else devices, mode, table, ids)


def look_up_in_rows(x: Array, ids: Array) -> Array:
    """`[B, T, D]` and `[B, K]` -> `[B, K, D]`: each row of the batch is a table of its own."""
    if not _in_order(ids):
        return x[jnp.arange(len(x))[:, None], ids]
    return jax.vmap(functools.partial(_look_up, x.shape[1], 1, None))(x, ids)


def _in_order(ids: Array) -> bool:
    return xla.platform() == "gpu" and xla.deterministic() and ids.size > 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _look_up(size: int, parts: int, mode: str | None, table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode=mode)


def _forward(size: int, parts: int, mode: str | None, table: Array, ids: Array) -> Any:
    return table.at[ids].get(mode=mode), ids


def _backward(size: int, parts: int, mode: str | None, ids: Array, cotangent: Array) -> Any:
    ids = ids.astype(jnp.int32).reshape(parts, -1)
    ids = jnp.where(ids < 0, ids + size, ids)
    rows = cotangent.astype(jnp.float32).reshape(*ids.shape, -1)
    if parts > 1:
        ids, rows = shard(ids), shard(rows)
    sums = jax.vmap(_sum_by_id, (0, 0, None))(ids, rows, size)
    return sums.sum(0).astype(cotangent.dtype), None


_look_up.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=2)
def _sum_by_id(ids: Array, rows: Array, size: int) -> Array:
    """`[N]` and `[N, D]` -> `[size, D]`: the running sum at the end of each run of equal ids."""

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        same = (left[0] == right[0])[:, None]
        return right[0], jnp.where(same, left[1], 0) + right[1]

    ids, order = jax.lax.sort_key_val(ids, jnp.arange(len(ids)))
    _, running = jax.lax.associative_scan(add, (ids, rows[order]))
    last = jnp.full(size, -1).at[ids].max(jnp.arange(len(ids)))  # A maximum has no order.
    return jnp.where(last[:, None] >= 0, running[last], 0)
