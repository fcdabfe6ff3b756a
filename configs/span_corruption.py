"""Pretrains an encoder-decoder on plain text, as T5 was. `translate` can then start from it."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.experiment import load_config
from lm.experiment.problems import SpanCorruption


def get_config(family: str = "transformer") -> ConfigDict:
    config = load_config(f"translate:{family}")
    config.problem = spec(SpanCorruption)
    config.task.label_smoothing = 0.0
    config.train.eval_batches = 20
    return config
