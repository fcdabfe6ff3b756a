"""Your own labelled texts: `--config=classify[:NAME] --config.data.train=FILE`.

With no name it is a linear model that tunes itself or, with `--config.init=M`, that network.
"""

from collections.abc import Mapping

from ml_collections import ConfigDict

from lm.classical.classifiers import fit_generative, fit_linear, fit_perceptron, fit_rules
from lm.config import section, spec
from lm.errors import require_choice
from lm.experiment import base_config, if_pretrained
from lm.kinds.classifier import Classification
from lm.layers import LSTM, MLP, Attention, Bidirectional, Window
from lm.models import Encoder, SentenceHead
from lm.tasks import Classify

FITTED = {
    "": spec(fit_linear),
    "rules": spec(fit_rules),
    "perceptron": spec(fit_perceptron),
    "linear": spec(fit_linear, cost=0.25, bayes=0.0, balance=0.0),
    "generative": spec(fit_generative),
}
NETWORKS = ("cbow", "deep_cbow", "cnn", "lstm", "transformer")
VARIANTS = (*filter(None, FITTED), *NETWORKS)


def get_config(name: str = "") -> ConfigDict:
    return for_targets(name, Classification, Classify, FITTED, "error")


def for_targets(
    name: str, problem: type, task: type, fitted: Mapping[str, ConfigDict], best_by: str
) -> ConfigDict:
    """What `classify`, `multilabel` and `regress` share. `fitted` are not networks."""
    if name:
        require_choice("variant", name, [*filter(None, fitted), *NETWORKS])
    config = base_config()
    with config.unlocked():
        config.vectors = ""
    config.problem = spec(problem, refit=not name)
    config.task = section(call=spec(task).call)
    config.tokenizer.update(kind="terms", lowercase=True)
    config.data.context = 256
    config.train.update(steps=0, epochs=0.0, batch_size=32, best_by=best_by)
    config.train.update(eval_every=100, checkpoint_every=500)
    config.optimizer.update(learning_rate=2e-3, warmup=0.1, weight_decay=0.1)
    if name in fitted:
        config.model = section(**fitted[name])
    else:
        _set_network(config, name)
    tuning = {"learning_rate": 1e-4, "weight_decay": 0.01}
    settings = {f"optimizer.{key}": value for key, value in tuning.items()}
    if_pretrained(config, settings | {"problem.aim_steps": 500, "train.eval_every": 200})
    return config


def _set_network(config: ConfigDict, name: str) -> None:
    config.head = head = spec(SentenceHead, pooling="mean", dropout=0.3)
    config.model = model = spec(Encoder, mixer=spec(Attention), mlp=None, positions="none")
    model.update(width=64, layers=1, norm="none")
    model.update(dropout=0.3, word_dropout=0.2, embedding_std=0.05)
    if name in ("cbow", "deep_cbow"):
        model.layers = 0
        head.update(pooling="sum", activation="tanh" if name == "deep_cbow" else "")
    elif name == "cnn":
        model.mixer = spec(Window, size=3, activation="relu")
        head.pooling = "max"
    elif name == "lstm":
        model.mixer = spec(Bidirectional, mixer=spec(LSTM, hidden=32))
        head.pooling = "attention"
    else:
        model.mixer, model.mlp = spec(Attention, zero_init=True), spec(MLP, zero_init=True)
        model.update(norm="rms", positions="rotary")
