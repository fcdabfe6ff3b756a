"""A list of words for each label. The label whose words a text uses most is the answer."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from etils import epath

from lm import storage
from lm.data import Labelled
from lm.data.formats.decoding import read_text
from lm.data.labels import clean_label
from lm.errors import did_you_mean, require
from lm.text.plain import split_terms

FORMAT = 1
LISTS_FILE = "rules.txt"
SENTIMENT = "0: ; 1: love, excellent, great; -1: hate, awful, terrible"

_PREFACE = "# LABEL: words or phrases. A tie goes to the first label with none, or to the first.\n"
_COMMA = re.compile("[,\uff0c\u3001]")

Phrase = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Rules:
    lists: Mapping[str, frozenset[Phrase]]  # The first label is also the answer in a tie.
    chosen: ClassVar[Mapping[str, float]] = {}

    @property
    def labels(self) -> list[str]:
        return list(self.lists)

    @property
    def parameters(self) -> int:
        return sum(map(len, self.lists.values()))

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        counts = np.array([list(map(len, self._matches(text))) for text in texts], float)
        top = counts.max(1)
        tied = (counts == top[:, None]).sum(1) > 1
        counts[tied, 0] = top[tied] + 0.5
        return counts

    def evidence(self, texts: Sequence[str], pairs: np.ndarray) -> list[dict[str, float]]:
        """How often each text uses each phrase of the first of its `pairs`, `[N, 2]`."""
        used = (self._matches(text)[first] for text, (first, _) in zip(texts, pairs, strict=True))
        return [dict(collections.Counter(map(" ".join, phrases))) for phrases in used]

    def save(self, directory: epath.Path) -> None:
        lines = (f"{x}: {', '.join(sorted(map(' '.join, self.lists[x])))}\n" for x in self.lists)
        storage.write_bytes(path := directory / LISTS_FILE, "".join([_PREFACE, *lines]).encode())
        storage.write_json(path.with_suffix(".json"), {"format": FORMAT, "labels": self.labels})

    @classmethod
    def load(cls, directory: epath.Path) -> "Rules":
        path = directory / LISTS_FILE
        labels = storage.read_versioned(path.with_suffix(".json"), FORMAT)["labels"]
        return _read(path, labels)

    @functools.cached_property
    def _sizes(self) -> set[int]:
        return {len(phrase) for phrases in self.lists.values() for phrase in phrases}

    def _matches(self, text: str) -> list[list[Phrase]]:
        words = tuple(split_terms(text))
        ngrams = [words[i : i + n] for n in self._sizes for i in range(len(words) - n + 1)]
        return [[ngram for ngram in ngrams if ngram in listed] for listed in self.lists.values()]


def fit_rules(
    train: Labelled, valid: Labelled | None = None, lists: str = "", size: int = 30
) -> Rules:
    """Word lists for the labels of `train`.

    Args:
      train: The examples.
      valid: Not used.
      lists: A file with a line "LABEL: WORD, WORD" for each label, or such lines with semicolons
        between. "learn" takes the most telling words of `train`. Unset, it is `SENTIMENT` for the
        labels -1, 0 and 1, and "learn" for any others.
      size: The length of a learned list.
    """
    lists = lists or (SENTIMENT if train.classes == ["-1", "0", "1"] else "learn")
    if lists == "learn":
        return _learn(train, size)
    if ":" in lists and not storage.is_remote(lists):
        return _parse(lists.split(";"), "model.lists", train.classes)
    return _read(storage.as_path(lists), train.classes)


def _read(path: epath.Path, labels: Sequence[str]) -> Rules:
    return _parse("".join(read_text(path)).split("\n"), str(path), labels)


def _parse(lines: Sequence[str], name: str, labels: Sequence[str]) -> Rules:
    lists: dict[str, frozenset[Phrase]] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        heads = (line[: colon.start()] for colon in re.finditer("[:\uff1a]", line))
        head = max((h for h in heads if clean_label(h) in labels), key=len, default=None)
        if head is None:
            require(
                not line or line.startswith("#"),
                f"{name}, line {number}: it must begin with one of the data's labels and a colon. "
                + did_you_mean(line.partition(":")[0], labels),
            )
            continue
        phrases = (tuple(split_terms(entry)) for entry in _COMMA.split(line[len(head) + 1 :]))
        label = clean_label(head)
        lists[label] = lists.get(label, frozenset()).union(filter(None, phrases))
    require(lists, f"{name} holds no lists. Write lines such as 'LABEL: WORD, WORD'.")
    return _ordered({label: lists.get(label, frozenset()) for label in [*lists, *labels]})


def _learn(train: Labelled, size: int) -> Rules:
    """The words with the most significant log odds for each label (Monroe et al., 2008)."""
    require(size >= 1, f"model.size must be at least 1, not {size}.")
    rows = collections.Counter(train.labels)
    holders = {label: collections.Counter[str]() for label, _ in rows.most_common()}
    for text, label in zip(train.texts, train.labels, strict=True):
        holders[label].update({word for word in split_terms(text) if word[0].isalnum()})
    everywhere = sum(holders.values(), collections.Counter[str]())

    def significance(label: str, word: str) -> float:
        share = rows[label] / len(train)
        own = holders[label][word] + share  # One more text, shared out as the rows are.
        others = everywhere[word] + 1 - own
        odds = math.log(own / share) - math.log(others / (1 - share))
        return odds / math.sqrt(1 / own + 1 / others) if odds > math.log(2) else 0

    def telling(label: str) -> frozenset[Phrase]:
        ranked = sorted((-significance(label, word), word) for word in holders[label])
        return frozenset((word,) for score, word in ranked[:size] if score)

    return _ordered({label: telling(label) for label in holders})


def _ordered(lists: Mapping[str, frozenset[Phrase]]) -> Rules:
    """A label with no words comes first, so that it is the answer when no list decides."""
    return Rules(dict(sorted(lists.items(), key=lambda item: bool(item[1]))))
