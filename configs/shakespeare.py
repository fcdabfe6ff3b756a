"""Characters of Tiny Shakespeare, within the budget of nanoGPT's recipe for a CPU.

`shakespeare:fast` is a small model that soon passes that recipe's loss of 1.88.
"""

from ml_collections import ConfigDict

from lm.errors import require_choice
from lm.experiment import base_config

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
        config.data.context = 32
        config.model.update(width=64, layers=2, embedding_std=0.1)
        config.optimizer.update(name="muon", learning_rate=2e-2, weight_decay=0.05)
        config.train.update(steps=340, batch_size=48, eval_batches=0)
    return config
