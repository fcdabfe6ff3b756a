"""Low-rank adaptation of any task (Hu et al., 2022)."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from lm.layers.weights import LowRank, takes_weights, unpacked
from lm.metrics.mean import Mean
from lm.roles import Role, role_of
from lm.training.protocols import Task, Tree, better_of

ADAPTERS = "lora"


@dataclasses.dataclass(frozen=True)
class LoRA:
    """`task`, with `scale * down @ up` added to each matrix that `targets` names.

    The factors are kept under `params["lora"]`, by the names of their matrices. `up` starts at
    zero, so the first model is the task's own.
    """

    task: Task
    targets: Collection[str]
    rank: int
    scale: float

    @property
    def better(self) -> Mapping[str, str]:
        return better_of(self.task)

    def init(self, key: Array, batch: Tree) -> tuple[Tree, Tree]:
        params, carry = self.task.init(key, batch)
        matrices, factors = traverse_util.flatten_dict(params, sep="/"), {}
        for number, name in enumerate(sorted(self.targets)):
            *experts, inputs, outputs = shape = matrices[name].shape
            down = jax.random.normal(jax.random.fold_in(key, number), (*experts, inputs, self.rank))
            # A table's input is a single 1, where a kernel's is a whole vector.
            is_table = role_of(name, shape) is Role.EMBEDDING
            factors[f"{name}/down"] = down * (outputs if is_table else inputs) ** -0.5
            factors[f"{name}/up"] = jnp.zeros((*experts, self.rank, outputs))
        return {**params, ADAPTERS: traverse_util.unflatten_dict(factors, sep="/")}, carry

    def loss(
        self, params: Tree, carry: Tree, batch: Tree, key: Array | None
    ) -> tuple[dict[str, Mean], Tree]:
        params = attached(params, self.scale)
        params = params if takes_weights(self.task) else unpacked(params)
        return self.task.loss(params, carry, batch, key)


def attached(params: Tree, scale: float) -> Tree:
    """The task's own parameters, with a `LowRank` for each matrix that has factors."""

    def attach(base: Tree, factors: Tree) -> Tree:
        if not isinstance(base, dict):
            return LowRank(base, factors["down"], scale * factors["up"])
        return base | {name: attach(base[name], factors[name]) for name in factors}

    return attach({name: x for name, x in params.items() if name != ADAPTERS}, params[ADAPTERS])


def switched_off(params: Tree) -> Tree:
    """The model that LoRA began from, in the same arrays, from `params` with or without `attached`.

    A task that does not `takes_weights` is given sums, from which the adapters cannot be taken.
    """

    def is_adapted(x: Tree) -> bool:
        return type(x) is LowRank  # A subclass is part of the base.

    own = {name: x for name, x in params.items() if name != ADAPTERS}
    return jax.tree.map(lambda x: x.base if is_adapted(x) else x, own, is_leaf=is_adapted)
