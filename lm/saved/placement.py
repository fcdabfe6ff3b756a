"""Puts a model's weights on the devices: `--dtype` and `--mesh`. Only weights need jax."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from lm.errors import require, require_choice
from lm.roles import Role, Roles, role_of

if TYPE_CHECKING:
    from lm.training import MeshShape

DTYPES = ("auto", "float32", "bfloat16")

MeshLike: TypeAlias = "str | Mapping[str, int] | MeshShape | None"
Tree = Any


@dataclasses.dataclass(frozen=True)
class Placement:
    dtype: str = "auto"
    mesh: "MeshShape | None" = None  # None: one device.

    @classmethod
    def of(cls, dtype: str, mesh: MeshLike) -> Self:
        require_choice("dtype", dtype, DTYPES)
        return cls(dtype, mesh_shape(mesh))

    def put(self, params: Tree, roles: Roles | None = None) -> Tree:
        """`Stored.params` on the devices. The host holds a shard or two at a time."""
        import jax

        from lm import xla
        from lm.layers.weights import Weight
        from lm.training.trees import name_of

        def put(path: jax.tree_util.KeyPath, x: Any, sharding: Any) -> Any:
            if isinstance(x, Weight):
                return jax.device_put(x, sharding)
            dtype = self._held_as(role_of(name_of(path), x.shape, roles), x)

            def read(index: Any) -> np.ndarray:
                return np.asarray(x[index], dtype)

            if sharding is None:
                placed = jax.device_put(read((slice(None),) * len(x.shape)))
            else:
                placed = jax.make_array_from_callback(x.shape, sharding, read)
            return placed.block_until_ready()  # Or blocks would queue up on the host.

        tree: Any
        leaves, tree = jax.tree.flatten_with_path(params, lambda x: isinstance(x, Weight))
        shardings = tree.flatten_up_to(self._shardings(params, roles))
        jobs = [(*leaf, sharding) for leaf, sharding in zip(leaves, shardings, strict=True)]
        is_imported = all(hasattr(x, "narrowest") for _, x in leaves)  # Orbax has its own threads.
        each: Any = xla.in_pairs if is_imported else map
        return tree.unflatten(each(lambda job: put(*job), jobs))

    def _held_as(self, role: Role, x: Any) -> Any:
        """Only matrices are ever narrow. A layer converts each to its own precision."""
        import jax.numpy as jnp

        from lm import xla

        if not role.is_linear_map:
            return x.dtype
        if self.dtype != "auto":
            return jnp.dtype(self.dtype)
        # Widening them gains nothing but speed on a CPU.
        return x.dtype if xla.platform() == "cpu" else getattr(x, "narrowest", x.dtype)

    def _shardings(self, params: Tree, roles: Roles | None) -> Tree:
        """As in training."""
        import jax

        from lm.layers.weights import Weight
        from lm.training.sharding import make_mesh, weight_shardings

        if self.mesh is None:
            return jax.tree.map(lambda _: None, params, is_leaf=lambda x: isinstance(x, Weight))
        return weight_shardings(params, make_mesh(self.mesh, batch_size=jax.device_count()), roles)


def mesh_shape(mesh: MeshLike) -> "MeshShape | None":
    """From text such as "fsdp=2,tensor=4", or a mapping. `data` takes the devices left over."""
    if not mesh:
        return None
    from lm.training import MeshShape

    if isinstance(mesh, MeshShape):
        return mesh
    if isinstance(mesh, Mapping):
        pairs = [(axis, str(size)) for axis, size in mesh.items()]
    else:
        pairs = [part.partition("=")[::2] for part in re.split(r"[,\s]+", str(mesh).strip())]
    require(
        all(re.fullmatch(r"-1|[1-9][0-9]*", size) for _, size in pairs)
        and len(dict(pairs)) == len(pairs),
        f"{mesh!r} is no mesh. Give each axis once, with its number of devices, as in "
        "fsdp=2,tensor=4.",
    )
    for axis, _ in pairs:
        require_choice("axis of the mesh", axis, list(dataclasses.asdict(MeshShape())))
    sizes = {axis: int(size) for axis, size in pairs}
    return MeshShape(**({"data": 1} if -1 in sizes.values() else {}) | sizes)


def with_devices(mesh: MeshLike) -> "MeshShape | None":
    """`mesh_shape` for a command, which on a CPU first makes the virtual devices that it needs."""
    if shape := mesh_shape(mesh):
        from lm.training import cpu

        with contextlib.suppress(RuntimeError):  # jax has started, so its devices are settled.
            cpu.set_up(shape)
    return shape


def as_trained(config: Mapping[str, Any]) -> Placement:
    """For a run's own figures. Weights that were split in training are split on this machine."""
    split = {axis: n for axis, n in config.get("mesh", {}).items() if axis != "data" and n != 1}
    if not split:
        return Placement()
    import jax

    fits = min(split.values()) > 0 and jax.device_count() % math.prod(split.values()) == 0
    return Placement.of("auto", split if fits else {"fsdp": -1})
