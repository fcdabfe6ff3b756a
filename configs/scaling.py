"""A sweep: a scaling law of your text, from a ladder of small Transformers.

`lm train` trains one of them, of any `model.width`, for `train.max_flops`.
"""

from ml_collections import ConfigDict

from lm.experiment import Sweep, base_config
from lm.experiment.sweeps import Ladder

SWEEP = Sweep(seeds=1, valid_bytes=100_000, ladder=Ladder(tokens_per_parameter=30))


def get_config() -> ConfigDict:
    config = base_config()
    config.tokenizer.kind = "bytes"  # A larger vocabulary would be most of so small a model.
    config.data.update(context=32, hub_tokens=20_000_000)  # Every run must get the same shards.
    # The law is of the loss at the end of the decay, so there is one validation. Up to four epochs
    # teach about as much as new text does (Muennighoff et al., 2023).
    config.train.update(steps=0, epochs=4.0, max_flops=5e11, batch_size=16, eval_batches=10)
    config.train.update(log_every=100, eval_every=10**9, checkpoint_every=5000, keep=1)
    config.optimizer.learning_rate = 0.01
    config.recovery.max_rollbacks = 0  # A rollback would lower one run's rate, and not the others'.
    config.model.update(width=64, base_width=32, layers=2, embedding_std=0.1)
    config.model.mixer.update(heads=2, query_key_norm=True, zero_init=True)
    config.model.mlp.update(ratio=3.0, activation="squared_relu", zero_init=True)
    return config
