"""Where each array lives. Models hold no layout: it follows from the parameters' roles."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lm.errors import UserError, require
from lm.roles import Role, Roles, role_of
from lm.training.protocols import Tree
from lm.training.trees import name_of

AXES = ("data", "fsdp", "tensor")  # Every mesh has these.
ROW_AXES = ("data", "fsdp", "expert")  # These split the batch.


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """`data` splits the batch; `fsdp` splits it and the weights; `tensor` splits each layer.

    `expert` splits the batch and each layer's experts. One axis may be -1, which takes the devices
    that the others leave.
    """

    data: int = -1
    fsdp: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def axes(self) -> tuple[str, ...]:
        return AXES if self.expert == 1 else (*ROW_AXES, "tensor")

    def sizes(self, devices: int, batch_size: int, microbatches: int = 1) -> tuple[int, ...]:
        """The size of each of `axes`, if this mesh and batch fit `devices`."""
        given = [getattr(self, axis) for axis in self.axes]
        described = " x ".join(f"mesh.{a}={n}" for a, n in zip(self.axes, given, strict=True))
        require(
            all(size >= 1 or size == -1 for size in given) and given.count(-1) <= 1,
            f"{described} is no mesh. Each size must be at least 1, or -1 on one axis.",
        )
        sizes = tuple(devices // abs(math.prod(given)) if size == -1 else size for size in given)
        parts = row_shards(dict(zip(self.axes, sizes, strict=True)))
        require(
            math.prod(sizes) == devices,
            f"{described} does not fit the {devices} device(s). Make the product {devices}.",
        )
        require(
            batch_size >= 1 and batch_size % (parts * microbatches) == 0,
            f"train.batch_size={batch_size} cannot be split over {parts} device(s) and "
            f"{microbatches} microbatch(es). Make it a positive multiple of "
            f"{parts * microbatches}.",
        )
        return sizes


def make_mesh(shape: MeshShape, batch_size: int, microbatches: int = 1) -> Mesh:
    sizes = shape.sizes(jax.device_count(), batch_size, microbatches)
    # Not jax.make_mesh, which takes GPUs on several nodes for TPU slices and refuses them.
    grid = device_grid(sizes, jax.devices())
    return Mesh(grid, shape.axes, axis_types=(AxisType.Auto,) * grid.ndim)


def device_grid(sizes: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """`devices` in that shape. The later axes exchange more, and so get the faster links."""

    def island(device: Any) -> int:  # A TPU slice, or a node of GPUs.
        return getattr(device, "slice_index", None) or 0

    if devices[0].platform != "tpu":
        return np.array(sorted(devices, key=lambda d: (island(d), d.id))).reshape(sizes)
    slices = collections.Counter(map(island, devices))
    require(
        len(set(slices.values())) == 1,
        f"TPU slices of {sorted(slices.values())} devices make no mesh. Use slices of one size.",
    )
    across: list[int] = []  # How many slices each axis spans.
    for size in sizes:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    within = [size // spanned for size, spanned in zip(sizes, across, strict=True)]
    try:
        if len(slices) == 1:
            return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    except (AssertionError, NotImplementedError) as error:  # As jax refuses a topology.
        raise UserError(
            f"jax cannot lay a mesh of {' x '.join(map(str, sizes))} over these {len(devices)} TPU "
            "devices. Start one process on every host of the slice, or change mesh.data, "
            f"mesh.fsdp and mesh.tensor. ({str(error)[:200]})"
        ) from error


def row_shards(sizes: Mapping[str, int]) -> int:
    """Into how many parts a mesh of this shape splits a batch."""
    return math.prod(sizes.get(axis, 1) for axis in ROW_AXES)


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(tuple(a for a in ROW_AXES if a in mesh.shape)))


def weight_shardings(tree: Tree, mesh: Mesh, roles: Roles | None = None) -> Tree:
    """For parameters, and for optimizer state that mirrors them.

    Matrices are split on both sides, as in Megatron: `tensor` takes the columns of a projection
    into a layer, the rows of one out of it, and a table's rows. Each matrix of a stack is split
    alike, and `expert` splits the stack. The codes of a quantized matrix are split along their
    first side. The rest is replicated, as is any side that its axis does not divide.
    """

    def fitting(size: int, *axes: str) -> tuple[str, ...] | None:
        axes = tuple(axis for axis in axes if axis in mesh.shape)
        return axes if axes and size % math.prod(mesh.shape[a] for a in axes) == 0 else None

    def place(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> NamedSharding:
        if x.ndim > 1 and np.issubdtype(x.dtype, np.integer):
            first = fitting(x.shape[0], "expert", "fsdp", "tensor") or fitting(x.shape[0], "expert")
            return NamedSharding(mesh, PartitionSpec(first))
        role = role_of(name_of(path), x.shape, roles)
        if x.ndim < 2 or (x.ndim > 2 and not role.is_projection):
            return NamedSharding(mesh, PartitionSpec())
        rows_first = role in (Role.OUTPUT, Role.EMBEDDING, Role.TABLE)
        axes = ("tensor", "fsdp") if rows_first else ("fsdp", "tensor")
        sides = map(fitting, x.shape[-3:], ("expert", *axes)[-x.ndim :])
        return NamedSharding(mesh, PartitionSpec(*[None] * (x.ndim - 3), *sides))

    return jax.tree.map_with_path(place, tree)
