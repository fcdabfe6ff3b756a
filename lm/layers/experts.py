"""A sparse mixture of experts (Shazeer et al., 2017), which takes the place of an MLP."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.errors import require, require_choice
from lm.layers.context import Context
from lm.layers.device import pinned, shard, to_float32
from lm.layers.losses import LOSSES, STATISTICS
from lm.layers.pointwise import MLP, activate
from lm.layers.routing import through_experts
from lm.layers.weights import Matrix, accepts_weights, matrix, parameter
from lm.metrics.mean import Mean
from lm.roles import Role


@accepts_weights
class Experts(nn.Module):
    """MLPs with no biases, of which a router chooses the `active` best for each token.

    No token is dropped, so a token's output never depends on the rest of its batch.
    """

    experts: int = 8
    active: int = 2
    shared: int = 0  # Further experts that every token goes through (Dai et al., 2024).
    ratio: float = 2.0  # Each expert's inner width over the model's.
    activation: str = "gelu"
    gated: bool = False
    zero_init: bool = False
    # The chosen experts' weights: the router's "probabilities", or those "renormalized" to sum to
    # 1. "auto" does not renormalize a lone expert's, or the task would teach the router nothing.
    gates: str = "auto"
    balance: float = 0.01  # The weight of each layer's balancing loss (Fedus et al., 2022).

    @property
    def renormalizes(self) -> bool:
        return self.active > 1 if self.gates == "auto" else self.gates == "renormalized"

    @nn.compact
    def __call__(self, x: Array, ctx: Context) -> Array:
        self._check()
        x, shape, width = x.reshape(-1, x.shape[-1]), x.shape, x.shape[-1]
        inner = max(round(self.ratio * width), 1)
        chosen, gates = self._route(x, jnp.broadcast_to(ctx.real, shape[:-1]).ravel())
        kernels = {
            name: _Kernels((self.experts, width, inner), Role.INPUT, False, name=name)()
            for name in (("up", "gate") if self.gated else ("up",))
        }
        out = _Kernels((self.experts, inner, width), Role.OUTPUT, self.zero_init, name="out")
        y = shard(through_experts(self._hidden, kernels | {"out": out()}, x, chosen, gates))
        if self.shared:  # Side by side, they are one wider MLP.
            ratio = self.shared * inner / width
            y += MLP(ratio, self.activation, self.gated, zero_init=self.zero_init, name="shared")(x)
        return y.reshape(shape)

    @nn.nowrap
    def _route(self, x: Array, real: Array) -> tuple[Array, Array]:
        """`[N, D]` -> each token's experts, which are -1 for padding, and their gates `[N, K]`."""
        init = nn.initializers.normal(x.shape[1] ** -0.5)
        router = parameter(self, "router", init, (self.experts, x.shape[1]), Role.OTHER)
        probabilities = pinned(nn.softmax(shard(to_float32("nd,ed->ne", x, router))))
        best = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.active)[1]
        is_chosen = best[..., None] == jnp.arange(self.experts)  # [N, K, E]
        gates = jnp.sum(probabilities[:, None] * is_chosen, -1)
        if self.renormalizes:
            gates /= gates.sum(-1, keepdims=True)

        tokens = real.sum(dtype=jnp.float32)
        load = jnp.sum(is_chosen & real[:, None, None], (0, 1)) / self.active
        self.sow(STATISTICS, "expert_load", Mean(load, tokens))
        if self.balance:  # It is `balance` if the load is even.
            shares = load / jnp.maximum(tokens, 1)
            total = self.experts * jnp.sum(shares * probabilities, where=real[:, None])
            self.sow(LOSSES, "balance_loss", Mean(self.balance * total, tokens))
        return jnp.where(real[:, None], best, -1), pinned(gates)

    @nn.nowrap
    def _hidden(self, inner: dict[str, Array]) -> Array:
        if self.gated:
            return activate(self.activation, inner["gate"]) * inner["up"]
        return activate(self.activation, inner["up"])

    @nn.nowrap
    def _check(self) -> None:
        require_choice("kind of gates", self.gates, ("auto", "probabilities", "renormalized"))
        require(
            1 <= self.active <= self.experts,
            f"A token cannot use {self.active} of {self.experts} experts. Set model.mlp.active "
            "between 1 and model.mlp.experts.",
        )
        require(self.shared >= 0, f"The shared experts must be 0 or more, not {self.shared}.")
        require(0 < self.ratio < math.inf, f"An expert's ratio must be above 0, not {self.ratio}.")
        require(
            0 <= self.balance < math.inf,
            f"The balancing loss's weight must be 0 or more, not {self.balance}.",
        )


class _Kernels(nn.Module):
    shape: tuple[int, int, int]  # [experts, in, out]
    role: Role
    zero_init: bool

    @nn.compact
    def __call__(self) -> Matrix:
        std = self.shape[1] ** -0.5
        init = nn.initializers.zeros if self.zero_init else nn.initializers.normal(std)
        return matrix(self, "kernel", init, self.shape, self.role)
