"""Teaches a language model to earn a reward, from its own samples.

`--config=grpo[:lora] --config.init=MODEL --config.data.train=PROMPTS --config.task.reward=REWARD`.
A step samples `task.group` completions for each of `train.batch_size` prompts.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config
from lm.kinds.language_model import Reinforcement
from lm.tasks import GRPO


def get_config(method: str = "full") -> ConfigDict:
    require_choice("variant", method, ("full", "lora"))
    config = base_config()
    config.problem, config.task = spec(Reinforcement), spec(GRPO)
    config.data.context = 1024
    config.train.update(steps=0, epochs=1.0, batch_size=8, log_every=1)
    config.train.update(eval_every=50, eval_batches=8, checkpoint_every=50)
    config.optimizer.update(learning_rate=1e-5, weight_decay=0.0)
    if method == "lora":
        config.lora.rank = 16
        config.optimizer.learning_rate = 1e-4
    return config
