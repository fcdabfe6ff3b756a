"""A kind of model of your own: an ordered rating, such as 1 to 5 stars, from a text.

    lm train --config=examples/ordinal.py --config.data.train=stars.csv --workdir=runs/stars
    lm predict --model=runs/stars --trust_code --input=new.csv

For each rating but the highest, the network says whether the text's is above it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

import lm
from lm.config import build, spec
from lm.data import ExampleBatches, Labelled, cut_passages, read_labelled
from lm.errors import require
from lm.inference.passages import NeuralClassifier
from lm.metrics import Averages, Mean
from lm.models import Headed
from lm.problem import Plan, Problem, Setup, Splits, Start, split
from lm.problem.bodies import start_body
from lm.saved.stored import Stored
from lm.tasks import Classify, forward


def ratings(data: Labelled) -> np.ndarray:
    for label in data.classes:
        require(label.lstrip("+-").isdecimal(), f"{data.name}: {label!r} is not a whole number.")
    return np.array(list(map(int, data.labels)))


class Thresholds(Classify):
    def loss(self, params: Any, carry: None, batch: Any, key: jax.Array | None) -> Any:
        logits = forward(self.model, params, key, batch.tokens, batch.positions)
        above, real = batch.labels[:, None] > np.arange(logits.shape[1]), batch.labels >= 0
        losses = optax.sigmoid_binary_cross_entropy(logits, above).sum(1)
        return {"loss": Mean((losses * real).sum(), real.sum(dtype=np.float32))}, None


@dataclasses.dataclass(frozen=True)
class Rater:
    kind: ClassVar[str] = "rater"
    metrics: ClassVar = {"mae": "lower", "accuracy": "higher"}

    network: NeuralClassifier  # Its labels are the ratings, and it has one output fewer.
    name: str
    parameters: int
    text_field: str

    def predict(self, texts: Sequence[str]) -> list[int]:
        return [int(self.network.labels[n]) for n in (self.network.logits(texts) > 0).sum(1)]

    def evaluate(self, data: Any, text_field: str = "", label_field: str = "") -> Averages:
        if not isinstance(data, Labelled):
            data = read_labelled(data, text_field or self.text_field, label_field)
        errors = np.abs(self.predict(data.texts) - ratings(data))
        return Averages(mae=errors, accuracy=errors == 0)


class Ordinal(Problem):
    metrics = Rater.metrics

    def read(self, setup: Setup) -> Splits[Labelled]:
        keys = setup.data
        train = read_labelled(keys.train, keys.text_field, keys.label_field)
        train.require_classes()
        valid = read_labelled(keys.valid, keys.text_field, keys.label_field) if keys.valid else None
        return split(setup, train, valid)

    def plan(self, setup: Setup, data: Splits[Labelled], start: Start) -> Plan:
        levels, context = np.unique(ratings(data.train)), setup.data.context
        tokenizer, body, weights = start_body(setup, start, data.train.texts)

        def batches(part: Labelled) -> ExampleBatches:
            ranks = np.searchsorted(levels, ratings(part)).astype(np.int32)
            return cut_passages(part.texts, tokenizer, context).batches(
                ranks, setup.batch_size, setup.seed
            )

        task = Thresholds(Headed(body, build(setup.head, outputs=len(levels) - 1)))
        train, facts = batches(data.train), {"levels": levels.tolist()}
        params = weights and {"body": weights}
        return Plan(
            task, train, batches(data.valid), len(train), tokenizer, facts, params, epochs=8
        )

    def load(self, stored: Stored) -> Rater:
        assert stored.tokenizer is not None
        levels, keys = stored.facts["levels"], stored.config["data"]
        network = Headed(stored.network(), build(stored.config["head"], outputs=len(levels) - 1))
        reading = stored.tokenizer, keys["context"], stored.parameters
        scorer = NeuralClassifier(levels, network, stored.device_params(), *reading)
        return Rater(scorer, stored.name, stored.parameters, keys["text_field"])


def get_config() -> ConfigDict:
    config = lm.load_config("classify:cnn")
    config.problem, config.task = spec(Ordinal), None
    config.train.best_by = "loss"
    return config
