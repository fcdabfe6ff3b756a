"""Your own treebank: `--config=parse[:minilm] --config.data.train=FILE.conllu`.

It trains a BiLSTM over words and characters, or with `--config.init=M` a pretrained network.
`minilm` is one of those for English, small enough for a laptop.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.configs import tag
from lm.errors import require_choice
from lm.experiment import if_pretrained
from lm.kinds.parser import Parsing
from lm.models import BiaffineHead
from lm.tasks import Parse


def get_config(variant: str = "") -> ConfigDict:
    require_choice("variant", variant or "lstm", ("lstm", "minilm"))
    config = tag.get_config()
    with config.unlocked():
        config.problem, config.task = spec(Parsing), spec(Parse)
        config.head = spec(BiaffineHead, dropout=0.2)
    config.model.update(width=192, layers=3, dropout=0.25, word_dropout=0.15, character_width=48)
    config.model.mixer.mixer.hidden = 96
    config.data.context = 96
    config.train.update(epochs=14.0, batch_size=16)
    config.optimizer.update(name="muon", learning_rate=0.01, weight_decay=0.3)
    tuning = {
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-4,
        "optimizer.head_rate": 20.0,
        "optimizer.weight_decay": 0.01,
        "head.arc_width": 256,
        "head.relation_width": 128,
        "head.dropout": 0.1,
        "data.context": 128,
        "train.batch_size": 4,
        "train.epochs": 3.0,
    }
    if variant == "minilm":
        config.init = "hf:sentence-transformers/all-MiniLM-L12-v2"
        config.problem.layers, config.freeze = 6, "body/embedding"
        config.train.update(epochs=2.25, eval_batches=8, best_by="")
        del tuning["train.epochs"]
        tuning |= {"optimizer.learning_rate": 3e-4, "optimizer.head_rate": 8.0}
    if_pretrained(config, tuning)
    return config
