"""Adapts a language model to your text, or to your prompts and responses.

`--config=finetune[:lora] --config.init=MODEL --config.data.train=FILE`. Unlike `text`, it reads
all the data twice, however long that takes.
"""

from ml_collections import ConfigDict

from lm.errors import require_choice
from lm.experiment import base_config


def get_config(method: str = "full") -> ConfigDict:
    require_choice("variant", method, ("full", "lora"))
    config = base_config()
    config.problem.needs_init = True
    config.data.context = 512
    config.train.update(steps=0, epochs=2.0, batch_size=8, eval_every=50, eval_batches=8)
    config.optimizer.update(learning_rate=1e-4, warmup=0.1, weight_decay=0.01)
    if method == "lora":
        config.lora.rank = 16
        config.optimizer.learning_rate = 5e-4
    return config
