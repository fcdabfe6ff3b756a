"""The part of classification that needs jax: a body, a head and the trainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lm.config import build, spec
from lm.config.names import resolve
from lm.config.specs import from_plain
from lm.data import ExampleBatches, Labelled
from lm.data.batches.examples import padded_rows
from lm.data.batches.texts import LabelBatch, cut_passages
from lm.data.labels import unify
from lm.errors import require
from lm.experiment.preparing.bodies import start_body
from lm.experiment.preparing.distillation import distilled, soft_labels
from lm.experiment.problems.protocol import Descent, Prepared, Start
from lm.experiment.stored import Stored
from lm.inference.kinds.neural_classifier import NeuralClassifier
from lm.models import Headed, SentenceHead
from lm.tasks.distil import Taught
from lm.text import Tokenizer

FEWEST_EPOCHS, MOST_EPOCHS = 2, 30
# Rows times the model's width. Each batch shape is a compilation, which less would not repay.
WORK_PER_SHAPE = 250_000


def head_for(origin: Stored) -> ConfigDict:
    """A classifier's own head, or else the usual one for such a body."""
    model = origin.config["model"]
    require(
        hasattr(resolve(model["call"]), "read"),
        f"{origin.name} is not an encoder or a decoder alone. Set init to one of those.",
    )
    if origin.made_by("Classification"):
        return from_plain(origin.config["head"])
    if "context" not in model:
        return spec(SentenceHead, pooling="mean", dropout=0.1)
    if "segments" not in model:  # An imported decoder. Only its last token has seen all the text.
        return spec(SentenceHead, pooling="last")
    # As in Hugging Face's classifiers, so that it can be exported as one.
    activation = "tanh" if model["segments"] else "relu"
    return spec(SentenceHead, pooling="first", activation=activation, dropout=0.1)


def prepare_network(
    config: ConfigDict,
    train: Labelled,
    valid: Labelled,
    start: Start,
    aim_steps: int,
    unlabelled: Sequence[str] = (),
) -> Prepared:
    # An earlier model's labels keep their order if they are the same, so that its head still fits.
    earlier = start.facts.get("labels", [])
    same = sorted(map(str.casefold, earlier)) == sorted(map(str.casefold, train.classes))
    labels = unify(earlier, train.classes, "the first model") if same else train.classes
    train = train.with_unlabelled(unlabelled)
    tokenizer, body, weights = start_body(config, start, train.texts)
    require(
        config.data.context <= body.context,
        f"This model reads at most {body.context} tokens. Lower data.context.",
    )
    network = _headed(body, config.head, labels)
    params = weights and {"body": weights}
    if start.origin:
        params = _inherited(start.origin, network.head, keep_output=same)
    soft = soft_labels(config, train.texts, labels) if config.distil.teacher else None
    batches = _batches(config, train, tokenizer, labels, soft)
    valid_batches = _batches(config, valid, tokenizer, labels)
    if not config.train.epochs:
        epochs = round(aim_steps / len(batches))
        config.train.epochs = float(np.clip(epochs, FEWEST_EPOCHS, MOST_EPOCHS))
    task = build(config.task, model=network)
    descent = Descent(task, batches, valid_batches, len(batches), params)
    return Prepared(
        tokenizer, {"labels": labels}, descent if soft is None else distilled(config, descent)
    )


def restore_network(stored: Stored) -> NeuralClassifier:
    assert stored.tokenizer is not None, "a network has a tokenizer"
    labels = stored.facts["labels"]
    require(len(labels) > 1, f"{stored.name} gives one score, and no labels. Use a classifier.")
    network = _headed(stored.network(), stored.config["head"], labels)
    reading = stored.tokenizer, stored.config["data"]["context"]
    return NeuralClassifier(labels, network, stored.device_params(), *reading, stored.parameters)


def _headed(body: Any, head: Any, labels: Sequence[str]) -> Headed:
    require(head, "A network needs a head. Set config.head = spec(lm.models.SentenceHead).")
    return Headed(body, build(head, outputs=len(labels)))


def _inherited(origin: Stored, head: Any, keep_output: bool) -> dict[str, Any]:
    params = {"body": origin.body_params}
    if origin.made_by("Classification"):
        kept = {
            "output": keep_output,
            "hidden": head.activation,
            "query": head.pooling == "attention",
        }
        params["head"] = {name: x for name, x in origin.params["head"].items() if kept.get(name)}
    return params


def _batches(
    config: ConfigDict,
    data: Labelled,
    tokenizer: Tokenizer,
    labels: Sequence[str],
    soft: np.ndarray | None = None,
) -> ExampleBatches:
    """Each passage of a long text is an example, with the text's label and any `soft` one."""
    passages = cut_passages(data.texts, tokenizer, config.data.context)
    targets = data.targets(labels)[passages.owners]

    def collate(indices: np.ndarray, length: int) -> LabelBatch | Taught:
        rows = padded_rows(passages.tokens, indices, length)
        batch = LabelBatch(
            rows.tokens, rows.positions, np.where(indices >= 0, targets[indices], -1)
        )
        return batch if soft is None else Taught(batch, soft[passages.owners[indices]])

    shapes = int(np.clip(len(targets) * config.model.get("width", 128) // WORK_PER_SHAPE, 1, 4))
    size = config.train.batch_size
    return ExampleBatches(passages.lengths, collate, size, seed=config.seed, shapes=shapes)
