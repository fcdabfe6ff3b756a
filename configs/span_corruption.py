"""Pretrains an encoder-decoder on plain text, as T5 was. `translate` can then start from it."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.experiment import load_config
from lm.kinds.translator import SpanCorruption


def get_config(family: str = "transformer") -> ConfigDict:
    config = load_config(f"translate:{family}")
    config.problem = spec(SpanCorruption)
    config.task.label_smoothing = 0.0
    config.train.update(epochs=40.0, eval_batches=20)  # An epoch hides only a share of the text.
    return config
