"""The Stanford Sentiment Treebank's sentences, as negative, neutral or positive."""

from ml_collections import ConfigDict

from lm.configs import classify

MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"


def get_config(recipe: str = "") -> ConfigDict:
    config = classify.get_config("" if recipe == "minilm" else recipe)
    config.data.update(train="data:sst3/train.txt", valid="data:sst3/dev.txt")
    if recipe == "minilm":
        config.init = MINILM
    return config
