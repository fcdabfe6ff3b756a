"""A sweep: 8 experts, of which each token uses 2, against one MLP as large as those 2."""

from ml_collections import ConfigDict

from lm import load_config
from lm.experiment import Sweep

SWEEP = Sweep(
    {
        "dense": {},
        "2 of 8 experts": {
            "model.mlp": "Experts",
            "model.mlp.ratio": 2.0,
            "model.mlp.activation": "squared_relu",
            "model.mlp.zero_init": True,
        },
    }
)


def get_config() -> ConfigDict:
    config = load_config("classic")
    config.train.update(steps=1000, batch_size=32)  # One epoch, so that nothing can be memorised.
    return config
