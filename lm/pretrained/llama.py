"""Llama (Touvron et al., 2023) and the models of its shape, such as SmolLM2 and Mistral."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, Rotary
from lm.models import Decoder
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    Malformed,
    Unsupported,
    head_width,
    inner_width,
    our_activation,
    their_activation,
    within,
)

# For each kind of scaling, their settings -> those of `Rotary`.
_SCALINGS = {
    "default": {},
    "linear": {"factor": "stretch"},
    "llama3": {
        "factor": "stretch",
        "original_max_position_embeddings": "original_context",
        "low_freq_factor": "low_turns",
        "high_freq_factor": "high_turns",
    },
}


def _rotary(c: Config) -> ConfigDict:
    setting = "rope_scaling" if c["rope_scaling"] else "rope_parameters"  # transformers 4 and 5.
    rope = {key: value for key, value in c[setting].items() if value is not None}
    kind = str(rope.pop("rope_type", rope.pop("type", "default")))
    base = rope.pop("rope_theta", c["rope_theta"])
    if kind not in _SCALINGS:
        raise Unsupported(f"the rope_type of {setting}", kind, ", ".join(_SCALINGS))
    if lacking := [theirs for theirs in _SCALINGS[kind] if theirs not in rope]:
        raise Malformed(f"{setting} lacks {', '.join(map(repr, lacking))}")
    scaling = {ours: rope.pop(theirs) for theirs, ours in _SCALINGS[kind].items()}
    if not all(type(value) in (int, float) for value in (base, *scaling.values())):
        raise Unsupported(setting, c[setting], "numbers")
    for key, value in rope.items():
        if (key, value) != ("partial_rotary_factor", 1):
            raise Unsupported(f"{setting}.{key}", value)
    return spec(Rotary, base=float(base), **scaling)


def _network(c: Config) -> ConfigDict:
    if (c["sliding_window"] or c["max_position_embeddings"]) < c["max_position_embeddings"]:
        raise Unsupported("sliding_window", c["sliding_window"], "null")
    return spec(
        Decoder,
        context=c["max_position_embeddings"],
        width=c["hidden_size"],
        layers=c["num_hidden_layers"],
        mixer=spec(
            Attention,
            heads=c["num_attention_heads"],
            kv_heads=c["num_key_value_heads"],
            head_width=c["head_dim"],
            dropout=float(c["attention_dropout"]),
            bias=c["attention_bias"],
        ),
        mlp=spec(
            MLP,
            ratio=c["intermediate_size"] / c["hidden_size"],
            activation=our_activation(c, "hidden_act"),
            gated=True,
            bias=c["mlp_bias"],
        ),
        positions=_rotary(c),
        norm="rms",
        norm_epsilon=c["rms_norm_eps"],
        tied=c["tie_word_embeddings"],
    )


def _config(network: Any) -> Config:
    rotary = network.positions if isinstance(network.positions, Rotary) else Rotary()
    kind = "default" if rotary.stretch == 1 else "llama3" if rotary.original_context else "linear"
    scaling = {theirs: getattr(rotary, ours) for theirs, ours in _SCALINGS[kind].items()}
    return {
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": network.mixer.heads,
        "num_key_value_heads": network.mixer.kv_heads or network.mixer.heads,
        "head_dim": head_width(network),
        "attention_dropout": network.mixer.dropout,
        "attention_bias": network.mixer.bias,
        "intermediate_size": inner_width(network),
        "hidden_act": their_activation(network.mlp.activation),
        "mlp_bias": network.mlp.bias,
        "rope_theta": rotary.base,  # The older spelling, which both versions read.
        "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
        "rms_norm_eps": network.norm_epsilon,
        "tie_word_embeddings": network.tied,
    }


LLAMA = Family(
    model_type="llama",
    architectures=dict.fromkeys(("LlamaForCausalLM", "LlamaModel"), Architecture("next_token")),
    defaults={
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 0,
        "head_dim": 0,
        "attention_dropout": 0.0,
        "attention_bias": False,
        "intermediate_size": 11_008,
        "hidden_act": "silu",
        "mlp_bias": False,
        "rope_theta": 10_000.0,
        "rope_scaling": {},
        "rope_parameters": {},
        "sliding_window": 0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    },
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1.0, "is_causal": True},
    network=_network,
    config=_config,
    weights={
        "embedding": "model.embed_tokens.weight",
        **within(
            BLOCK,
            "model.layers.{}.",
            {
                "mixer_norm": "input_layernorm",
                "mixer/query": "self_attn.q_proj",
                "mixer/key": "self_attn.k_proj",
                "mixer/value": "self_attn.v_proj",
                "mixer/out": "self_attn.o_proj",
                "mlp_norm": "post_attention_layernorm",
                "mlp/gate": "mlp.gate_proj",
                "mlp/up": "mlp.up_proj",
                "mlp/out": "mlp.down_proj",
            },
        ),
        "final_norm": "model.norm",
        "unembedding": "lm_head",
    },
    prefix="model.",
    copies={"lm_head.weight": "embed_tokens.weight"},
    spare=r".*rotary_emb\.inv_freq",
    roles={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
)

MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architectures=dict.fromkeys(("MistralForCausalLM", "MistralModel"), Architecture("next_token")),
    defaults=LLAMA.defaults
    | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "intermediate_size": 14_336,
        "sliding_window": 4096,
    },
)
