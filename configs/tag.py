"""Your own CoNLL file: `--config=tag[:crf|softmax] --config.data.train=FILE`.

It trains a BiLSTM over words and characters, or with `--config.init=M` a pretrained network.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config, if_pretrained
from lm.kinds.tagger import Tagging
from lm.layers import LSTM, Bidirectional, Window
from lm.models import CRFHead, SpellingEncoder, TokenHead

HEADS = {"crf": CRFHead, "softmax": TokenHead}


def get_config(head: str = "") -> ConfigDict:
    require_choice("variant", head or "crf", HEADS)
    config = base_config()
    with config.unlocked():
        config.vectors = ""
    config.problem, config.task = spec(Tagging), None
    config.head = spec(HEADS[head or "crf"], dropout=0.2)
    # The characters carry the case. Words seen once teach the unknown word.
    config.tokenizer.update(kind="words", lowercase=True, min_count=2)
    config.model = spec(
        SpellingEncoder,
        width=128,
        layers=2,
        mixer=spec(Bidirectional, mixer=spec(LSTM, hidden=64)),
        character_mixer=spec(Window),
        mlp=None,
        positions="none",
        dropout=0.2,
        word_dropout=0.1,
        embedding_std=0.1,
    )
    config.data.context = 64
    config.train.update(steps=0, epochs=6.0, batch_size=16, best_by="error")
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.1)
    tuning = {
        "optimizer.learning_rate": 1e-4,
        "optimizer.warmup": 0.1,
        "optimizer.weight_decay": 0.01,
        "head.dropout": 0.1,
        "data.context": 128,
        "train.batch_size": 4,
        "train.epochs": 3.0,
    }
    # A CRF adds little to a pretrained encoder, and Hugging Face's layout has no place for one.
    if_pretrained(config, tuning | ({} if head else {"head.call": spec(TokenHead).call}))
    return config
