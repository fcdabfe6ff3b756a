"""GPT-2 (Radford et al., 2019)."""

from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention
from lm.models import Decoder
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    inner_width,
    our_activation,
    their_activation,
    warn_if_training_differs,
    within,
)


def _network(c: Config) -> ConfigDict:
    warn_if_training_differs(c, "embd_pdrop", c["resid_pdrop"])
    return spec(
        Decoder,
        context=c["n_positions"],
        width=c["n_embd"],
        layers=c["n_layer"],
        mixer=spec(
            Attention,
            heads=c["n_head"],
            scaled=c["scale_attn_weights"],
            dropout=float(c["attn_pdrop"]),
            bias=True,
        ),
        mlp=spec(
            MLP,
            ratio=c["n_inner"] / c["n_embd"] or 4.0,
            activation=our_activation(c, "activation_function"),
            bias=True,
        ),
        positions="learned",
        norm="layer",
        norm_bias=True,
        norm_epsilon=c["layer_norm_epsilon"],
        dropout=float(c["resid_pdrop"]),
        tied=c["tie_word_embeddings"],
    )


def _config(network: Any) -> Config:
    return {
        "n_positions": network.context,
        "n_embd": network.width,
        "n_layer": network.layers,
        "n_head": network.mixer.heads,
        "n_inner": inner_width(network),
        "activation_function": their_activation(network.mlp.activation),
        "scale_attn_weights": network.mixer.scaled,
        "layer_norm_epsilon": network.norm_epsilon,
        "attn_pdrop": network.mixer.dropout,
        "embd_pdrop": network.dropout,
        "resid_pdrop": network.dropout,
        "tie_word_embeddings": network.tied,
    }


GPT2 = Family(
    model_type="gpt2",
    architectures=dict.fromkeys(("GPT2LMHeadModel", "GPT2Model"), Architecture("next_token")),
    defaults={
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": 0,
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "layer_norm_epsilon": 1e-5,
        "attn_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "tie_word_embeddings": True,
    },
    fixed={"scale_attn_by_inverse_layer_idx": False, "n_special": 0, "is_causal": True},
    network=_network,
    config=_config,
    weights={
        "embedding": "transformer.wte.weight",
        "stack/position_embedding": "transformer.wpe.weight",
        **within(
            BLOCK,
            "transformer.h.{}.",
            {
                "mixer_norm": "ln_1",
                "mixer/query": "attn.c_attn",
                "mixer/key": "attn.c_attn",
                "mixer/value": "attn.c_attn",
                "mixer/out": "attn.c_proj",
                "mlp_norm": "ln_2",
                "mlp/up": "mlp.c_fc",
                "mlp/out": "mlp.c_proj",
            },
        ),
        "final_norm": "transformer.ln_f",
        "unembedding": "lm_head",
    },
    prefix="transformer.",
    transposed=False,
    copies={"lm_head.weight": "wte.weight"},
    spare=r"h\.\d+\.attn\.(masked_)?bias",  # The causal mask.
    roles=dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
)
