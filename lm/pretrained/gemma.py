"""Gemma 2 and the text model of Gemma 3 (Gemma Team, 2024 and 2025)."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import Block
from lm.pretrained import llama
from lm.pretrained.attention import (
    FULL,
    LOCAL,
    layer_types,
    local_mixer,
    our_rotary,
    rotary_in,
    rotary_of_layers,
    their_layer_types,
    windowed,
)
from lm.pretrained.family import Architecture, Config, attention_in, head_width

_ACTIVATION = "hidden_activation"


def _network(c: Config, period: int, rotary: ConfigDict, both: Config, **local: Any) -> ConfigDict:
    """The last layer of each `period` sees the whole text. All layers have the settings `both`."""
    types = layer_types(c, lambda index: LOCAL if (index + 1) % period else FULL)
    settings = llama.attention_settings(c) | both | {"scale_width": c["query_pre_attn_scalar"]}
    return llama.decoder(
        c,
        _ACTIVATION,
        **windowed(types, settings, c["sliding_window"], **local),
        positions=rotary,
        block=spec(Block, output_norm=True),
        norm="offset_rms",
        embedding_scale=c["hidden_size"] ** 0.5,
        logit_cap=float(c["final_logit_softcapping"] or 0),
    )


def _config(network: Any) -> Config:
    usual = llama.decoder_config(network, _ACTIVATION)
    return {
        **usual,
        # The same function, under the one name that other engines take for a Gemma.
        _ACTIVATION: usual[_ACTIVATION].replace("gelu_new", _DEFAULTS[_ACTIVATION]),
        **llama.bias_config(network),
        "query_pre_attn_scalar": attention_in(network).scale_width or head_width(network),
        "sliding_window": getattr(local_mixer(network), "window", network.context),
        "layer_types": their_layer_types(network),
        "final_logit_softcapping": float(network.logit_cap) or None,
    }


def _gemma2(c: Config) -> ConfigDict:
    return _network(c, 2, our_rotary(c), {"score_cap": float(c["attn_logit_softcapping"] or 0)})


def _gemma2_config(network: Any) -> Config:
    cap = float(attention_in(network).score_cap)
    return _config(network) | {"attn_logit_softcapping": cap or None}


_DEFAULTS = {key: value for key, value in llama.DEFAULTS.items() if key != "hidden_act"} | {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "intermediate_size": 9216,
    _ACTIVATION: "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": [],
}

GEMMA2 = dataclasses.replace(
    llama.MISTRAL,
    model_type="gemma2",
    architectures=llama.causal("Gemma2"),
    defaults=_DEFAULTS
    | {
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    fixed=llama.LLAMA.fixed | {"use_bidirectional_attention": False},
    network=_gemma2,
    config=_gemma2_config,
    weights={
        **llama.LLAMA.weights,
        **llama.in_layers({"mlp_norm": "pre_feedforward_layernorm"}),
        **llama.OUTPUT_NORMS,
    },
    roles={f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")},
)


def _gemma3(c: Config) -> ConfigDict:
    return _network(
        c,
        c["sliding_window_pattern"],
        rotary_of_layers(c, FULL, c["rope_theta"], scaled=True),
        {"query_key_norm": True, "norm": "offset_rms", "norm_epsilon": c["rms_norm_eps"]},
        positions=rotary_of_layers(c, LOCAL, c["rope_local_base_freq"], scaled=False),
    )


def _gemma3_config(network: Any) -> Config:
    local = rotary_in(network, local_mixer(network))
    return _config(network) | {"rope_local_base_freq": local.base}


GEMMA3_TEXT = dataclasses.replace(
    GEMMA2,
    model_type="gemma3_text",
    architectures=dict.fromkeys(
        ("Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3ForConditionalGeneration"),
        Architecture("next_token"),
    ),
    defaults=_DEFAULTS
    | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "final_logit_softcapping": 0.0,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    network=_gemma3,
    config=_gemma3_config,
    weights={**GEMMA2.weights, **llama.QUERY_KEY_NORMS},
    spare=r"(vision_tower|multi_modal_projector)\..*",
)
GEMMA3 = dataclasses.replace(GEMMA3_TEXT, model_type="gemma3")  # With a vision tower, left unread.
