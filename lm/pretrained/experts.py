"""Mixtral (Jiang et al., 2024) and Qwen3-MoE: Mistral and Qwen3, with experts for an MLP."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import Experts
from lm.pretrained.family import (
    Config,
    Malformed,
    Unsupported,
    inner_width,
    our_activation,
    warn_if_training_differs,
)
from lm.pretrained.llama import MISTRAL, QWEN3, causal, in_layers
from lm.pretrained.weights import Slice

_MOST_EXPERTS = 10**4
_ROUTING = {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}
_FUSED = re.compile(r"(.*\.)mlp\.(gate\.weight|experts\.gate_up_proj|experts\.down_proj)")


def _with_experts(
    network: ConfigDict, c: Config, count: int, inner: int, renormalized: bool
) -> ConfigDict:
    active = c["num_experts_per_tok"]
    if not active <= count <= _MOST_EXPERTS:
        raise Malformed(f"num_experts_per_tok is {active:,}, of {count:,} experts")
    network.mlp = spec(
        Experts,
        experts=count,
        active=active,
        ratio=inner / c["hidden_size"],
        activation=our_activation(c, "hidden_act"),
        gated=True,
        gates="renormalized" if renormalized else "probabilities",
        # Their loss is a mean over the layers, and is `active` if the load is even.
        balance=c["router_aux_loss_coef"] * active / c["num_hidden_layers"],
    )
    return network


def _routing_config(network: Any) -> Config:
    coefficient = network.mlp.balance * network.layers / network.mlp.active
    return {"num_experts_per_tok": network.mlp.active, "router_aux_loss_coef": coefficient}


def _weights(mlp: str, names: tuple[str, ...]) -> dict[str, str]:
    """`names` are those of an expert's gate, up and out projections."""
    pairs = zip(("gate", "up", "out"), names, strict=True)
    stacks = {f"mlp/expert_{{}}/{ours}": f"{mlp}.experts.{{}}.{theirs}" for ours, theirs in pairs}
    return in_layers({"mlp/router": f"{mlp}.gate.weight", **stacks})


def _unfused(mlp: str, names: tuple[str, ...], tensors: Mapping[str, Slice]) -> dict[str, Slice]:
    """`transformers` 5 can also save a layer's experts as it holds them: in two stacks."""
    found = {}
    for name, stored in tensors.items():
        fused, shape = _FUSED.fullmatch(name), stored.get_shape()
        if fused and fused[2] == "gate.weight":
            found[f"{fused[1]}{mlp}.gate.weight"] = stored
        elif fused and len(shape) == 3 and shape[0] <= _MOST_EXPERTS:
            parts = names[2:] if "down" in fused[2] else names[:2]
            size = shape[1] // len(parts)
            found |= {
                f"{fused[1]}{mlp}.experts.{expert}.{part}.weight": _Rows(stored, expert, rows)
                for expert in range(shape[0])
                for part, rows in zip(parts, (range(size), range(size, shape[1])), strict=False)
            }
        else:
            found[name] = stored
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class _Rows:
    """A `Slice` of some rows of one matrix in a stack."""

    stack: Slice
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.stack.get_shape()[2]]

    def get_dtype(self) -> str:
        return str(self.stack.get_dtype())

    def __getitem__(self, index: Any) -> Any:
        rows = slice(self.rows.start, self.rows.stop)
        return self.stack[self.expert : self.expert + 1, rows][0][index]


def _mixtral(c: Config) -> ConfigDict:
    warn_if_training_differs(c, "router_jitter_noise", 0.0)
    dense = MISTRAL.network(c | {"layer_types": []})
    return _with_experts(dense, c, c["num_local_experts"], c["intermediate_size"], True)


def _mixtral_config(network: Any) -> Config:
    experts = {"num_local_experts": network.mlp.experts}
    return MISTRAL.config(network) | _routing_config(network) | experts


_MIXTRAL_NAMES = "block_sparse_moe", ("w1", "w3", "w2")
MIXTRAL = dataclasses.replace(
    MISTRAL,
    model_type="mixtral",
    architectures=causal("Mixtral"),
    defaults=MISTRAL.defaults
    | _ROUTING
    | {"sliding_window": 0, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "router_jitter_noise": 0.0},
    network=_mixtral,
    config=_mixtral_config,
    mlps=(Experts,),
    weights={**MISTRAL.weights, **_weights(*_MIXTRAL_NAMES)},
    respelled=functools.partial(_unfused, *_MIXTRAL_NAMES),
)


def _qwen3(c: Config) -> ConfigDict:
    dense = QWEN3.network(c | {"layer_types": [], "max_window_layers": 0})  # All layers are alike.
    if c["mlp_only_layers"]:
        raise Unsupported("mlp_only_layers", c["mlp_only_layers"], "[]")
    count = c["num_local_experts"] or c["num_experts"]  # transformers 5 and 4.
    return _with_experts(dense, c, count, c["moe_intermediate_size"], c["norm_topk_prob"])


def _qwen3_config(network: Any) -> Config:
    dense = QWEN3.config(network)
    del dense["layer_types"], dense["max_window_layers"], dense["intermediate_size"]
    return {
        **dense,
        **_routing_config(network),
        "num_experts": network.mlp.experts,
        "moe_intermediate_size": inner_width(network),
        "norm_topk_prob": network.mlp.renormalizes,
    }


_QWEN3_NAMES = "mlp", ("gate_proj", "up_proj", "down_proj")
QWEN3_MOE = dataclasses.replace(
    QWEN3,
    model_type="qwen3_moe",
    architectures=causal("Qwen3Moe"),
    defaults=QWEN3.defaults
    | _ROUTING
    | {
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": 0,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_local_experts": 0,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "mlp_only_layers": [],
    },
    fixed=QWEN3.fixed | {"decoder_sparse_step": 1},
    network=_qwen3,
    config=_qwen3_config,
    mlps=(Experts,),
    weights={**QWEN3.weights, **_weights(*_QWEN3_NAMES)},
    respelled=functools.partial(_unfused, *_QWEN3_NAMES),
)
