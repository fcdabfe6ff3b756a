"""Giving each word of a sentence a tag: its part of speech, or its place in an entity."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from lm.config import build
from lm.data import ExampleBatches, Tagged, read_tagged
from lm.data.schemes import find_scheme
from lm.data.word_rows import WordRow, pack, word_windows
from lm.errors import require
from lm.experiment.corpora import located, new_tokenizer
from lm.experiment.problems.protocol import Descent, Prepared, Start, Summary
from lm.experiment.stored import Stored, build_network
from lm.experiment.vectors import load_word_vectors, table_from_vectors
from lm.inference.tagger import Tagger, network_tokens, spellings
from lm.metrics.entities import OUTSIDE
from lm.models import CRFHead, Headed, TokenHead
from lm.tasks.tag import Tag, TagBatch
from lm.text import Tokenizer

__all__ = ["Tagging"]

SHORTEST_EPOCH = 20  # In steps. A small file is read several times in one.
VALID_WORK = 1e12  # The most words times parameters that a run's closing figures read.


class Treebank(NamedTuple):
    train: Tagged
    valid: Tagged

    @property
    def digests(self) -> dict[str, str]:
        return {"train": self.train.digest, "valid": self.valid.digest}


@dataclasses.dataclass(frozen=True)
class Tagging:
    # The share of the sentences with no entity to train on. Fewer cost less, and raise the recall.
    without_entities: float = 1.0

    def open(self, config: ConfigDict) -> Treebank:
        data, share = config.data, self.without_entities
        require(data.train, "There are no sentences to train on. Add --config.data.train=FILE.")
        for key in ("train_targets", "valid_targets"):
            require(not data[key], f"Tags are a column of the CoNLL file. Leave out data.{key}.")
        require(0 <= share <= 1, f"problem.without_entities is from 0 to 1, and not {share}.")
        require(not (config.init and config.vectors), "Give init or vectors, but not both.")
        require(not config.tokenizer.sampling, "A tagger has no use for tokenizer.sampling.")
        train = read_tagged(located(data.train), data.text_field, data.label_field)
        train.require_classes()
        if not data.valid:
            return Treebank(*train.hold_out())
        return Treebank(train, read_tagged(located(data.valid), data.text_field, data.label_field))

    def prepare(self, config: ConfigDict, data: Treebank, start: Start) -> Prepared:
        facts = _facts(data, start.facts)
        train, valid = (part.in_scheme(facts["scheme"]) for part in data)
        tokenizer = start.tokenizer or new_tokenizer(config, [" ".join(s) for s in train.words])
        network = _headed(build_network(config, tokenizer.vocab_size), config.head, facts)
        batches, valid_batches = (
            _batches(config, part, tokenizer, network.body, facts["labels"])
            for part in (self._thinned(train, config.seed), valid)
        )
        params = None
        if start.origin:
            params = _inherited(start.origin, network, facts["labels"])
        elif config.vectors:
            params = {"body": {"embedding": _table(config, tokenizer, network.body)}}
        epoch = max(len(batches), SHORTEST_EPOCH)
        descent = Descent(Tag(network), batches, valid_batches, epoch, params)
        return Prepared(tokenizer, facts, descent)

    def restore(self, stored: Stored) -> Tagger:
        assert stored.tokenizer is not None
        labels, data = stored.facts["labels"], stored.config["data"]
        return Tagger(
            _headed(stored.network(), stored.config["head"], stored.facts, stored.code),
            stored.device_params(),
            stored.tokenizer,
            labels,
            _scheme(stored.facts),
            stored.name,
            stored.parameters,
            data.get("text_field", ""),
            data.get("label_field", ""),
        )

    def summary(self, model: Tagger, data: Treebank) -> Summary:
        words = np.cumsum(list(map(len, data.valid.words)))
        count = max(np.sum(words * model.parameters <= VALID_WORK), 1)
        scores = model.evaluate(data.valid.select(np.arange(count) * len(words) // count))
        figures = {name: getattr(scores, name) for name in ("examples", "accuracy", "f1", "ece")}
        return Summary(
            f"on {count:,} of the {len(words):,} validation sentences",
            {"parameters": model.parameters, **figures},
            "predict --input=FILE",
        )

    def _thinned(self, data: Tagged, seed: int) -> Tagged:
        draws = np.random.default_rng(seed).random(len(data))
        return data.select(
            row
            for row, tags in enumerate(data.tags)
            if set(tags) != {OUTSIDE} or draws[row] < self.without_entities
        )


def _facts(data: Treebank, earlier: dict[str, Any]) -> dict[str, Any]:
    """The earlier model's labels if they cover the data's, so that its head can be kept."""
    if "labels" in earlier:
        scheme = data.train.scheme and _scheme(earlier)
        if set(data.train.in_scheme(scheme).labels) <= set(earlier["labels"]):
            return {"labels": earlier["labels"], "scheme": scheme}
    return {"labels": data.train.labels, "scheme": data.train.scheme}


def _scheme(facts: dict[str, Any]) -> str:
    """An imported model lists only its labels. Sorted, each B comes before its I, as in BIO."""
    by_kind = sorted(facts["labels"], key=lambda label: (label[1:], label))
    return str(facts.get("scheme", find_scheme([by_kind])))


def _headed(body: Any, head: Any, facts: dict[str, Any], code: Any = None) -> Headed:
    built = head and build(head, code, outputs=len(facts["labels"]))
    require(isinstance(built, TokenHead), "A tagger's head is lm.models.TokenHead or CRFHead.")
    return Headed(body, built)


def _inherited(origin: Stored, network: Headed, labels: list[str]) -> dict[str, Any]:
    params = {"body": origin.body_params}
    if origin.config["problem"]["call"].endswith(".Tagging") and origin.facts["labels"] == labels:
        kept = ("output", "transitions") if isinstance(network.head, CRFHead) else ("output",)
        params["head"] = {name: x for name, x in origin.params["head"].items() if name in kept}
    return params


def _table(config: ConfigDict, tokenizer: Tokenizer, body: Any) -> np.ndarray:
    noise = np.random.default_rng(config.seed).standard_normal((body.vocab_size, body.width), "f")
    return table_from_vectors(load_word_vectors(config.vectors), tokenizer, noise)


def _batches(
    config: ConfigDict, data: Tagged, tokenizer: Tokenizer, body: Any, labels: list[str]
) -> ExampleBatches:
    """Sentences share rows of `data.context` tokens, so all batches have one shape."""
    context = min(config.data.context, body.context)
    windows = list(word_windows(data.words, tokenizer, context, body.causal))
    order = np.random.default_rng(config.seed).permutation(len(windows))
    rows = np.stack(pack([windows[index] for index in order], context), 1)  # [fields, N, T]
    spelt = spellings(body, [word for words in data.words for word in words])
    ids = {label: id for id, label in enumerate(labels)}
    # The spare last entry is what -1, which stands for no word, looks up.
    tags = np.array([*(ids.get(tag, -1) for tags in data.tags for tag in tags), -1], np.int32)

    def collate(indices: np.ndarray, length: int, seed: tuple[int, ...]) -> TagBatch:
        chosen = WordRow(*np.where(indices[:, None] >= 0, rows[:, indices], -1))
        tokens = np.maximum(network_tokens(chosen, spelt), 0)
        return TagBatch(tokens, chosen.positions, chosen.tagged >= 0, tags[chosen.tagged])

    lengths = np.full(rows.shape[1], context)
    return ExampleBatches(lengths, collate, config.train.batch_size, seed=config.seed)
