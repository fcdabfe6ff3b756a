"""Giving each word of a sentence its head and its relation, so that they form a tree."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lm.config import build
from lm.data import ExampleBatches, Treebank, read_treebank
from lm.data.batches.word_rows import WordRow
from lm.data.words import find_unit
from lm.errors import require
from lm.kinds.parser.model import Parser
from lm.models import BiaffineHead, Headed
from lm.problem.corpora import RUNNING_TEXT, TARGETS, located, require_data
from lm.problem.protocol import Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.problem.words import SHORTEST_EPOCH, affordable, start_word_body, word_batches
from lm.saved.stored import Contents, Stored, Tree
from lm.tasks.parsing import TreeBatch
from lm.text import Tokenizer

FULL_EPOCH = 60  # In steps. A smaller treebank needs more passes, and gets three in an epoch.
MOST_TAGS = 200  # Czech has thousands of sets of features. The rare ones are not learned.
FACTS = ("relations", "root_relations", "tags", "features", "unit")


@dataclasses.dataclass(frozen=True)
class Parsing(Problem):
    metrics = Parser.metrics

    # If not 0, only the lowest so many are kept. An encoder knows most of syntax by its middle.
    layers: int = 0

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        widths = ("arc_width", "relation_width") if origin.made_by(self) else ()
        return {f"head.{name}": origin.config["head"][name] for name in widths}

    def read(self, setup: Setup) -> Splits[Treebank]:
        data = setup.data
        setup.refuse("A parser", *TARGETS, *RUNNING_TEXT, "tokenizer.sampling")
        require_data(data, "trees")
        require(self.layers >= 0, f"problem.layers must be 0 (all) or more, not {self.layers}.")
        train = read_treebank(located(data.train), data.text_field, data.label_field)
        valid = (
            read_treebank(located(data.valid), data.text_field, data.label_field)
            if data.valid
            else None
        )
        return split(setup, train, valid)

    def plan(self, setup: Setup, data: Splits[Treebank], start: Start) -> Plan:
        facts = _facts(data.train)
        if is_covered := set(facts["relations"]) <= set(start.facts.get("relations", ())):
            facts = {name: start.facts[name] for name in FACTS} | {"unit": facts["unit"]}
        tokenizer, body, weights = start_word_body(setup, start, data.train)
        settings = {}
        if self.layers and self.layers < body.layers:
            weights = _without_layers(weights, range(self.layers, body.layers))
            body, settings = body.clone(layers=self.layers), {"model.layers": self.layers}
        params = {"body": weights} if weights else {}
        if start.origin and start.origin.made_by(self):  # Arcs are alike in any treebank.
            head = start.origin.params["head"]
            new = () if is_covered else BiaffineHead.SUPPLIED
            params["head"] = {name: x for name, x in head.items() if name not in new}
        batches, valid = (
            _batches(setup, part, tokenizer, body, facts) for part in (data.train, data.valid)
        )
        task = build(setup.task, model=_headed(body, setup.head, facts))
        epoch = max(len(batches), min(3 * len(batches), FULL_EPOCH), SHORTEST_EPOCH)
        return Plan(
            task, batches, valid, epoch, tokenizer, facts, params or None, settings=settings
        )

    def load(self, stored: Stored) -> Parser:
        assert stored.tokenizer is not None
        return Parser(
            _headed(stored.network(), stored.config["head"], stored.facts),
            stored.device_params(),
            stored.tokenizer,
            **{name: stored.facts[name] for name in FACTS},
            name=stored.name,
            parameters=stored.parameters,
            text_field=stored.config["data"]["text_field"],
            label_field=stored.config["data"]["label_field"],
        )

    def summary(self, model: Parser, data: Splits[Treebank]) -> Summary:
        sample, caption = affordable(data.valid, model.parameters)
        scores = model.evaluate(sample)
        figures = {"parameters": model.parameters, "uas": scores.uas, "las": scores.las}
        return Summary(caption, figures, "predict --input=FILE")


def contents(model: Parser) -> Contents:
    data = {"text_field": model.text_field, "label_field": model.label_field}
    facts = {name: getattr(model, name) for name in FACTS}
    return Contents(Parsing(), model.tokenizer, data, facts).with_head(model.network, model.params)


def _facts(train: Treebank) -> dict[str, Any]:
    def counted(sentences: Iterable[Sequence[str]]) -> collections.Counter[str]:
        return collections.Counter(filter(None, itertools.chain(*sentences)))

    def commonest(sentences: Iterable[Sequence[str]]) -> list[str]:
        return sorted(tag for tag, _ in counted(sentences).most_common(MOST_TAGS))

    every = counted(train.tags)
    roots = counted(
        [tags[heads.index(0)]] for tags, heads in zip(train.tags, train.heads, strict=True)
    )
    return {
        "relations": train.labels,
        "root_relations": [x for x in train.labels if 2 * roots[x] > every[x]] or sorted(roots),
        "tags": commonest(train.parts_of_speech),
        "features": commonest(train.features),
        "unit": find_unit(itertools.chain(*train.words)),
    }


def _headed(body: Any, head: Any, facts: Mapping[str, Any]) -> Headed:
    require(head and isinstance(build(head), BiaffineHead), "A parser needs a BiaffineHead.")
    return Headed(body, build(head, **{name: len(facts[name]) for name in BiaffineHead.SUPPLIED}))


def _without_layers(weights: Tree, layers: range) -> Tree:
    if not weights or "stack" not in weights:
        return weights
    unused = {f"layer_{index}" for index in layers}
    return {**weights, "stack": {n: x for n, x in weights["stack"].items() if n not in unused}}


def _batches(
    setup: Setup, data: Treebank, tokenizer: Tokenizer, body: Any, facts: Mapping[str, Any]
) -> ExampleBatches:
    """Words are numbered through all the sentences. -1 is no word, and looks up a spare -1."""

    def by_word(values: Iterable[int]) -> np.ndarray:
        return np.array([*values, -1], np.int32)

    def ids(sentences: Sequence[Sequence[str]], known: Sequence[str]) -> np.ndarray:
        index = {name: id for id, name in enumerate(known)}
        return by_word(index.get(name, -1) for names in sentences for name in names)

    lengths = list(map(len, data.words))
    sentences = by_word(np.repeat(np.arange(len(data)), lengths))
    heads = by_word(
        first + (head or number) - 1
        for first, own in zip(np.cumsum(lengths) - lengths, data.heads, strict=True)
        for number, head in enumerate(own, 1)
    )
    relations, tags = ids(data.tags, facts["relations"]), ids(data.parts_of_speech, facts["tags"])
    features = ids(data.features, facts["features"])

    def collate(tokens: np.ndarray, rows: WordRow) -> TreeBatch:
        words = rows.tagged
        is_head = heads[words][..., None] == words[:, None]
        # In a sentence that is longer than a row, a word's head may be in another.
        known = is_head.any(-1) & (words >= 0)
        return TreeBatch(
            *(tokens, rows.positions, words, sentences[words]),
            np.where(known, is_head.argmax(-1), -1).astype(np.int32),
            np.where(known, relations[words], -1),
            *(tags[words], features[words]),
        )

    return word_batches(setup, data.words, tokenizer, body, collate)
