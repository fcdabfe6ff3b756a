"""Word vectors: `--config=word2vec[:skipgram|cbow] --config.data.train=FILE`."""

from ml_collections import ConfigDict

from lm.config import spec
from lm.errors import require_choice
from lm.experiment import base_config
from lm.kinds.word_vectors import WordEmbedding
from lm.tasks.word2vec import METHODS, Word2Vec


def get_config(method: str = "skipgram") -> ConfigDict:
    """The width, window, negatives, subsampling, min_count and epochs are gensim's defaults."""
    require_choice("variant", method, METHODS)
    config = base_config()
    config.problem, config.model = spec(WordEmbedding), spec(Word2Vec, method=method)
    config.task = None  # The model is its own loss.
    config.tokenizer.update(kind="terms", min_count=5)
    with config.data.unlocked():
        config.data.update(context=32, window=5, subsample=1e-3, noise=16)
    config.train.update(steps=0, epochs=5.0, batch_size=0, eval_batches=10, best_by="")
    config.optimizer.update(name="adam", learning_rate=0.03, warmup=0.02, clip=0.0)
    return config
