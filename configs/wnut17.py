"""Emerging entities in tweets: the upper half of RoBERTa, tuned in minutes on a CPU."""

from ml_collections import ConfigDict

from lm.configs import tag


def get_config(head: str = "") -> ConfigDict:
    config = tag.get_config(head)
    config.init = "hf:FacebookAI/roberta-base"
    config.data.update(
        train="data:wnut17/wnut17train.conll", valid="data:wnut17/emerging.dev.conll"
    )
    config.freeze = "*embedding*,*/layer_[0-5]/*"
    config.problem.without_entities = 0.0  # Nearly two tweets in three have none.
    config.optimizer.learning_rate = 1.5e-4
    config.train.update(epochs=1.5, eval_batches=8)
    return config
