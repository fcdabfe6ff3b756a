"""Llama (Touvron et al., 2023) and the models of its shape: Mistral, Qwen2, Qwen3 and OLMo 2."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, Block, LocalAttention
from lm.models import Decoder
from lm.pretrained.attention import (
    FULL,
    LOCAL,
    ROTARY_DEFAULTS,
    layer_types,
    local_mixer,
    our_rotary,
    rotary_in,
    their_layer_types,
    their_rotary,
    windowed,
)
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    Unsupported,
    attention_in,
    head_width,
    inner_width,
    our_activation,
    their_activation,
    within,
)


def attention_settings(c: Config) -> Config:
    return {
        "heads": c["num_attention_heads"],
        "kv_heads": c["num_key_value_heads"] or 0,
        "head_width": c["head_dim"],
        "dropout": float(c["attention_dropout"]),
        "bias": c.get("attention_bias", False),
    }


def decoder(c: Config, activation: str = "hidden_act", **changes: Any) -> ConfigDict:
    """The network of this shape, with `changes` to its settings."""
    usual = {
        "context": c["max_position_embeddings"],
        "width": c["hidden_size"],
        "layers": c["num_hidden_layers"],
        "mixer": spec(Attention, **attention_settings(c)),
        "mlp": spec(
            MLP,
            ratio=c["intermediate_size"] / c["hidden_size"],
            activation=our_activation(c, activation),
            gated=True,
            bias=c.get("mlp_bias", False),
        ),
        "positions": changes.get("positions") or our_rotary(c),
        "norm": "rms",
        "norm_epsilon": c["rms_norm_eps"],
        "tied": c["tie_word_embeddings"],
    }
    return spec(Decoder, **usual | changes)


def decoder_config(network: Any, activation: str = "hidden_act") -> Config:
    attention = attention_in(network)
    return {
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads or attention.heads,
        "head_dim": head_width(network),
        "attention_dropout": attention.dropout,
        "intermediate_size": inner_width(network),
        activation: their_activation(network.mlp.activation),
        **their_rotary(rotary_in(network)),
        "rms_norm_eps": network.norm_epsilon,
        "tie_word_embeddings": network.tied,
    }


def causal(stem: str) -> dict[str, Architecture]:
    return dict.fromkeys((f"{stem}ForCausalLM", f"{stem}Model"), Architecture("next_token"))


def in_layers(names: dict[str, str]) -> dict[str, str]:
    return within(BLOCK, "model.layers.{}.", names)


def bias_config(network: Any) -> Config:
    return {"attention_bias": attention_in(network).bias}


DEFAULTS: Config = {
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 0,
    "head_dim": 0,
    "attention_dropout": 0.0,
    "intermediate_size": 11_008,
    "hidden_act": "silu",
    **ROTARY_DEFAULTS,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
QUERY_KEY_NORMS = in_layers(
    {"mixer/query_norm": "self_attn.q_norm", "mixer/key_norm": "self_attn.k_norm"}
)
OUTPUT_NORMS = in_layers(
    {
        "mixer_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
)


def _llama(c: Config) -> ConfigDict:
    if (c["sliding_window"] or c["max_position_embeddings"]) < c["max_position_embeddings"]:
        raise Unsupported("sliding_window", c["sliding_window"], "null")
    return decoder(c)


LLAMA = Family(
    model_type="llama",
    architectures=causal("Llama"),
    defaults=DEFAULTS | {"attention_bias": False, "mlp_bias": False, "sliding_window": 0},
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1.0, "is_causal": True},
    network=_llama,
    config=lambda n: decoder_config(n) | bias_config(n) | {"mlp_bias": n.mlp.bias},
    weights={
        "embedding": "model.embed_tokens.weight",
        **in_layers(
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
            }
        ),
        "final_norm": "model.norm",
        "unembedding": "lm_head",
    },
    prefix="model.",
    copies={"lm_head.weight": "embed_tokens.weight"},
    spare=r".*rotary_emb\.inv_freq",
    roles={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
)


def _mistral(c: Config) -> ConfigDict:
    window = c["sliding_window"]
    usual = LOCAL if window and window < c["max_position_embeddings"] else FULL
    return decoder(c, **windowed(layer_types(c, lambda _: usual), attention_settings(c), window))


def _window_config(network: Any) -> Config:
    return {"sliding_window": getattr(local_mixer(network), "window", None)}


MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architectures=causal("Mistral"),
    defaults=DEFAULTS
    | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "intermediate_size": 14_336,
        "sliding_window": 4096,
        "layer_types": [],
    },
    network=_mistral,
    config=lambda network: decoder_config(network) | _window_config(network),
    mixers=(Attention, LocalAttention),
)


def _qwen(c: Config, **more: Any) -> ConfigDict:
    window = c["sliding_window"] if c["use_sliding_window"] else None
    types = layer_types(c, lambda i: LOCAL if window and i >= c["max_window_layers"] else FULL)
    return decoder(c, **windowed(types, attention_settings(c) | more, window))


def _qwen_config(network: Any) -> Config:
    types = their_layer_types(network)
    return {
        **decoder_config(network),
        **_window_config(network),
        "use_sliding_window": LOCAL in types,
        "max_window_layers": [*types, LOCAL].index(LOCAL),
        "layer_types": types,
    }


QWEN2 = dataclasses.replace(
    MISTRAL,
    model_type="qwen2",
    architectures=causal("Qwen2"),
    defaults=MISTRAL.defaults
    | {
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "intermediate_size": 22_016,
        "use_sliding_window": False,
        "max_window_layers": 28,
    },
    network=lambda c: _qwen(c, bias=True, out_bias=False),
    config=_qwen_config,
    roles=dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>"),
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architectures=causal("Qwen3"),
    defaults=QWEN2.defaults | {"head_dim": 128, "attention_bias": False},
    network=lambda c: _qwen(c, query_key_norm=True, norm_epsilon=c["rms_norm_eps"]),
    config=lambda network: _qwen_config(network) | bias_config(network),
    weights={**LLAMA.weights, **QUERY_KEY_NORMS},
)


def _olmo2(c: Config) -> ConfigDict:
    norms = {"query_key_norm": True, "norm_across_heads": True, "norm_epsilon": c["rms_norm_eps"]}
    return decoder(
        c,
        mixer=spec(Attention, **attention_settings(c), **norms),
        block=spec(Block, input_norm=False, output_norm=True),
    )


OLMO2 = dataclasses.replace(
    LLAMA,
    model_type="olmo2",
    architectures=causal("Olmo2"),
    defaults=DEFAULTS | {"vocab_size": 50_304, "attention_bias": False, "rms_norm_eps": 1e-5},
    network=_olmo2,
    config=lambda network: decoder_config(network) | bias_config(network),
    weights={**LLAMA.weights, **QUERY_KEY_NORMS, **OUTPUT_NORMS},
    roles={"eos_token": "<|endoftext|>"},
)
