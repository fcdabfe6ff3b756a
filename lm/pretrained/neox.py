"""GPT-NeoX (Black et al., 2022), which is also Pythia's architecture."""

from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, Block
from lm.models import Decoder
from lm.pretrained.attention import our_rotary, rotary_in, their_rotary
from lm.pretrained.family import (
    BLOCK,
    Config,
    Family,
    attention_in,
    inner_width,
    our_activation,
    their_activation,
    within,
)
from lm.pretrained.llama import causal


def _network(c: Config) -> ConfigDict:
    usual_names = {"rope_theta": c["rotary_emb_base"], "partial_rotary_factor": c["rotary_pct"]}
    return spec(
        Decoder,
        context=c["max_position_embeddings"],
        width=c["hidden_size"],
        layers=c["num_hidden_layers"],
        mixer=spec(
            Attention,
            heads=c["num_attention_heads"],
            dropout=float(c["attention_dropout"]),
            bias=c["attention_bias"],
        ),
        mlp=spec(
            MLP,
            ratio=c["intermediate_size"] / c["hidden_size"],
            activation=our_activation(c, "hidden_act"),
            bias=True,
        ),
        block=spec(Block, parallel=c["use_parallel_residual"]),
        positions=our_rotary(c | usual_names),
        norm="layer",
        norm_bias=True,
        norm_epsilon=c["layer_norm_eps"],
        dropout=float(c["hidden_dropout"]),
        tied=c["tie_word_embeddings"],
    )


def _config(network: Any) -> Config:
    attention, rotary = attention_in(network), rotary_in(network)
    return {
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": attention.heads,
        "attention_dropout": attention.dropout,
        "attention_bias": attention.bias,
        "intermediate_size": inner_width(network),
        "hidden_act": their_activation(network.mlp.activation),
        "use_parallel_residual": getattr(network.block, "parallel", False),
        "rotary_emb_base": rotary.base,
        "rotary_pct": rotary.fraction,
        "rope_scaling": their_rotary(rotary)["rope_scaling"],
        "layer_norm_eps": network.norm_epsilon,
        "hidden_dropout": network.dropout,
        "tie_word_embeddings": network.tied,
    }


GPT_NEOX = Family(
    model_type="gpt_neox",
    architectures=causal("GPTNeoX"),
    defaults={
        "vocab_size": 50_432,
        "max_position_embeddings": 2048,
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "attention_dropout": 0.0,
        "attention_bias": True,
        "intermediate_size": 24_576,
        "hidden_act": "gelu",
        "use_parallel_residual": True,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "rope_scaling": {},
        "rope_parameters": {},
        "layer_norm_eps": 1e-5,
        "hidden_dropout": 0.0,
        "tie_word_embeddings": False,
        "is_decoder": False,  # It is causal whatever this says.
    },
    fixed={"is_causal": True},
    network=_network,
    config=_config,
    weights={
        "embedding": "gpt_neox.embed_in.weight",
        **within(
            BLOCK,
            "gpt_neox.layers.{}.",
            {
                "mixer_norm": "input_layernorm",
                "mixer/query": "attention.query_key_value",
                "mixer/key": "attention.query_key_value",
                "mixer/value": "attention.query_key_value",
                "mixer/out": "attention.dense",
                "mlp_norm": "post_attention_layernorm",
                "mlp/up": "mlp.dense_h_to_4h",
                "mlp/out": "mlp.dense_4h_to_h",
            },
        ),
        "final_norm": "gpt_neox.final_layer_norm",
        "unembedding": "embed_out",
    },
    by_head="query_key_value",
    prefix="gpt_neox.",
    copies={"lm_head.weight": "embed_in.weight"},
    spare=r".*rotary_emb\.inv_freq|layers\.\d+\.attention\.(masked_)?bias",
    roles=dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
)
