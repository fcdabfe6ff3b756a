"""Trains a reward model on preferences, from an encoder, from a decoder or from scratch.

`--config=reward[:lora] --config.init=MODEL --config.data.train=FILE`, on records with `chosen`,
`rejected` and perhaps `prompt`.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config, if_pretrained
from lm.kinds.reward_model import RewardModelling
from lm.layers import MLP, Attention
from lm.models import Encoder, SentenceHead
from lm.tasks import BradleyTerry


def get_config(method: str = "full") -> ConfigDict:
    require_choice("variant", method, ("full", "lora"))
    config = base_config()
    config.problem, config.task = spec(RewardModelling), spec(BradleyTerry)
    config.model = spec(Encoder, layers=2, mixer=spec(Attention), mlp=spec(MLP))
    config.head = spec(SentenceHead)
    config.data.context = 512
    config.train.update(steps=0, epochs=3.0, batch_size=8, eval_every=50, eval_batches=32)
    config.optimizer.update(learning_rate=5e-4, warmup=0.1, weight_decay=0.01)
    config.lora.rank = 16 if method == "lora" else 0
    # A second pass over the preferences overfits (Ouyang et al., 2022).
    tuning = {"train.epochs": 1.0, "optimizer.learning_rate": 3e-4 if method == "lora" else 3e-5}
    if_pretrained(config, tuning)
    return config
