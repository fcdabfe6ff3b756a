"""ELMo on your own text: `--config=elmo --config.data.train=FILE`, a sentence on each line."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.experiment import base_config
from lm.kinds.language_model import TwoWayModelling
from lm.layers import LSTM
from lm.models import ELMo
from lm.tasks import BothWays


def get_config() -> ConfigDict:
    config = base_config()
    config.problem = spec(TwoWayModelling)
    config.model = spec(ELMo, mixer=spec(LSTM))
    config.task.call = spec(BothWays).call
    config.data.update(split="lines", context=64)
    config.train.update(steps=0, epochs=10.0, max_flops=1e13, batch_size=32, eval_batches=20)
    config.optimizer.update(name="muon", learning_rate=8e-3, weight_decay=0.2)
    return config
