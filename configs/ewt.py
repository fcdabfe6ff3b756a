"""Universal parts of speech in the English Web Treebank, from scratch."""

from ml_collections import ConfigDict

from lm.configs import tag


def get_config(head: str = "") -> ConfigDict:
    config = tag.get_config(head)
    files = "data:ud_english_ewt/en_ewt-ud-{}.conllu.gz"
    config.data.update(train=files.format("train"), valid=files.format("dev"))
    return config
