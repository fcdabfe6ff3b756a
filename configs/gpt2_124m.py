"""GPT-2's smallest shape and GPT-3's optimizer, for ten billion tokens of yours or of FineWeb."""

from ml_collections import ConfigDict

from lm.errors import require_choice
from lm.experiment import base_config


def get_config(variant: str = "") -> ConfigDict:
    require_choice("variant", variant or "fineweb", ["fineweb"])
    config = base_config()
    if variant:  # Of its 100 billion tokens, a run fetches what its steps need.
        config.data.update(train="hf:HuggingFaceFW/fineweb:sample-100BT", text_field="text")
    config.data.context = 1024
    config.tokenizer.vocab_size = 50_257
    config.model.update(width=768, layers=12, positions="learned", norm="layer", norm_bias=True)
    config.model.mixer.update(heads=12, bias=True, zero_init=True)
    config.model.mlp.update(activation="gelu_tanh", bias=True, zero_init=True)
    config.optimizer.update(learning_rate=6e-4, warmup=0.035, decay="cosine", final=0.1, b2=0.95)
    config.train.update(steps=19_000, batch_size=512, microbatches=8, eval_batches=20)
    return config
