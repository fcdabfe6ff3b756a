"""The ways of writing entities as tags, and turning one into another."""

from collections.abc import Sequence

from lm.errors import require_choice
from lm.metrics.entities import OUTSIDE, find_entities, marks_entities

# The marks of an entity of one word, and of the first, an inner and the last word of a longer one.
SCHEMES = {"BIO": "BBII", "IOB1": "IIII", "BIOES": "SBIE", "BILOU": "UBIL"}


def find_scheme(sentences: Sequence[Sequence[str]]) -> str:
    """The scheme that these sentences' tags are in, or "" if they do not mark entities."""
    tags = {tag for sentence in sentences for tag in sentence}
    if not marks_entities(tags):
        return ""
    marks = {tag[0] for tag in tags}
    if marks & {"U", "L"}:
        return "BILOU"
    if marks & {"S", "E"}:
        return "BIOES"
    firsts = [sentence[e.start][0] for sentence in sentences for e in find_entities(sentence)]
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
