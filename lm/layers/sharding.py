"""Pins activations to the mesh, so that the compiler moves weights and not them."""

from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import PartitionSpec

_AXES = {"data", "fsdp", "tensor"}


def shard(x: Array, tensor_axis: int | None = None) -> Array:
    """Splits axis 0 over `data` and `fsdp`, and `tensor_axis` over `tensor`, under such a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _AXES.issubset(mesh.axis_names):
        return x
    axes: list[tuple[str, ...] | str | None] = [("data", "fsdp"), *[None] * (x.ndim - 1)]
    if tensor_axis is not None and x.shape[tensor_axis] % mesh.shape["tensor"] == 0:
        axes[tensor_axis] = "tensor"
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*axes))


def on_each_device(attend: Callable[..., Array], *arrays: Array) -> Array:
    """Runs a kernel on each device's own rows and heads: of three `[B, T, H, d]` and a `[B, T]`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _AXES.issubset(mesh.axis_names):
        return attend(*arrays)
    rows = PartitionSpec(("data", "fsdp"))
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
