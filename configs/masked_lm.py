"""An encoder pretrained as BERT is: `--config=masked_lm --config.data.train=FILE`."""

from ml_collections import ConfigDict

from lm.config import section, spec
from lm.experiment import base_config, if_pretrained
from lm.kinds.masked_language_model import MaskedLM
from lm.layers import MLP, Attention
from lm.models import Encoder, VocabularyHead
from lm.tasks.masked_lm import MaskedTokens


def get_config() -> ConfigDict:
    config = base_config()
    config.problem, config.task = spec(MaskedLM), section(call=spec(MaskedTokens).call)
    with config.data.unlocked():
        config.data.update(mask_rate=0.15, shapes=3)
    config.model = spec(
        Encoder,
        width=128,
        layers=3,
        mixer=spec(Attention, query_key_norm=True, zero_init=True),
        mlp=spec(MLP, ratio=3.0, activation="squared_relu", zero_init=True),
        embedding_std=0.05,
    )
    config.head = spec(VocabularyHead)
    # Only one token in seven teaches anything, so it takes more epochs than a causal model.
    config.train.update(steps=0, epochs=40.0, max_flops=1e13, eval_every=200, eval_batches=20)
    config.optimizer.update(name="muon", learning_rate=8e-3)
    tuning = {"optimizer.name": "adamw", "optimizer.learning_rate": 5e-5, "train.epochs": 3.0}
    if_pretrained(config, tuning | {"optimizer.weight_decay": 0.01, "train.max_flops": 0.0})
    return config
