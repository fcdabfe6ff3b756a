"""Holds the matrices that do not learn as compactly as they came: quantized, or in half precision.

With LoRA on top, the first is QLoRA (Dettmers et al., 2023).
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import traverse_util
from jax import Array

from lm.layers.weights import LowRank, Weight, full, unpacked
from lm.metrics.mean import Mean
from lm.models.networks import compute_dtype
from lm.models.quantization import BY_BITS
from lm.roles import Role, Roles, role_of
from lm.training.protocols import Task, Tree, better_of
from lm.training.trees import name_of

_HALVES = ("bfloat16", "float16")


class Adapted(LowRank):
    """A quantized matrix and the adapter of a finished run, whose sum would be float32."""


@dataclasses.dataclass(frozen=True, eq=False)
class Compact:
    """`task`, with other `forms` for some matrices. Their values must be given to the trainer."""

    task: Task
    forms: Mapping[str, Any]  # By name: the shapes of a `Weight`, or that of a narrow array.

    @property
    def better(self) -> Mapping[str, str]:
        return better_of(self.task)

    def init(self, key: Array, batch: Tree) -> tuple[Tree, Tree]:
        def reshaped(path: jax.tree_util.KeyPath, x: Array) -> Any:
            name = name_of(path)
            return optax.tree.zeros_like(self.forms[name]) if name in self.forms else x

        params, carry = self.task.init(key, batch)
        return jax.tree.map_with_path(reshaped, params), carry

    def loss(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[dict[str, Mean], Tree]:
        return self.task.loss(params, carry, batch, key)


def forms_of(params: Tree, dtype: str = "") -> dict[str, Any]:
    """Those of `params` that take less than float32.

    Given the `dtype` of the products, an array counts only if its file has it in that very type.
    """
    forms, dtype = {}, compute_dtype(dtype).name if dtype == "auto" else dtype
    for path, x in jax.tree.leaves_with_path(params, _is_weight):
        name = name_of(path)
        if isinstance(x, Weight):
            forms[name] = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), x)
        elif (own := getattr(x, "narrowest", x.dtype).name) in _HALVES and dtype in ("", own):
            forms[name] = jax.ShapeDtypeStruct(x.shape, own)
    return forms


def forms_in(arrays: Mapping[str, Any], roles: Roles | None = None) -> dict[str, Any]:
    """`forms_of` the parameters among a manifest's `arrays`."""
    shapes = {name: jax.ShapeDtypeStruct(*row[:2]) for name, row in arrays.items()}
    params = traverse_util.unflatten_dict(shapes, sep="/").get("params")
    return forms_of(from_arrays(params, roles))


def fitted_to(task: Task, params: Tree) -> Tree:
    """`params` to start from, with each `Weight` unpacked but those that `task` holds as such."""
    forms = task.forms if isinstance(task, Compact) else {}
    return jax.tree.map_with_path(
        lambda path, x: x if name_of(path) in forms else full(x), params, is_leaf=_is_weight
    )


def from_arrays(arrays: Tree, roles: Roles | None = None, name: str = "") -> Tree:
    """A checkpoint's nested arrays, or their shapes, with each `Weight` put together again."""
    if not isinstance(arrays, Mapping):
        return arrays
    for kind in BY_BITS.values():
        if {*arrays, "is_kernel"} == {field.name for field in dataclasses.fields(kind)}:
            is_kernel = role_of(name.rstrip("/"), (1, 1), roles) is not Role.EMBEDDING
            return kind(**arrays, is_kernel=is_kernel)
    if arrays.keys() == {"base", "down", "up"} and _is_weight(
        base := from_arrays(arrays["base"], roles, name)
    ):
        return Adapted(base, arrays["down"], arrays["up"])
    return {key: from_arrays(x, roles, f"{name}{key}/") for key, x in arrays.items()}


def merged(params: Tree) -> Tree:
    """A model to use, from `params` with adapters attached. What is quantized stays so."""

    def merge(x: Any) -> Any:
        base = x.base if type(x) is LowRank else x
        if not _is_weight(base):
            x = full(x)
            return x * np.float32(1) if x.dtype.name in _HALVES else x  # It may be on disk still.
        x = jax.tree.map(np.asarray, x)
        if type(x) is not LowRank:
            return x
        if not isinstance(earlier := x.base, Adapted):
            return Adapted(x.base, x.down, x.up)
        down: Any = np.concatenate([earlier.down, x.down], -1)
        up: Any = np.concatenate([earlier.up, x.up], -2)
        return Adapted(earlier.base, down, up)

    return jax.tree.map(merge, params, is_leaf=_is_weight)


def parameter_count(params: Tree) -> int:
    """A `Weight` counts as the matrix that it stands for."""
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(unpacked, params)))


def _is_weight(x: Any) -> bool:
    return isinstance(x, Weight)
