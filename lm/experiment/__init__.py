"""From a config to a run, and from a run to a model. `import lm` offers the main functions."""

from lm.experiment.configs import base_config, builtin_configs, if_pretrained, load_config
from lm.experiment.sweeps import Sweep
from lm.saved.retrievers import load_retriever
from lm.saved.vectors import load_embedder, load_word_vectors

__all__ = [
    "Sweep",
    "base_config",
    "builtin_configs",
    "if_pretrained",
    "load_config",
    "load_embedder",
    "load_retriever",
    "load_word_vectors",
]
