"""T5 (Raffel et al., 2020), and its version 1.1 with gated MLPs, which Flan-T5 is."""

from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import MLP, Attention, Buckets, CrossAttention
from lm.models import EncoderDecoder
from lm.pretrained.family import (
    BLOCK,
    Architecture,
    Config,
    Family,
    head_width,
    inner_width,
    our_activation,
    their_activation,
    within,
)


def _network(c: Config) -> ConfigDict:
    # transformers 4 scaled the output if and only if it was tied. Version 5 says so separately.
    scaled = (
        c["tie_word_embeddings"]
        if c["scale_decoder_outputs"] is None
        else c["scale_decoder_outputs"]
    )
    kind = "gated-gelu_new" if c["feed_forward_proj"] == "gated-gelu" else c["feed_forward_proj"]
    activation = {"feed_forward_proj": c["dense_act_fn"] or kind.removeprefix("gated-")}
    gated = kind.startswith("gated-") if c["is_gated_act"] is None else c["is_gated_act"]
    dropout = float(c["dropout_rate"])
    heads = {"heads": c["num_heads"], "head_width": c["d_kv"], "scaled": False, "dropout": dropout}
    buckets = {
        "buckets": c["relative_attention_num_buckets"],
        "max_distance": c["relative_attention_max_distance"],
    }
    return spec(
        EncoderDecoder,
        context=c["n_positions"],
        width=c["d_model"],
        layers=c["num_decoder_layers"] or c["num_layers"],
        encoder_layers=c["num_layers"],
        mixer=spec(Attention, **heads),
        cross=spec(CrossAttention, **heads),
        mlp=spec(
            MLP,
            ratio=c["d_ff"] / c["d_model"],
            activation=our_activation(activation, "feed_forward_proj"),
            gated=gated,
            dropout=dropout,
        ),
        positions=spec(Buckets, **buckets),
        encoder_positions=spec(Buckets, **buckets, two_sided=True),
        norm="rms",
        norm_epsilon=c["layer_norm_epsilon"],
        dropout=dropout,
        tied=c["tie_word_embeddings"],
        logit_scale=c["d_model"] ** -0.5 if scaled else 1.0,
    )


def _config(network: Any) -> Config:
    buckets = network.positions if isinstance(network.positions, Buckets) else Buckets()
    kind = "gated-" * network.mlp.gated + their_activation(network.mlp.activation)
    return {
        "n_positions": network.context,
        "d_model": network.width,
        "num_decoder_layers": network.layers,
        "num_layers": network.encoder().layers,
        "num_heads": network.mixer.heads,
        "d_kv": head_width(network),
        "d_ff": inner_width(network),
        "feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind,
        "relative_attention_num_buckets": buckets.buckets,
        "relative_attention_max_distance": buckets.max_distance,
        "layer_norm_epsilon": network.norm_epsilon,
        "dropout_rate": network.dropout,
        "tie_word_embeddings": network.tied,
        "scale_decoder_outputs": network.logit_scale != 1,
    }


def _attention(ours: str, index: int, theirs: str) -> dict[str, str]:
    projections = {"/query": ".q", "/key": ".k", "/value": ".v", "/out": ".o"}
    norm = {f"{ours}_norm": f"layer.{index}.layer_norm"}
    return norm | within(ours, f"layer.{index}.{theirs}", projections)


def _half(name: str) -> dict[str, str]:
    block, last = _attention("mixer", 0, "SelfAttention"), "layer.1."
    if name == "decoder":
        block, last = block | _attention("cross", 1, "EncDecAttention"), "layer.2."
    mlp = {"up": "wi", "gate": "wi_0", "gated_up": "wi_1", "out": "wo"}
    block |= {"mlp_norm": f"{last}layer_norm"} | within("mlp/", f"{last}DenseReluDense.", mlp)
    whole = {
        "stack/relative_embedding": "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        **within(BLOCK, "block.{}.", block),
        "final_norm": "final_layer_norm",
    }
    return within(f"{name}/", f"{name}.", whole)


SHARED_COPIES = dict.fromkeys(
    ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"),
    "shared.weight",
)

T5 = Family(
    model_type="t5",
    architectures=dict.fromkeys(
        ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"), Architecture("translate")
    ),
    defaults={
        "vocab_size": 32_128,
        "n_positions": 512,
        "d_model": 512,
        "num_decoder_layers": 0,
        "num_layers": 6,
        "num_heads": 8,
        "d_kv": 64,
        "d_ff": 2048,
        "feed_forward_proj": "relu",
        "dense_act_fn": "",
        "is_gated_act": None,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "dropout_rate": 0.1,
        "tie_word_embeddings": True,
        "scale_decoder_outputs": None,
        "decoder_start_token_id": 0,
    },
    fixed={"is_encoder_decoder": True},
    network=_network,
    config=_config,
    weights={
        "decoder/embedding": "shared.weight",
        **_half("encoder"),
        **_half("decoder"),
        "decoder/unembedding": "lm_head",
    },
    copies=SHARED_COPIES,
    spare=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    roles={"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
)
