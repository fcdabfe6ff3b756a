"""Tunes a language model on preferences, by DPO, or with `task.loss` by IPO or SimPO.

`--config=dpo[:lora] --config.init=MODEL --config.data.train=FILE`, on records with `chosen`,
`rejected` and perhaps `prompt`.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config
from lm.kinds.language_model import PreferenceTuning
from lm.tasks import DPO


def get_config(method: str = "full") -> ConfigDict:
    require_choice("variant", method, ("full", "lora"))
    config = base_config()
    config.problem, config.task = spec(PreferenceTuning), spec(DPO)
    config.data.context = 512
    config.train.update(steps=0, epochs=1.0, batch_size=8, eval_every=50, eval_batches=8)
    config.optimizer.update(learning_rate=1e-5, warmup=0.1, weight_decay=0.0)
    if method == "lora":
        config.lora.rank = 16
        config.optimizer.learning_rate = 2e-4
    return config
