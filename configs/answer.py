"""Your own questions: `--config=answer --config.data.train=FILE`, in SQuAD's JSON or as records.

It trains a BiLSTM that is told which words the question has, or with `--config.init=M` a
pretrained encoder, which is far better.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.experiment import base_config, if_pretrained
from lm.kinds.span_extractor import SpanExtraction
from lm.layers import LSTM, Bidirectional
from lm.models import Encoder, SpanHead
from lm.tasks import ExtractSpan


def get_config() -> ConfigDict:
    config = base_config()
    with config.unlocked():
        config.vectors = ""
    config.problem, config.task = spec(SpanExtraction), spec(ExtractSpan)
    config.head = spec(SpanHead, dropout=0.1, marks_matches=True)
    config.tokenizer.update(kind="terms", min_count=2)
    config.model = spec(
        Encoder,
        width=96,
        layers=2,
        mixer=spec(Bidirectional, mixer=spec(LSTM, hidden=48)),
        mlp=None,
        positions="none",
        segments=3,
        dropout=0.1,
        word_dropout=0.1,
        embedding_std=0.1,
    )
    config.data.context = 256
    config.train.update(steps=0, epochs=6.0, batch_size=16, best_by="error")
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.1)
    tuning = {
        "optimizer.learning_rate": 5e-5,
        "optimizer.warmup": 0.1,
        "optimizer.weight_decay": 0.01,
        "data.context": 384,
        "train.batch_size": 8,
        "train.epochs": 2.0,
    }
    if_pretrained(config, tuning)
    return config
