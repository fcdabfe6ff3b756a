"""Your own pairs: `--config=translate[:transformer|rnn] --config.data.train=FILE`."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config, if_pretrained
from lm.kinds.translator import Translation
from lm.layers import LSTM, MLP, Attention, AttentiveLSTM, Bidirectional, CrossAttention
from lm.models import EncoderDecoder
from lm.tasks import Translate

FAMILIES = ("transformer", "rnn")


def get_config(family: str = "transformer") -> ConfigDict:
    require_choice("variant", family, FAMILIES)
    config = base_config()
    config.problem, config.task = spec(Translation), spec(Translate)
    # A few pairs stop at the epochs, and many at the limit on the work.
    config.train.update(steps=0, epochs=16.0, max_flops=2e13, batch_size=8, eval_every=200)
    # Strong decay is what makes it generalise from few pairs.
    config.optimizer.update(name="muon", learning_rate=0.012, weight_decay=0.5, b2=0.98)
    shared = {"width": 128, "dropout": 0.1, "embedding_std": 0.05, "output_bias": True}
    if family == "transformer":
        attention = {"query_key_norm": True, "zero_init": True}
        config.model = spec(
            EncoderDecoder,
            **shared,
            layers=2,
            mixer=spec(Attention, **attention),
            cross=spec(CrossAttention, **attention),
            mlp=spec(MLP, ratio=3.0, activation="squared_relu", zero_init=True),
        )
    else:
        config.model = spec(
            EncoderDecoder,
            **shared,
            layers=1,
            encoder_mixer=spec(Bidirectional, mixer=spec(LSTM)),
            mixer=spec(AttentiveLSTM, hidden=256),
            cross=None,
            mlp=None,
            positions="none",
        )
    if_pretrained(
        config,
        {
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 2e-4,
            "optimizer.weight_decay": 0.01,
            "data.context": 256,
            "train.batch_size": 4,
            "train.epochs": 3.0,
            "train.max_flops": 2e14,
            "train.eval_batches": 20,
        },
    )
    return config
