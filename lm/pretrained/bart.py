"""BART (Lewis et al., 2020)."""

from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, CrossAttention, Learned
from lm.models import EncoderDecoder, Rereader, SentenceHead
from lm.pretrained.bert import FAIRSEQ_ROLES
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    Unsupported,
    expect,
    inner_width,
    our_activation,
    their_activation,
    warn_if_training_differs,
    within,
)
from lm.pretrained.t5 import SHARED_COPIES

_CLASSIFIER = "BartForSequenceClassification"


def _network(c: Config) -> ConfigDict:
    for size in ("ffn_dim", "attention_heads"):
        if c[f"encoder_{size}"] != c[f"decoder_{size}"]:
            raise Unsupported(f"encoder_{size}", c[f"encoder_{size}"], f"equal to decoder_{size}")
    for setting in ("encoder_layerdrop", "decoder_layerdrop"):
        warn_if_training_differs(c, setting, 0.0)
    heads = {
        "heads": c["decoder_attention_heads"],
        "dropout": float(c["attention_dropout"]),
        "bias": True,
    }
    classifies = _CLASSIFIER in expect("architectures", c.get("architectures") or [], list)[:1]
    return spec(
        Rereader if classifies else EncoderDecoder,
        **({"start_id": c["decoder_start_token_id"]} if classifies else {}),
        context=c["max_position_embeddings"],
        width=c["d_model"],
        layers=c["decoder_layers"],
        encoder_layers=c["encoder_layers"],
        mixer=spec(Attention, **heads),
        cross=spec(CrossAttention, **heads),
        mlp=spec(
            MLP,
            ratio=c["decoder_ffn_dim"] / c["d_model"],
            activation=our_activation(c, "activation_function"),
            dropout=float(c["activation_dropout"]),
            bias=True,
        ),
        positions=spec(Learned, offset=2),
        norm="layer",
        norm_bias=True,
        post_norm=True,
        embedding_norm=True,
        dropout=float(c["dropout"]),
        output_bias=not classifies,
    )


def _classifier(c: Config) -> ConfigDict:
    dropout = float(c["classifier_dropout"])
    return spec(SentenceHead, pooling="last", activation="tanh", dropout=dropout)


def _config(network: Any) -> Config:
    return {
        "max_position_embeddings": network.context,
        "d_model": network.width,
        "decoder_layers": network.layers,
        "encoder_layers": network.encoder().layers,
        **dict.fromkeys(
            ("encoder_attention_heads", "decoder_attention_heads"), network.mixer.heads
        ),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), inner_width(network)),
        "activation_function": their_activation(network.mlp.activation),
        "attention_dropout": network.mixer.dropout,
        "activation_dropout": network.mlp.dropout,
        "dropout": network.dropout,
        "forced_eos_token_id": None,
    }


def _attention(ours: str, theirs: str) -> dict[str, str]:
    projections = {"/query": ".q_proj", "/key": ".k_proj", "/value": ".v_proj", "/out": ".out_proj"}
    return within(ours, theirs, projections | {"_norm": "_layer_norm"})


_HALF = {
    "stack/position_embedding": "embed_positions.weight",
    "stack/embedding_norm": "layernorm_embedding",
    **within(
        BLOCK,
        "layers.{}.",
        {
            **_attention("mixer", "self_attn"),
            **_attention("cross", "encoder_attn"),
            "mlp/up": "fc1",
            "mlp/out": "fc2",
            "mlp_norm": "final_layer_norm",
        },
    ),
}

BART = Family(
    model_type="bart",
    architectures={
        **dict.fromkeys(("BartForConditionalGeneration", "BartModel"), Architecture("translate")),
        _CLASSIFIER: Architecture(
            "classify",
            _classifier,
            within("", "classification_head.", {"hidden": "dense", "output": "out_proj"}),
        ),
    },
    defaults={
        "vocab_size": 50_265,
        "max_position_embeddings": 1024,
        "d_model": 1024,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 12),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 16),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4096),
        **dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop"), 0.0),
        "activation_function": "gelu",
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
        "dropout": 0.1,
        "classifier_dropout": 0.0,
        "decoder_start_token_id": 2,
    },
    fixed={
        "is_encoder_decoder": True,
        "tie_word_embeddings": True,
        "scale_embedding": False,
        "normalize_before": False,
        "normalize_embedding": True,
        "add_final_layer_norm": False,
        "add_bias_logits": False,
        "static_position_embeddings": False,
        "extra_pos_embeddings": 2,
    },
    network=_network,
    config=_config,
    weights={
        "decoder/embedding": "model.shared.weight",
        **within("encoder/", "model.encoder.", _HALF),
        **within("decoder/", "model.decoder.", _HALF),
        "decoder/output_bias": "final_logits_bias",
    },
    prefix="model.",
    copies=SHARED_COPIES,
    spare=r"(en|de)coder\.version",
    zero_if_absent=("final_logits_bias",),
    roles=FAIRSEQ_ROLES,
)
