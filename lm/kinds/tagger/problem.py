"""Giving each word of a sentence a tag: its part of speech, or its place in an entity."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lm.config import build
from lm.data import ExampleBatches, Tagged, read_tagged
from lm.data.batches.word_rows import WordRow
from lm.data.words import find_unit
from lm.errors import require
from lm.kinds.tagger.model import Tagger, tagging_metrics
from lm.metrics.entities import OUTSIDE, find_scheme
from lm.models import CRFHead, Headed, TokenHead
from lm.problem.corpora import RUNNING_TEXT, TARGETS, located, require_data
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.problem.words import SHORTEST_EPOCH, affordable, start_word_body, word_batches
from lm.saved.stored import Contents, Stored
from lm.tasks.labels import Tag, TagBatch
from lm.text import Tokenizer


@dataclasses.dataclass(frozen=True)
class Tagging(Problem):
    # The share of the sentences with no entity to train on. Fewer cost less, and raise the recall.
    without_entities: float = 1.0

    def read(self, setup: Setup) -> Splits[Tagged]:
        data, share = setup.data, self.without_entities
        setup.refuse("A tagger", *TARGETS, *RUNNING_TEXT, "tokenizer.sampling")
        require_data(data, "sentences")
        require(0 <= share <= 1, f"problem.without_entities is from 0 to 1, and not {share}.")
        fields = data.text_field, data.label_field
        train = read_tagged(located(data.train), *fields)
        train.require_classes()
        valid = read_tagged(located(data.valid), *fields, train.labels) if data.valid else None
        return split(setup, train, valid)

    def plan(self, setup: Setup, data: Splits[Tagged], start: Start) -> Plan:
        for part in (data.train, data.valid):
            part.require_one_scheme(start.facts.get("labels", ()))
        unit = find_unit(word for words in data.train.words for word in words)
        facts: dict[str, Any] = _facts(data, start.facts) | {"unit": unit}
        labels = facts["labels"]
        train, valid = (part.in_scheme(facts["scheme"]) for part in (data.train, data.valid))
        tokenizer, body, weights = start_word_body(setup, start, train)
        network = _headed(body, setup.head, facts)
        train = self._thinned(train, setup.seed)
        batches, valid_batches = (
            _batches(setup, part, tokenizer, body, labels) for part in (train, valid)
        )
        head = self._kept_head(start.origin, network, labels) or _new_head(train, labels)
        params = {"head": head} | ({"body": weights} if weights else {})
        epoch = max(len(batches), SHORTEST_EPOCH)
        task = Tag(network) if setup.task is None else build(setup.task, model=network)
        return Plan(task, batches, valid_batches, epoch, tokenizer, facts, params)

    def load(self, stored: Stored) -> Tagger:
        assert stored.tokenizer is not None
        labels, data = stored.facts["labels"], stored.config["data"]
        return Tagger(
            _headed(stored.network(), stored.config["head"], stored.facts),
            stored.device_params(),
            stored.tokenizer,
            labels,
            _scheme(stored.facts) or _scheme({"labels": labels}),
            stored.name,
            stored.parameters,
            data["text_field"],
            data["label_field"],
            stored.facts["unit"] if "unit" in stored.facts else _unit(stored.tokenizer),
        )

    def summary(self, model: Tagger, data: Splits[Tagged]) -> Summary:
        sample, caption = affordable(data.valid, model.parameters)
        scores = model.evaluate(sample)
        figures = {name: getattr(scores, name) for name in ("examples", "accuracy", "f1", "ece")}
        what = "" if scores.scheme else ", where f1 is the mean of the tags' and not of entities"
        return Summary(
            caption + what,
            {"parameters": model.parameters, **figures},
            "predict --input=FILE",
        )

    def sweep_metrics(self, data: Splits[Tagged]) -> Mapping[str, str]:
        return tagging_metrics(data.train.scheme)

    def measure(self, model: Tagger, data: Splits[Tagged], valid_bytes: int) -> Measurement:
        scores = model.evaluate(data.valid)
        return Measurement(vars(scores), answers=sum(c.support for c in scores.classes.values()))

    def _kept_head(
        self, origin: Stored | None, network: Headed, labels: list[str]
    ) -> dict[str, Any]:
        if not (origin and origin.made_by(self) and origin.facts["labels"] == labels):
            return {}
        kept = ("output", "transitions") if isinstance(network.head, CRFHead) else ("output",)
        return {name: x for name, x in origin.params["head"].items() if name in kept}

    def _thinned(self, data: Tagged, seed: int) -> Tagged:
        draws = np.random.default_rng(seed).random(len(data))
        return data.select(
            row
            for row, tags in enumerate(data.tags)
            if set(tags) != {OUTSIDE} or draws[row] < self.without_entities
        )


def contents(model: Tagger) -> Contents:
    data = {"text_field": model.text_field, "label_field": model.label_field}
    facts = {"labels": list(model.labels), "scheme": model.scheme, "unit": model.unit}
    return Contents(Tagging(), model.tokenizer, data, facts).with_head(model.network, model.params)


def _facts(data: Splits[Tagged], earlier: dict[str, Any]) -> dict[str, Any]:
    """The earlier model's labels if they cover the data's, so that its head can be kept."""
    if "labels" in earlier:
        scheme = data.train.scheme and _scheme(earlier)
        if set(data.train.in_scheme(scheme).labels) <= set(earlier["labels"]):
            return {"labels": earlier["labels"], "scheme": scheme}
    return {"labels": data.train.in_scheme(data.train.scheme).labels, "scheme": data.train.scheme}


def _scheme(facts: dict[str, Any]) -> str:
    """An imported model lists only its labels. Sorted, each B comes before its I, as in BIO."""
    by_kind = sorted(facts["labels"], key=lambda label: (label[1:], label))
    return str(facts.get("scheme", find_scheme([by_kind])))


def _unit(tokenizer: Tokenizer) -> str:
    """A vocabulary of words shows how the training sentences were cut, if it is not tiny."""
    ids = range(tokenizer.vocab_size if tokenizer.kind == "words" else 0)
    words = [tokenizer.piece(id) for id in ids if id not in tokenizer.special_ids]
    return find_unit(words) if len(words) >= 10 else ""


def _headed(body: Any, head: Any, facts: dict[str, Any]) -> Headed:
    built = head and build(head, outputs=len(facts["labels"]))
    require(isinstance(built, TokenHead), "A tagger's head is lm.models.TokenHead or CRFHead.")
    return Headed(body, built)


def _new_head(data: Tagged, labels: list[str]) -> dict[str, Any]:
    """It starts at the tags' frequencies, or the first steps would bend the body to learn them."""
    counts = collections.Counter(tag for tags in data.tags for tag in tags)
    logs = np.log([counts[label] + 1 for label in labels], dtype=np.float32)
    return {"output": {"bias": logs - logs.mean()}}


def _batches(
    setup: Setup, data: Tagged, tokenizer: Tokenizer, body: Any, labels: list[str]
) -> ExampleBatches:
    ids = {label: id for id, label in enumerate(labels)}
    # The spare last entry is what -1, which stands for no word, looks up.
    tags = np.array([*(ids.get(tag, -1) for tags in data.tags for tag in tags), -1], np.int32)

    def collate(tokens: np.ndarray, rows: WordRow) -> TagBatch:
        return TagBatch(tokens, rows.positions, rows.tagged >= 0, tags[rows.tagged])

    return word_batches(setup, data.words, tokenizer, body, collate)
