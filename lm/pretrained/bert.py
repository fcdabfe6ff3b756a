"""BERT (Devlin et al., 2019), RoBERTa and XLM-R, and DistilBERT, each with its heads."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, Learned
from lm.models import Encoder, SentenceHead, SpanHead, TokenHead, VocabularyHead
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    expect,
    inner_width,
    our_activation,
    their_activation,
    within,
)


def _network(c: Config, offset: int = 0) -> ConfigDict:
    return spec(
        Encoder,
        context=c["max_position_embeddings"] - offset,
        width=c["hidden_size"],
        layers=c["num_hidden_layers"],
        mixer=spec(
            Attention,
            heads=c["num_attention_heads"],
            dropout=float(c["attention_probs_dropout_prob"]),
            bias=True,
        ),
        mlp=spec(
            MLP,
            ratio=c["intermediate_size"] / c["hidden_size"],
            activation=our_activation(c, "hidden_act"),
            bias=True,
        ),
        positions=spec(Learned, offset=offset),
        segments=c["type_vocab_size"],
        norm="layer",
        norm_bias=True,
        norm_epsilon=c["layer_norm_eps"],
        post_norm=True,
        embedding_norm=True,
        dropout=float(c["hidden_dropout_prob"]),
    )


def _config(network: Any) -> Config:
    return {
        "max_position_embeddings": network.context,
        "hidden_size": network.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": network.mixer.heads,
        "attention_probs_dropout_prob": network.mixer.dropout,
        "intermediate_size": inner_width(network),
        "hidden_act": their_activation(network.mlp.activation),
        "type_vocab_size": network.segments or 1,
        "layer_norm_eps": network.norm_epsilon,
        "hidden_dropout_prob": network.dropout,
    }


def _key(c: Config, setting: str) -> str:
    """What `c` calls one of BERT's settings."""
    return setting if setting in c else _DISTILLED[setting]


def _architectures(
    stem: str, masked_lm: dict[str, str], classify: dict[str, str], pooler: str, hidden: str = ""
) -> dict[str, Architecture]:
    """`pooler` is the activation under the classifier, and `hidden` that under the vocabulary."""

    def dropout(c: Config) -> float:
        own = c.get("classifier_dropout")
        if own is None:
            return float(c[_key(c, "hidden_dropout_prob")])
        return float(expect("classifier_dropout", own, int, float))

    def sentence(c: Config) -> ConfigDict:
        rate = float(c.get("seq_classif_dropout", dropout(c)))
        return spec(SentenceHead, pooling="first", activation=pooler, dropout=rate)

    def vocabulary(c: Config) -> ConfigDict:
        activation = hidden or our_activation(c, _key(c, "hidden_act"))
        return spec(
            VocabularyHead, activation=activation, norm_epsilon=c.get("layer_norm_eps", 1e-12)
        )

    return {
        f"{stem}Model": Architecture("embed", lambda c: spec(SentenceHead, pooling="mean")),
        f"{stem}ForMaskedLM": Architecture("masked_lm", vocabulary, masked_lm),
        f"{stem}ForPreTraining": Architecture("masked_lm", vocabulary, masked_lm),
        f"{stem}ForSequenceClassification": Architecture("classify", sentence, classify),
        f"{stem}ForTokenClassification": Architecture(
            "tag", lambda c: spec(TokenHead, dropout=dropout(c)), {"output": "classifier"}
        ),
        f"{stem}ForQuestionAnswering": Architecture(
            "answer", lambda c: spec(SpanHead), {"output": "qa_outputs"}
        ),
    }


_EMBEDDINGS = {
    "embedding": "embeddings.word_embeddings.weight",
    "stack/position_embedding": "embeddings.position_embeddings.weight",
    "segment_embedding": "embeddings.token_type_embeddings.weight",
    "stack/embedding_norm": "embeddings.LayerNorm",
}
_WEIGHTS = _EMBEDDINGS | within(
    BLOCK,
    "encoder.layer.{}.",
    {
        "mixer/query": "attention.self.query",
        "mixer/key": "attention.self.key",
        "mixer/value": "attention.self.value",
        "mixer/out": "attention.output.dense",
        "mixer_norm": "attention.output.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/out": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
)
_TABLE = _EMBEDDINGS["embedding"]

BERT = Family(
    model_type="bert",
    architectures=_architectures(
        "Bert",
        masked_lm=within(
            "",
            "cls.predictions.",
            {"hidden": "transform.dense", "norm": "transform.LayerNorm", "output_bias": "bias"},
        ),
        classify={"hidden": "bert.pooler.dense", "output": "classifier"},
        pooler="tanh",
    ),
    defaults={
        "vocab_size": 30_522,
        "max_position_embeddings": 512,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "attention_probs_dropout_prob": 0.1,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "classifier_dropout": None,
    },
    fixed={"position_embedding_type": "absolute", "tie_word_embeddings": True},
    network=_network,
    config=_config,
    weights=within("", "bert.", _WEIGHTS),
    prefix="bert.",
    copies={
        "cls.predictions.decoder.weight": _TABLE,
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    spare=r"embeddings\.(position|token_type)_ids|(pooler\.dense|cls\.seq_relationship)\.(weight|bias)",
    roles={f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")},
)


def _roberta_config(network: Any) -> Config:
    offset = getattr(network.positions, "offset", 0) or 2
    rows = network.context + offset
    return _config(network) | {"max_position_embeddings": rows, "pad_token_id": offset - 1}


def _roberta(model_type: str, stem: str) -> Family:
    return dataclasses.replace(
        BERT,
        model_type=model_type,
        architectures=_architectures(
            stem,
            masked_lm=within(
                "", "lm_head.", {"hidden": "dense", "norm": "layer_norm", "output_bias": "bias"}
            ),
            classify={"hidden": "classifier.dense", "output": "classifier.out_proj"},
            pooler="tanh",
            hidden="gelu",
        ),
        defaults=BERT.defaults | {"vocab_size": 50_265, "pad_token_id": 1},
        network=lambda c: _network(c, offset=c["pad_token_id"] + 1),
        config=_roberta_config,
        weights=within("", "roberta.", _WEIGHTS),
        prefix="roberta.",
        copies={"lm_head.decoder.weight": _TABLE, "lm_head.decoder.bias": "lm_head.bias"},
        roles=FAIRSEQ_ROLES,
    )


FAIRSEQ_ROLES = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
ROBERTA = _roberta("roberta", "Roberta")
XLM_ROBERTA = _roberta("xlm-roberta", "XLMRoberta")

_DISTILLED = {  # BERT's name for a setting -> DistilBERT's.
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "attention_probs_dropout_prob": "attention_dropout",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
}


def _distilled(config: Config) -> Config:
    return {own: config[name] for name, own in _DISTILLED.items() if name in config}


def _distilled_network(c: Config) -> ConfigDict:
    our_activation(c, "activation")  # So that a refusal uses DistilBERT's name for it.
    config = {name: c[own] for name, own in _DISTILLED.items()}
    return _network(config | {"type_vocab_size": 0, "layer_norm_eps": 1e-12})


DISTILBERT = dataclasses.replace(
    BERT,
    model_type="distilbert",
    architectures=_architectures(
        "DistilBert",
        masked_lm={
            "hidden": "vocab_transform",
            "norm": "vocab_layer_norm",
            "output_bias": "vocab_projector.bias",
        },
        classify={"hidden": "pre_classifier", "output": "classifier"},
        pooler="relu",
    ),
    defaults=_distilled(BERT.defaults) | {"n_layers": 6, "seq_classif_dropout": 0.2},
    network=_distilled_network,
    config=lambda network: _distilled(_config(network)),
    weights=within("", "distilbert.", _EMBEDDINGS)
    | within(
        BLOCK,
        "distilbert.transformer.layer.{}.",
        {
            "mixer/query": "attention.q_lin",
            "mixer/key": "attention.k_lin",
            "mixer/value": "attention.v_lin",
            "mixer/out": "attention.out_lin",
            "mixer_norm": "sa_layer_norm",
            "mlp/up": "ffn.lin1",
            "mlp/out": "ffn.lin2",
            "mlp_norm": "output_layer_norm",
        },
    ),
    prefix="distilbert.",
    copies={"vocab_projector.weight": _TABLE},
)
