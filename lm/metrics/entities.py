"""Entities in a sentence's tags, and their F1 as conlleval and seqeval count it."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm.metrics.classification import ClassScores

OUTSIDE = "O"

_MARKED = re.compile(r"[BIESLU](-.+)?")


class Entity(NamedTuple):
    kind: str
    start: int
    stop: int


class EntityScores(NamedTuple):
    overall: ClassScores  # Micro: every entity counts once.
    kinds: dict[str, ClassScores]


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these are tags such as `B-PER`, `I-PER` and `O`, and not, say, parts of speech."""
    inside = set(tags) - {OUTSIDE}
    return all(map(_MARKED.fullmatch, inside)) and (
        any("-" in tag for tag in inside) or inside <= {"B", "I"}
    )


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Reads BIO, IOB1, BIOES and BILOU alike. A tag that cannot go on with an entity begins one."""
    entities: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        mark, _, kind = tag.partition("-")
        if is_open and mark in ("I", "E", "L") and kind == entities[-1].kind:
            entities[-1] = entities[-1]._replace(stop=index + 1)
        elif tag != OUTSIDE:
            entities.append(Entity(kind, index, index + 1))
        is_open = mark in ("B", "I")
    return entities


def score_entities(
    true: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]
) -> EntityScores:
    """From each sentence's tags. An entity is right if its kind and both of its ends are."""
    right, found, wanted = (collections.Counter[str]() for _ in range(3))
    for pair in zip(true, predicted, strict=True):
        gold, guessed = (set(find_entities(tags)) for tags in pair)
        for counts, entities in ((right, gold & guessed), (found, guessed), (wanted, gold)):
            counts.update(entity.kind for entity in entities)
    return EntityScores(
        ClassScores.from_counts(right.total(), found.total(), wanted.total()),
        {k: ClassScores.from_counts(right[k], found[k], wanted[k]) for k in sorted(found + wanted)},
    )
