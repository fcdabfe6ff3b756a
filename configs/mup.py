"""A sweep: the best learning rate at each width, under muP. `docs/scaling.md` has the findings."""

from ml_collections import ConfigDict

from lm import load_config
from lm.errors import require_choice
from lm.experiment import Sweep

RATES = [0.01, 0.02, 0.04, 0.08]

SWEEP = Sweep(
    {
        f"width {width}": {"model.width": width, "optimizer.learning_rate": RATES}
        for width in (16, 32, 64, 128)
    },
    seeds=1,
    valid_bytes=30_000,
)


def get_config(optimizer: str = "muon") -> ConfigDict:
    require_choice("variant", optimizer, ("muon", "adamw"))
    config = load_config("scaling", {"optimizer.name": optimizer, "train.steps": 200})
    config.data.train = "data:tinyshakespeare/input.txt.gz"
    config.train.update(max_flops=0.0, eval_batches=1)
    return config
