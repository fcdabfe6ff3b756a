"""Sentence vectors from pairs: `--config=contrast --config.data.train=FILE [--config.init=M]`."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.experiment import base_config, if_pretrained
from lm.kinds.sentence_encoder import Contrast
from lm.layers import MLP, Attention
from lm.models import Encoder, SentenceHead
from lm.tasks.contrast import InBatchNegatives


def get_config() -> ConfigDict:
    config = base_config()
    config.problem, config.task = spec(Contrast), spec(InBatchNegatives)
    with config.data.unlocked():
        config.data.min_score = 0.75  # Of the way from a file's lowest score to its highest.
    config.tokenizer.lowercase = True
    # A new network begins as a bag of its tokens, which is already a fair sentence vector.
    config.model = spec(
        Encoder,
        width=128,
        layers=1,
        mixer=spec(Attention, zero_init=True),
        mlp=spec(MLP, ratio=2.0, zero_init=True),
        dropout=0.1,
        embedding_std=0.1,
    )
    config.head = spec(SentenceHead, unit_length=True)
    config.train.update(steps=0, epochs=10.0, batch_size=64, eval_every=50)
    config.optimizer.learning_rate = 2e-3
    tuning = {"optimizer.learning_rate": 2e-5, "optimizer.weight_decay": 0.01}
    if_pretrained(config, tuning | {"train.epochs": 1.0, "train.batch_size": 32})
    return config
