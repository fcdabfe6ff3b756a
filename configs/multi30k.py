"""Multi30k, German to English. Each recipe trains in under an hour on two cores."""

from ml_collections import ConfigDict

from lm.experiment import load_config


def get_config(recipe: str = "transformer") -> ConfigDict:
    config = load_config(f"translate:{recipe}")
    config.data.update(
        train="data:multi30k/train.de.gz",
        train_targets="data:multi30k/train.en.gz",
        valid="data:multi30k/val.de.gz",
        valid_targets="data:multi30k/val.en.gz",
        context=64,
    )
    config.tokenizer.vocab_size = 6000
    config.train.update(epochs=8.0, max_flops=0.0, batch_size=32, eval_every=250)
    config.model.width = 192
    if recipe == "transformer":
        config.model.update(layers=3)
    else:
        config.model.mixer.hidden = 320
    return config
