"""ModernBERT (Warner et al., 2024), with its heads."""

from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, LocalAttention
from lm.models import Encoder, SentenceHead, SpanHead, TokenHead, VocabularyHead
from lm.pretrained.attention import (
    FULL,
    LOCAL,
    layer_types,
    local_mixer,
    rotary_in,
    rotary_of_layers,
    their_layer_types,
    their_rotary,
    windowed,
)
from lm.pretrained.bert import BERT
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    Unsupported,
    attention_in,
    inner_width,
    our_activation,
    their_activation,
    warn_if_training_differs,
    within,
)

_POOLINGS = {"cls": "first", "mean": "mean"}


def _network(c: Config) -> ConfigDict:
    warn_if_training_differs(c, "embedding_dropout", 0.0)
    types = layer_types(c, lambda i: LOCAL if i % c["global_attn_every_n_layers"] else FULL)
    attention = {
        "heads": c["num_attention_heads"],
        "dropout": float(c["attention_dropout"]),
        "bias": c["attention_bias"],
    }
    local = rotary_of_layers(c, LOCAL, c["local_rope_theta"] or c["global_rope_theta"], scaled=True)
    return spec(
        Encoder,
        context=c["max_position_embeddings"],
        width=c["hidden_size"],
        layers=c["num_hidden_layers"],
        **windowed(types, attention, c["local_attention"] // 2 + 1, positions=local),
        mlp=spec(
            MLP,
            ratio=c["intermediate_size"] / c["hidden_size"],
            activation=our_activation(c, "hidden_activation"),
            gated=True,
            bias=c["mlp_bias"],
            dropout=float(c["mlp_dropout"]),
        ),
        positions=rotary_of_layers(c, FULL, c["global_rope_theta"], scaled=True),
        norm="layer",
        norm_bias=c["norm_bias"],
        norm_epsilon=c["norm_eps"],
        embedding_norm=True,
        first_norm=False,
    )


def _config(network: Any) -> Config:
    attention, local, types = (
        attention_in(network),
        local_mixer(network),
        their_layer_types(network),
    )
    rotary = their_rotary(rotary_in(network))
    return {
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": attention.heads,
        "attention_dropout": attention.dropout,
        "attention_bias": attention.bias,
        "layer_types": types,
        "global_attn_every_n_layers": [*types, FULL].index(FULL, 1) if types else 1,
        "local_attention": max(2 * (local.window - 1), 1) if local else 128,
        "global_rope_theta": rotary["rope_theta"],
        "local_rope_theta": rotary_in(network, local).base,
        "rope_scaling": rotary["rope_scaling"],
        "intermediate_size": inner_width(network),
        "hidden_activation": their_activation(network.mlp.activation),
        "mlp_bias": network.mlp.bias,
        "mlp_dropout": network.mlp.dropout,
        "norm_bias": network.norm_bias,
        "norm_eps": network.norm_epsilon,
    }


def _hidden(c: Config) -> Config:
    """The layer that all of its heads start with."""
    return {
        "activation": our_activation(c, "classifier_activation"),
        "hidden_bias": c["classifier_bias"],
        "hidden_norm": True,
        "norm_bias": c["norm_bias"],
        "norm_epsilon": c["norm_eps"],
    }


def _sentence(c: Config) -> ConfigDict:
    if c["classifier_pooling"] not in _POOLINGS:
        raise Unsupported("classifier_pooling", c["classifier_pooling"], ", ".join(_POOLINGS))
    pooling, rate = _POOLINGS[c["classifier_pooling"]], float(c["classifier_dropout"])
    return spec(SentenceHead, pooling=pooling, dropout=rate, **_hidden(c))


def _head_config(head: Any) -> Config:
    return {
        "classifier_activation": their_activation(head.activation or "gelu"),
        "classifier_bias": head.hidden_bias,
        "classifier_pooling": "mean" if getattr(head, "pooling", "") == "mean" else "cls",
        "classifier_dropout": getattr(head, "dropout", 0.0),
    }


_HIDDEN = {"hidden": "head.dense", "norm": "head.norm"}
_CLASSIFIER = _HIDDEN | {"output": "classifier"}

MODERNBERT = Family(
    model_type="modernbert",
    architectures={
        "ModernBertModel": BERT.architectures["BertModel"],
        "ModernBertForMaskedLM": Architecture(
            "masked_lm",
            lambda c: spec(VocabularyHead, **_hidden(c)),
            _HIDDEN | {"output_bias": "decoder.bias"},
            _head_config,
        ),
        "ModernBertForSequenceClassification": Architecture(
            "classify", _sentence, _CLASSIFIER, _head_config
        ),
        "ModernBertForTokenClassification": Architecture(
            "tag",
            lambda c: spec(TokenHead, dropout=float(c["classifier_dropout"]), **_hidden(c)),
            _CLASSIFIER,
            _head_config,
        ),
        "ModernBertForQuestionAnswering": Architecture(
            "answer", lambda c: spec(SpanHead, **_hidden(c)), _CLASSIFIER, _head_config
        ),
    },
    defaults={
        "vocab_size": 50_368,
        "max_position_embeddings": 8192,
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "attention_dropout": 0.0,
        "attention_bias": False,
        "layer_types": [],
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "rope_scaling": {},
        "rope_parameters": {},
        "intermediate_size": 1152,
        "hidden_activation": "gelu",
        "mlp_bias": False,
        "mlp_dropout": 0.0,
        "embedding_dropout": 0.0,
        "norm_bias": False,
        "norm_eps": 1e-5,
        "classifier_activation": "gelu",
        "classifier_bias": False,
        "classifier_pooling": "cls",
        "classifier_dropout": 0.0,
    },
    fixed={"decoder_bias": True, "tie_word_embeddings": True, "is_causal": False},
    network=_network,
    config=_config,
    mixers=(Attention, LocalAttention),
    weights={
        "embedding": "model.embeddings.tok_embeddings.weight",
        "stack/embedding_norm": "model.embeddings.norm",
        **within(
            BLOCK,
            "model.layers.{}.",
            {
                "mixer_norm": "attn_norm",
                "mixer/query": "attn.Wqkv",
                "mixer/key": "attn.Wqkv",
                "mixer/value": "attn.Wqkv",
                "mixer/out": "attn.Wo",
                "mlp_norm": "mlp_norm",
                "mlp/gate": "mlp.Wi",
                "mlp/up": "mlp.Wi",
                "mlp/out": "mlp.Wo",
            },
        ),
        "final_norm": "model.final_norm",
    },
    prefix="model.",
    copies={"decoder.weight": "embeddings.tok_embeddings.weight"},
    spare=r"(head|decoder)\..*",  # A model for another task may keep the masked model's head.
    roles=BERT.roles,
)
