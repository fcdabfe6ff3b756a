"""The part of classification that needs jax: a body, a head and the trainer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.config import build
from lm.data import ExampleBatches, Labelled
from lm.data.batches.texts import cut_passages
from lm.data.labels import unify
from lm.errors import require
from lm.inference.passages import NeuralClassifier, separator_for
from lm.models import Headed
from lm.problem.bodies import start_body
from lm.problem.protocol import Plan, Setup, Splits, Start
from lm.problem.teachers import distilled, soft_labels
from lm.saved.stored import Stored
from lm.tasks.distil import WithLogits
from lm.text import Tokenizer

FEWEST_EPOCHS, MOST_EPOCHS = 2, 30
# Rows times the model's width. Each batch shape is a compilation, which less would not repay.
WORK_PER_SHAPE = 250_000


def plan_network(
    setup: Setup,
    data: Splits[Labelled],
    start: Start,
    problem: Any,
    unlabelled: Sequence[str],
    teacher: Any,
) -> Plan:
    train, valid = data.train, data.valid
    # An earlier model's labels keep their order if they are the same, so that its head still fits.
    earlier = start.facts.get("labels", [])
    same = sorted(map(str.casefold, earlier)) == sorted(map(str.casefold, train.classes))
    labels = unify(earlier, train.classes, "the first model", merge=True) if same else []
    same = sorted(labels) == sorted(train.classes)
    labels = labels if same else train.classes
    facts = {"labels": labels, **problem.facts(setup, train, labels)}
    train = train.with_unlabelled(unlabelled) if unlabelled else train
    tokenizer, body, weights = start_body(setup, start, train.texts)
    require(
        setup.data.context <= body.context,
        f"This model reads at most {body.context} tokens. Lower data.context.",
    )
    network = _headed(body, setup.head, labels)
    params = weights and {"body": weights}
    if start.origin:
        params = {"body": start.origin.body_params}
        if start.origin.made_by(problem):
            params["head"] = _kept_head(start.origin, network.head, same)
    soft = soft_labels(teacher, train.texts, labels) if teacher else None
    reading = tokenizer, problem.too_long, separator_for(train.texts, network, tokenizer)
    batches = _batches(setup, train, problem.targets(train, facts), *reading, soft)
    valid_batches = _batches(setup, valid, problem.targets(valid, facts), *reading)
    epochs = float(np.clip(round(problem.aim_steps / len(batches)), FEWEST_EPOCHS, MOST_EPOCHS))
    task = build(setup.task, model=network)
    if hasattr(task, "rarity"):
        task = dataclasses.replace(task, rarity=tuple(facts.get("rarity", ())))
    plan = Plan(task, batches, valid_batches, len(batches), tokenizer, facts, params, epochs=epochs)
    return plan if soft is None else distilled(setup, plan)


def load_network(stored: Stored, too_long: str) -> NeuralClassifier:
    assert stored.tokenizer is not None, "a network has a tokenizer"
    labels = stored.facts["labels"]
    is_meant = len(labels) > 1 or "gives" in stored.facts
    require(is_meant, f"{stored.name} gives one score, and no labels. Use a classifier.")
    network = _headed(stored.network(), stored.config["head"], labels)
    reading = stored.tokenizer, stored.config["data"]["context"], stored.parameters, too_long
    return NeuralClassifier(labels, network, stored.device_params(), *reading)


def _headed(body: Any, head: Any, labels: Sequence[str]) -> Headed:
    require(head, "A network needs a head. Set config.head = spec(lm.models.SentenceHead).")
    return Headed(body, build(head, outputs=len(labels)))


def _kept_head(origin: Stored, head: Any, same_labels: bool) -> dict[str, Any]:
    kept = {"output": same_labels, "hidden": head.activation, "query": head.pooling == "attention"}
    return {name: x for name, x in origin.params["head"].items() if kept.get(name)}


def _batches(
    setup: Setup,
    data: Labelled,
    targets: np.ndarray,
    tokenizer: Tokenizer,
    too_long: str,
    separator: int | None,
    soft: np.ndarray | None = None,
) -> ExampleBatches:
    """With a teacher's `soft` labels, a batch has those of its passages' texts too."""
    passages = cut_passages(data.texts, tokenizer, setup.data.context, too_long)
    shapes = int(
        np.clip(len(passages.owners) * setup.model.get("width", 128) // WORK_PER_SHAPE, 1, 4)
    )
    batches = passages.batches(targets, setup.batch_size, setup.seed, shapes, separator)
    if soft is None:
        return batches

    def collate(indices: np.ndarray, length: int) -> WithLogits:
        return WithLogits(batches.collate(indices, length), soft[passages.owners[indices]])

    return dataclasses.replace(batches, collate=collate)
