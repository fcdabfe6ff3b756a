"""A sweep: each part of modded-nanogpt's recipe, added to a small plain Transformer.

`speedrun[:plays|articles|captions]` are Tiny Shakespeare, WikiText-2 and Multi30k's German.
"""

from ml_collections import ConfigDict

from lm import load_config
from lm.errors import require_choice
from lm.experiment import Sweep

CORPORA = {
    "plays": "data:tinyshakespeare/input.txt.gz",
    "articles": "data:wikitext2_raw/wiki.valid.raw.gz",
    "captions": "data:multi30k/train.de.gz",
}

SWEEP = Sweep(
    {
        "plain": {},
        "value embeddings": {"model.value_embeddings": True},
        "embedding shortcut": {"model.embedding_shortcut": True},
        "logit cap": {"model.logit_cap": 15.0},
        "momentum warm-up": {"optimizer.momentum_warmup": 100},
    },
    valid_bytes=20_000,
)


def get_config(corpus: str = "plays") -> ConfigDict:
    require_choice("variant", corpus, CORPORA)
    config = load_config("classic")
    config.data.update(train=CORPORA[corpus], split="file", context=64)
    config.tokenizer.update(kind="bpe", vocab_size=512)
    config.model.output_bias = True
    config.model.mixer.heads, config.model.mlp.ratio = 2, 3.0
    config.optimizer.update(learning_rate=0.015, weight_decay=0.5)
    config.train.update(steps=300, batch_size=8, eval_batches=2)
    return config
