"""Entities in a sentence's tags: the schemes that write them, and their F1 as seqeval counts it."""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm.errors import require_choice
from lm.metrics.classification import ClassScores

OUTSIDE = "O"

# The marks of an entity of one word, and of the first, an inner and the last word of a longer one.
SCHEMES = {
    "BIO": "BBII",
    "IOB1": "IIII",
    "BIOES": "SBIE",
    "BILOU": "UBIL",
    "BMES": "SBME",
    "BMEWO": "WBME",
}

_OUTSIDE_SPELLINGS = (OUTSIDE, "o", "0", "-")
_PREFIXED = re.compile(r"(?P<mark>[BIMELSUW])([-_](?P<kind>\w.*))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>\w.*)[-_](?P<mark>[BIES])")


class Entity(NamedTuple):
    kind: str
    start: int
    stop: int


class EntityScores(NamedTuple):
    overall: ClassScores  # Micro: every entity counts once.
    kinds: dict[str, ClassScores]


@functools.lru_cache(4096)
def split_tag(tag: str) -> tuple[str, str]:
    """The mark and the kind of `B-PER`, `b_PER` or `PER-B`. A tag in no scheme has no mark."""
    if not tag or tag in _OUTSIDE_SPELLINGS:
        return OUTSIDE, ""
    found = _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)
    return (found["mark"].upper(), found["kind"] or "") if found else ("", tag)


def standard_tag(tag: str) -> str:
    """An entity's tag in its usual spelling, such as `O` for `0`."""
    return tag and "-".join(filter(None, split_tag(tag)))


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these are tags such as `B-PER` and `O`, mistypings and all, or parts of speech."""
    tags = set(tags)
    inside = {split_tag(tag) for tag in tags} - {(OUTSIDE, "")}
    marks = [mark for mark, kind in inside if mark and kind]
    if not marks:  # Bare marks cut a text into words or chunks.
        bare = {mark for mark, _ in inside}
        is_whole = bare in map(set, SCHEMES.values())
        return (is_whole or bare <= {"B", "I"}) and bool(bare or OUTSIDE in tags)
    return 2 * len(marks) > len(inside) or (OUTSIDE in tags and bool({"B", "I"} & set(marks)))


def find_scheme(sentences: Sequence[Sequence[str]]) -> str:
    """The scheme that these sentences' tags are in, or "" if they do not mark entities."""
    tags = {tag for sentence in sentences for tag in sentence}
    if not marks_entities(tags):
        return ""
    marks = {split_tag(tag)[0] for tag in tags}
    for scheme, own in (("BMEWO", "W"), ("BMES", "M"), ("BILOU", "UL"), ("BIOES", "SE")):
        if marks & set(own):
            return scheme
    firsts = [split_tag(s[entity.start])[0] for s in sentences for entity in find_entities(s)]
    return "IOB1" if firsts.count("I") > firsts.count("B") else "BIO"


def in_scheme(tags: Sequence[str], scheme: str) -> list[str]:
    """The same entities, written in `scheme`."""
    require_choice("tag scheme", scheme, SCHEMES)
    alone, first, inner, last = list(SCHEMES[scheme])
    written, previous = [OUTSIDE] * len(tags), None
    for kind, start, stop in find_entities(tags):
        marks = [alone] if stop - start == 1 else [first, *inner * (stop - start - 2), last]
        if scheme == "IOB1" and previous == (kind, start):  # Only B tells two such apart.
            marks[0] = "B"
        written[start:stop] = [f"{mark}-{kind}" if kind else mark for mark in marks]
        previous = kind, stop
    return written


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Reads every scheme alike. A tag that cannot go on with an entity begins one."""
    entities: list[Entity] = []
    is_open = False
    for index, (mark, kind) in enumerate(map(split_tag, tags)):
        if is_open and mark in ("I", "M", "E", "L") and kind == entities[-1].kind:
            entities[-1] = entities[-1]._replace(stop=index + 1)
        elif mark != OUTSIDE:
            entities.append(Entity(kind, index, index + 1))
        is_open = mark in ("B", "I", "M")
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
