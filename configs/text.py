"""Your own text, with no tuning: `--config=text[:FAMILY|SIZE] --config.data.train=FILE`."""

from typing import NamedTuple

from ml_collections import ConfigDict

from lm.classical import fit_ngram
from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config, if_pretrained
from lm.layers import (
    LSTM,
    MLP,
    RNN,
    Attention,
    Convolution,
    Experts,
    GatedDeltaNet,
    LocalAttention,
    Mamba2,
    Window,
)

FAMILIES = (
    "transformer",
    "fast",
    "lstm",
    "rnn",
    "cnn",
    "feedforward",
    "hybrid",
    "mamba",
    "deltanet",
    "moe",
    "gguf",
    "ngram",
)

# A rate that suits new weights would wreck trained ones. The work is what two cores do in minutes.
FINE_TUNING = {
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-4,
    "optimizer.warmup": 0.1,
    "optimizer.weight_decay": 0.01,
    "data.context": 256,
    "train.batch_size": 4,
    "train.epochs": 3.0,
    "train.max_flops": 2e13,
    "train.log_every": 5,
    "train.eval_every": 20,
    "train.eval_batches": 4,
}


class Size(NamedTuple):
    layers: int
    width: int
    learning_rate: float
    context: int
    max_flops: float  # About 20 tokens for each parameter (Hoffmann et al., 2022).


# For accelerators, and untuned. The shapes and rates are those of Pythia 70M, 160M and 410M
# (Biderman et al., 2023). Contexts are shorter, so that a megabyte of text still fills a batch.
SIZES = {
    "small": Size(6, 512, 1e-3, 256, 5e16),
    "medium": Size(12, 768, 6e-4, 512, 1e18),
    "large": Size(24, 1024, 3e-4, 1024, 1e19),
}


def get_config(family: str = "transformer") -> ConfigDict:
    require_choice("variant", family, [*FAMILIES, *SIZES])
    if family in SIZES:
        return _for_accelerators(SIZES[family])
    config = base_config()
    if family == "ngram":
        config.model = spec(fit_ngram)
        return config

    # A small corpus stops at the epochs, and a large one at the work that two cores do in minutes.
    config.train.update(steps=0, epochs=10.0, max_flops=7e12, eval_every=100, eval_batches=20)
    config.optimizer.update(name="muon", learning_rate=8e-3, weight_decay=0.2)
    model = config.model
    model.update(width=128, layers=3, dropout=0.1, embedding_std=0.05, output_bias=True)
    model.mlp = spec(MLP, ratio=3.0, activation="squared_relu", zero_init=True)
    attention = {"query_key_norm": True, "zero_init": True}
    if family in ("transformer", "fast", "gguf"):
        model.mixer = spec(Attention, heads=2, **attention)
        # Many small steps under strong decay: this is what makes it generalise from little text.
        model.dropout = 0.05
        config.optimizer.update(learning_rate=0.012, weight_decay=0.5, momentum_warmup=300)
        config.train.update(epochs=8.0, batch_size=8, eval_every=200, eval_batches=40)
        if family == "gguf":  # Qwen3's shape, which llama.cpp runs, with as many parameters.
            model.mlp.update(ratio=2.0, activation="silu", gated=True)
            model.output_bias = False
        elif family == "fast":
            _add_speedrun_parts(config)
    elif family == "moe":
        # As many active parameters as the Transformer, in a form that `lm export` can write.
        model.mixer = spec(Attention, **attention)
        model.mlp = spec(Experts, ratio=1.0, activation="silu", gated=True, zero_init=True)
        model.output_bias = False
        config.optimizer.update(learning_rate=0.012, weight_decay=0.5)
    elif family == "hybrid":
        model.mixer = {"lstm": spec(LSTM), "local": spec(LocalAttention, **attention)}
        model.update(pattern="lstm,local", layers=2)
        config.data.carry = True
    elif family == "mamba":
        # As in the paper, the mixer is the whole block. `lm export` can write this form.
        model.mixer = spec(Mamba2, head_width=32, state_size=32, zero_init=True)
        model.mlp, model.layers, model.positions, model.output_bias = None, 4, "none", False
        config.data.carry = True
    elif family == "deltanet":
        model.mixer, model.positions = spec(GatedDeltaNet, zero_init=True), "none"
        config.data.carry = True
    elif family == "cnn":
        model.mixer = spec(Convolution)
        model.mlp, model.layers, model.positions = None, 4, "none"
    else:
        mixer = {"lstm": LSTM, "rnn": RNN, "feedforward": Window}[family]
        model.mixer = spec(mixer, hidden=320)
        model.mlp = None
        model.update(layers=1, positions="none", residual=False)
        config.data.update(context=64, carry=family != "feedforward")
        config.train.batch_size = 32
    if_pretrained(config, FINE_TUNING)
    return config


def _add_speedrun_parts(config: ConfigDict) -> None:
    """Value embeddings pay most in the sweep `speedrun`, but over many epochs they overfit."""
    model = config.model
    model.update(layers=2, embedding_std=0.07, value_embeddings=True)
    config.optimizer.update(learning_rate=0.009, weight_decay=0.4)
    config.train.update(max_flops=4.9e12, eval_every=300)


def _for_accelerators(size: Size) -> ConfigDict:
    config = base_config()
    config.data.context = size.context
    # A small corpus stops at the epochs. Dropout and the best checkpoint guard it from overfitting.
    config.train.update(steps=0, epochs=20.0, max_flops=size.max_flops, batch_size=128)
    config.train.update(eval_every=100, eval_batches=10, checkpoint_every=1000)
    config.optimizer.update(learning_rate=size.learning_rate, decay="cosine", final=0.1, b2=0.95)
    config.model.update(width=size.width, layers=size.layers, dropout=0.1)
    config.model.remat = size.layers > 12  # Or else a batch would not fit on one card.
    config.model.mixer.update(heads=size.width // 64, query_key_norm=True, zero_init=True)
    config.model.mlp.zero_init = True
    if_pretrained(config, {"optimizer.learning_rate": 1e-4, "train.epochs": 3.0})
    return config
