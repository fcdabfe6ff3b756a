"""A trained parser: a tree for each sentence, and how often its arcs are right."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lm.data import Treebank, read_treebank
from lm.data.formats.conll import NO_TAG
from lm.data.formats.files import Source
from lm.data.treebanks import require_short
from lm.metrics.attachment import AttachmentScores, score_trees, universal
from lm.models import Headed
from lm.models.biaffine import Words, best_tree
from lm.models.running import apply, compiled
from lm.problem.words import count_unknown, read_words, sentence_batches
from lm.readable import brief
from lm.text import Tokenizer

SENTENCES_AT_ONCE = 1024

_log = logging.getLogger(__name__)


class ParsedSentence(NamedTuple):
    words: list[str]
    heads: list[int]  # From 1, and 0 for the root.
    relations: list[str]
    tags: list[str]  # Parts of speech, or `_` if the treebank had none.


@dataclasses.dataclass(frozen=True, eq=False)
class Parser:
    kind = "parser"
    metrics: ClassVar = dict.fromkeys(("las", "uas", "clas", "exact_match"), "higher")
    __repr__ = brief

    network: Headed
    params: Any
    tokenizer: Tokenizer
    relations: Sequence[str]
    root_relations: Sequence[str]  # The root has one of these, and other words have none of them.
    tags: Sequence[str]
    features: Sequence[str]
    unit: str = ""  # How plain text is cut for it. See `find_unit`.
    name: str = "the parser"
    parameters: int = 0
    text_field: str = ""
    label_field: str = ""

    def predict(self, inputs: Iterable[str | Sequence[str]]) -> Iterator[ParsedSentence]:
        """Each input is a sentence: a list of words, or a text that `split_words` cuts up."""
        widths, read = self.network.head.widths, functools.partial(self._words, self.params)
        for sentences in sentence_batches(inputs, self.unit, SENTENCES_AT_ONCE):
            for words in sentences:
                require_short(words, f"The sentence that begins {' '.join(words[:8])[:60]!r}")
            found = read_words(read, self.network.body, self.tokenizer, sentences, sum(widths))
            ends = np.cumsum(list(map(len, sentences)))
            for words, own in zip(sentences, np.split(found, ends[:-1]), strict=True):
                yield self._decode(words, Words(*np.split(own, np.cumsum(widths)[:-1], 1)))

    def evaluate(
        self, data: Treebank | Source, text_field: str | None = None, label_field: str | None = None
    ) -> AttachmentScores:
        """From the words alone. Unset fields are those of training."""
        if not isinstance(data, Treebank):
            text_field = self.text_field if text_field is None else text_field
            label_field = self.label_field if label_field is None else label_field
            data = read_treebank(data, text_field, label_field)
        count_unknown(data, self.tokenizer, self.network.body)
        if unseen := {*map(universal, data.labels)} - {*map(universal, self.relations)}:
            _log.warning(
                "%s has relations that the model was not trained on, which count as wrong: %s.",
                *(data.name, ", ".join(sorted(unseen)[:20])),
            )
        predicted = [(tree.heads, tree.relations) for tree in self.predict(data.words)]
        return score_trees(list(zip(data.heads, data.tags, strict=True)), predicted, data.digest)

    @functools.cached_property
    def _words(self) -> Callable[..., Array]:
        return compiled(self.network, _word_vectors)

    @functools.cached_property
    def _kernel(self) -> np.ndarray:
        return np.asarray(self.params["head"]["relations"], np.float32)

    @functools.cached_property
    def _of_root(self) -> np.ndarray:
        return np.isin(self.relations, self.root_relations)

    def _decode(self, words: list[str], scores: Words) -> ParsedSentence:
        if not words:
            return ParsedSentence([], [], [], [])
        places = np.arange(len(words))
        heads = best_tree(scores.arcs(places))
        fitting = self._of_root == (heads == places)[:, None]
        relations = np.where(fitting, scores.relations(heads, self._kernel), -np.inf).argmax(1)
        return ParsedSentence(
            words,
            np.where(heads == places, 0, heads + 1).tolist(),
            [self.relations[index] for index in relations],
            [(self.tags or [NO_TAG])[index] for index in scores.tags.argmax(1)],
        )


def _word_vectors(network: Any, *given: Any) -> Array:
    return jnp.concatenate(apply(network, *given)[0], -1)
