"""The families with linear-time mixers: Mamba-2, and Qwen3.5, which mixes them with attention."""

import dataclasses
import math
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import Attention, GatedDeltaNet, Mamba2
from lm.models import Decoder
from lm.pretrained.attention import FULL, in_pattern, layer_types, our_rotary, rotary_in
from lm.pretrained.family import BLOCK, Architecture, Config, Family, Malformed, Unsupported, within
from lm.pretrained.llama import (
    DEFAULTS,
    QWEN3,
    attention_settings,
    bias_config,
    causal,
    decoder,
    decoder_config,
    in_layers,
)

LINEAR = "linear_attention"  # One of their `layer_types`.

# Their settings -> ours.
_MAMBA = {
    "expand": "expand",
    "head_dim": "head_width",
    "state_size": "state_size",
    "n_groups": "groups",
    "conv_kernel": "convolution",
    "use_bias": "bias",
    "use_conv_bias": "convolution_bias",
}
_DELTA = {
    "linear_num_value_heads": "heads",
    "linear_num_key_heads": "key_heads",
    "linear_value_head_dim": "head_width",
    "linear_key_head_dim": "key_width",
    "linear_conv_kernel_dim": "convolution",
}
_NO_LIMITS: tuple[list[Any], ...] = ([], [0, math.inf], [0, {"__float__": "Infinity"}])
_DECAY = {"step_bias": "dt_bias", "log_rate": "A_log"}


def _mamba(c: Config) -> ConfigDict:
    if c["time_step_limit"] not in _NO_LIMITS:
        raise Unsupported("time_step_limit", c["time_step_limit"], "0 to infinity")
    if c["num_heads"] * c["head_dim"] != c["expand"] * c["hidden_size"]:
        raise Malformed("num_heads times head_dim is not expand times hidden_size")
    settings = {ours: c[theirs] for theirs, ours in _MAMBA.items()}
    return spec(
        Decoder,
        context=c["max_position_embeddings"],
        width=c["hidden_size"],
        layers=c["num_hidden_layers"],
        mixer=spec(Mamba2, **settings, norm_epsilon=c["layer_norm_epsilon"]),
        mlp=None,
        positions="none",
        norm="rms",
        norm_epsilon=c["layer_norm_epsilon"],
        tied=c["tie_word_embeddings"],
    )


def _mamba_config(network: Any) -> Config:
    mixer = network.mixer
    return {
        **{theirs: getattr(mixer, ours) for theirs, ours in _MAMBA.items()},
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_heads": mixer.expand * network.width // mixer.head_width,
        "layer_norm_epsilon": network.norm_epsilon,
        "tie_word_embeddings": network.tied,
    }


MAMBA2 = Family(
    model_type="mamba2",
    architectures=causal("Mamba2"),
    defaults={
        "vocab_size": 32_768,
        "max_position_embeddings": 2048,  # Ours alone. It is what the paper's models trained on.
        "hidden_size": 4096,
        "num_hidden_layers": 64,
        "num_heads": 128,
        "expand": 2,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [],
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": False,
    },
    fixed={"hidden_act": "silu"},
    network=_mamba,
    config=_mamba_config,
    mixers=(Mamba2,),
    mlps=(type(None),),
    weights={
        "embedding": "backbone.embeddings.weight",
        BLOCK + "mixer_norm": "backbone.layers.{}.norm",
        **within(
            BLOCK + "mixer/",
            "backbone.layers.{}.mixer.",
            {
                "output_gate": "in_proj",
                **{f"{part}_projection": "in_proj" for part in ("value", "key", "query")},
                "step": "in_proj",
                **{f"{part}_convolution": "conv1d" for part in ("value", "key", "query")},
                **_DECAY,
                "skip": "D",
                "scale": "norm.weight",
                "readout": "out_proj",
            },
        ),
        "final_norm": "backbone.norm_f",
        "unembedding": "lm_head",
    },
    prefix="backbone.",
    copies={"lm_head.weight": "embeddings.weight"},
    roles={"eos_token": "<|endoftext|>"},
)


def _qwen(c: Config) -> ConfigDict:
    every, epsilon = c["full_attention_interval"], c["rms_norm_eps"]
    types = layer_types(c, lambda index: LINEAR if (index + 1) % every else FULL)
    if LINEAR in types and c["hidden_act"] not in ("silu", "swish"):  # The convolutions use it too.
        raise Unsupported("hidden_act", c["hidden_act"], "silu")
    norms = {"query_key_norm": True, "norm": "offset_rms", "norm_epsilon": epsilon}
    attention = spec(Attention, **attention_settings(c), **norms, gated=True)
    sizes = {ours: c[theirs] for theirs, ours in _DELTA.items()}
    delta = spec(GatedDeltaNet, **sizes, norm_epsilon=epsilon)
    # A position has three parts, for images. In text they are equal, so their layout is moot.
    ropes = {
        setting: {key: x for key, x in c[setting].items() if not key.startswith("mrope_")}
        for setting in ("rope_parameters", "rope_scaling")
    }
    return decoder(
        c,
        **in_pattern(types, {FULL: ("full", attention), LINEAR: ("delta", delta)}),
        positions=our_rotary(c | ropes),
        norm="offset_rms",
    )


def _qwen_config(network: Any) -> Config:
    mixers = network.mixers()
    delta = next((m for m in mixers if isinstance(m, GatedDeltaNet)), None)
    sizes = delta.spelled_out(network.width) if delta else None
    return {
        **decoder_config(network),
        **bias_config(network),
        **{theirs: getattr(sizes, ours) for theirs, ours in _DELTA.items() if sizes},
        **({"hidden_act": "silu"} if delta else {}),
        "partial_rotary_factor": rotary_in(network).fraction,
        "layer_types": [LINEAR if isinstance(m, GatedDeltaNet) else FULL for m in mixers],
    }


QWEN3_5_TEXT = dataclasses.replace(
    QWEN3,
    model_type="qwen3_5_text",
    architectures={**causal("Qwen3_5"), **causal("Qwen3_5Text")},
    defaults=DEFAULTS
    | {
        "vocab_size": 248_320,
        "max_position_embeddings": 32_768,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attention_bias": False,
        "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_value_head_dim": 128,
        "linear_key_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "layer_types": [],
        "full_attention_interval": 4,
    },
    fixed={"is_causal": True, "attn_output_gate": True},
    network=_qwen,
    config=_qwen_config,
    mixers=(Attention, GatedDeltaNet),
    weights={
        **QWEN3.weights,
        **in_layers({"mixer/gate": "self_attn.q_proj"}),
        **within(
            BLOCK + "mixer/",
            "model.layers.{}.linear_attn.",
            {
                **{f"{part}_projection": "in_proj_qkv" for part in ("query", "key", "value")},
                **{f"{part}_convolution": "conv1d" for part in ("query", "key", "value")},
                "output_gate": "in_proj_z",
                "strength": "in_proj_b",
                "step": "in_proj_a",
                **_DECAY,
                "norm": "norm",
                "readout": "out_proj",
            },
        ),
    },
    by_head="q_proj",
    spare=r"(mtp|visual)\..*",  # The layers that predict further tokens, and that read images.
)

# Of a model that also reads images, this is the language model.
QWEN3_5 = dataclasses.replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5",
    architectures={
        "Qwen3_5ForConditionalGeneration": Architecture("next_token"),
        **QWEN3_5_TEXT.architectures,
    },
)
