"""What `lm train` runs with no flags: a small Transformer on the help text that Python ships."""

from ml_collections import ConfigDict

from lm import load_config
from lm.problem.corpora import PYTHON_DOCS


def get_config() -> ConfigDict:
    config = load_config("text")
    config.data.update(train=PYTHON_DOCS, context=64)
    config.model.update(layers=2, dropout=0.0)
    config.train.update(steps=500, batch_size=16, eval_every=100)
    return config
