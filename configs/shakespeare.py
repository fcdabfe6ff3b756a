"""Characters of Tiny Shakespeare, within the budget of nanoGPT's recipe for a CPU.

`shakespeare:fast` is the quickest way known to that recipe's loss of 1.88. Five characters of
history are enough for it, so it is one block with a window in place of attention.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config
from lm.layers import Window

RECIPES = ("best", "fast")


def get_config(recipe: str = "best") -> ConfigDict:
    require_choice("variant", recipe, RECIPES)
    config = base_config()
    config.data.update(train="data:tinyshakespeare/input.txt.gz", context=64)
    config.tokenizer.kind = "chars"
    config.model.update(width=128, layers=4, embedding_std=0.05)
    config.model.mixer.update(heads=4, query_key_norm=True, zero_init=True)
    config.model.mlp.update(activation="squared_relu", zero_init=True)
    config.optimizer.learning_rate = 4e-3
    # It does not overfit, and a validation costs as much as 40 steps.
    config.train.update(steps=2000, batch_size=12, eval_every=2000, checkpoint_every=500)
    if recipe == "fast":
        config.model.update(width=96, layers=1, embedding_std=0.12, output_bias=True)
        config.model.mixer = spec(Window, size=5, activation="gelu_tanh")
        config.model.mlp.ratio, config.model.positions = 3.0, "none"
        config.optimizer.update(name="muon", learning_rate=0.03, weight_decay=0.05, momentum=0.8)
        config.train.update(steps=220, batch_size=16, eval_batches=0)
    return config
