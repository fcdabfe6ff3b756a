"""A sweep: Mamba-2, Gated DeltaNet and a hybrid against attention, on text.

All have two layers with the same MLP, and about as many parameters. Both linear-time mixers keep
2,048 numbers in each layer's memory.
"""

from ml_collections import ConfigDict

from lm import load_config
from lm.config import spec
from lm.experiment import Sweep
from lm.layers import GatedDeltaNet, Mamba2

PATTERNS = {
    "attention": "attention",
    "Mamba-2": "mamba",
    "Gated DeltaNet": "delta",
    "hybrid": "delta,attention",
}
VARIANTS = {name: {"model.pattern": pattern} for name, pattern in PATTERNS.items()}

SWEEP = Sweep(VARIANTS, valid_bytes=20_000)


def get_config() -> ConfigDict:
    config = load_config("classic", {"data.context": 64, "train.batch_size": 8, "train.steps": 400})
    with config.unlocked():
        attention, config.model.mixer = config.model.mixer, None
        config.model.mixer = {
            "attention": attention,
            "mamba": spec(Mamba2, expand=1, head_width=16, state_size=32, zero_init=True),
            "delta": spec(GatedDeltaNet, heads=2, zero_init=True),
        }
    config.model.pattern = PATTERNS["hybrid"]
    return config
