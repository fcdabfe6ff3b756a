"""A trained tagger: tags for sentences of any length, and how often they are right."""

import dataclasses
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from lm.data import Tagged, read_tagged
from lm.data.batches.buckets import buckets
from lm.data.batches.word_rows import BATCH_TOKENS
from lm.data.formats.files import Source
from lm.errors import require
from lm.metrics import score_entities, score_labels
from lm.metrics.classification import ClassScores
from lm.metrics.entities import OUTSIDE, find_entities, standard_tag
from lm.metrics.scores import PerExample, Scores
from lm.models import CRFHead, Headed
from lm.models.crf import Chain
from lm.models.heads import GAIN
from lm.models.running import apply, compiled
from lm.problem.words import count_unknown, read_words, sentence_batches
from lm.readable import brief
from lm.text import Tokenizer

_log = logging.getLogger(__name__)


class TaggedSentence(NamedTuple):
    words: list[str]
    tags: list[str]
    probabilities: list[float]  # Of each tag given. Under a CRF it is the marginal.


@dataclasses.dataclass(frozen=True)
class TaggingScores(Scores):
    examples: int  # Sentences.
    words: int  # Those that have a tag, over which `accuracy` and `ece` are taken.
    accuracy: float
    f1: float
    precision: float
    recall: float
    average: str  # What those three are: "over entities", if the tags mark any, or "mean of tags".
    ece: float
    scheme: str  # How the tags mark entities, or "".
    classes: dict[str, ClassScores]  # Each kind of entity, or else each tag.
    unseen: dict[str, int]  # The words of each true tag that the model cannot give.
    untagged: int
    oov: int  # Unknown tokens. A network that reads characters still sees such a word.


@dataclasses.dataclass(frozen=True, eq=False)
class Tagger:
    kind = "tagger"
    __repr__ = brief

    network: Headed
    params: Any
    tokenizer: Tokenizer
    labels: Sequence[str]
    scheme: str = ""
    name: str = "the tagger"
    parameters: int = 0
    text_field: str = ""
    label_field: str = ""
    unit: str = ""  # How plain text is cut for it. See `find_unit`.

    @property
    def metrics(self) -> dict[str, str]:
        return tagging_metrics(self.scheme)

    def predict(self, inputs: Iterable[str | Sequence[str]]) -> Iterator[TaggedSentence]:
        """Each input is a list of words, or a text that `split_words` cuts into them."""
        for sentences in sentence_batches(inputs, self.unit):
            best, chances = self._decode(sentences)
            tags, probabilities = (self.labels[tag] for tag in best), iter(chances.tolist())
            for words in sentences:
                own = list(itertools.islice(tags, len(words)))
                yield TaggedSentence(words, own, list(itertools.islice(probabilities, len(words))))

    def evaluate(
        self, data: Tagged | Source, text_field: str | None = None, label_field: str | None = None
    ) -> TaggingScores:
        """Unset fields are those of training. A tag that the model lacks counts as wrong."""
        if not isinstance(data, Tagged):
            text_field = self.text_field if text_field is None else text_field
            label_field = self.label_field if label_field is None else label_field
            data = read_tagged(data, text_field, label_field, self.labels)
        require(
            data.scheme or not self.scheme,
            f"{self.name} finds entities, and the tags of {data.name}, such as {data.labels[0]!r}, "
            "mark none. Write them as B-PER, I-PER and O, or set label_field.",
        )
        data.require_one_scheme(self.labels)
        digest, data = data.digest, data.in_scheme(self.scheme)
        oov, answers = (
            count_unknown(data, self.tokenizer, self.network.body),
            list(self.predict(data.words)),
        )
        spelt = standard_tag if data.scheme else str
        sentences = [
            (list(map(spelt, gold)), list(map(spelt, answer.tags)))
            for gold, answer in zip(data.tags, answers, strict=True)
        ]
        true, tags = (np.concatenate(side) for side in zip(*sentences, strict=True))
        chances, tagged = np.concatenate([answer.probabilities for answer in answers]), true != ""
        labels = list(dict.fromkeys(map(spelt, self.labels)))
        words = score_labels(true[tagged].tolist(), tags[tagged].tolist(), chances[tagged], labels)
        if words.unseen:
            _log.warning(
                "%s has tags that the model was not trained on, which count as wrong: %s.",
                data.name,
                ", ".join(f"{tag!r} ({n})" for tag, n in list(words.unseen.items())[:20]),
            )
        each = functools.partial(PerExample, digest=digest, unit="sentences")
        per_example = {"accuracy": each(np.array([_right_tags(*pair) for pair in sentences]))}
        if data.scheme:
            marked = [(gold, _where_tagged(guessed, gold)) for gold, guessed in sentences]
            overall, classes = score_entities(*zip(*marked, strict=True))
            per_example["f1"] = each(np.array([_right_entities(*pair) for pair in marked]))
        else:
            classes = words.classes
            means = np.mean([(c.precision, c.recall) for c in classes.values()], 0).tolist()
            overall = ClassScores(means[0], means[1], words.f1, words.examples)
        return TaggingScores(
            examples=len(data),
            words=words.examples,
            accuracy=words.accuracy,
            f1=overall.f1,
            precision=overall.precision,
            recall=overall.recall,
            average="over entities" if data.scheme else "mean of tags",
            ece=words.ece,
            scheme=self.scheme or data.scheme,
            classes=classes,
            unseen=words.unseen,
            untagged=len(true) - words.examples,
            oov=oov,
        ).with_examples(**per_example)

    def emissions(self, sentences: Sequence[Sequence[str]]) -> np.ndarray:
        """The score of each tag for each word of all the sentences, `[N, K]`."""
        read = functools.partial(self._scores, self.params)
        return read_words(read, self.network.body, self.tokenizer, sentences, len(self.labels))

    @functools.cached_property
    def _scores(self) -> Callable[..., Array]:
        return compiled(self.network, _tag_scores)

    def _decode(self, sentences: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Each word's tag and its probability. A CRF spans a whole sentence, across its windows."""
        scores = self.emissions(sentences)
        if not isinstance(self.network.head, CRFHead):
            return scores.argmax(1), 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
        transitions = GAIN * self.params["head"]["transitions"]
        best, chances = np.zeros(len(scores), int), np.zeros(len(scores))
        numbers = np.split(np.arange(len(scores)), np.cumsum(list(map(len, sentences))))
        for _, (index, mask) in buckets(list(filter(len, numbers)), BATCH_TOKENS):
            firsts = np.broadcast_to(np.arange(mask.shape[1]) == 0, mask.shape)
            chain = Chain._make((scores[index], transitions, mask, firsts))
            path, marginal = jax.device_get(_best(chain))
            best[index[mask]], chances[index[mask]] = path[mask], marginal[mask]
        return best, np.minimum(chances, 1)


def tagging_metrics(scheme: str) -> dict[str, str]:
    """Entities are ranked by F1, and other tags by accuracy."""
    first = {"f1": "higher"} if scheme else {}
    return first | {"accuracy": "higher", "f1": "higher", "ece": "lower"}


def _right_tags(true: Sequence[str], predicted: Sequence[str]) -> tuple[int, int]:
    return sum(map(operator.eq, true, predicted)), sum(map(bool, true))


def _right_entities(true: Sequence[str], predicted: Sequence[str]) -> tuple[int, int]:
    """The numerator and the denominator of F1."""
    wanted, found = set(find_entities(true)), set(find_entities(predicted))
    return 2 * len(wanted & found), len(wanted) + len(found)


def _where_tagged(predicted: Sequence[str], true: Sequence[str]) -> list[str]:
    return [tag if gold else OUTSIDE for tag, gold in zip(predicted, true, strict=True)]


def _tag_scores(network: Any, *given: Any) -> Array:
    scores: Array = jax.tree.leaves(apply(network, *given))[0]
    return scores


@jax.jit
def _best(chain: Chain) -> tuple[Array, Array]:
    path = chain.viterbi()
    return path, jax.numpy.take_along_axis(chain.marginals(), path[..., None], -1)[..., 0]
