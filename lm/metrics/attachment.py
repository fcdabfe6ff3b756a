"""How often a parser is right, as the CoNLL 2018 shared task scores it (Zeman et al., 2018)."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from lm.errors import require
from lm.metrics.classification import ClassScores
from lm.metrics.scores import PerExample, Scores

CONTENT_RELATIONS = {
    *("nsubj", "obj", "iobj", "csubj", "ccomp", "xcomp", "obl", "vocative", "expl", "dislocated"),
    *("advcl", "advmod", "discourse", "nmod", "appos", "nummod", "acl", "amod", "conj", "fixed"),
    *("flat", "compound", "list", "parataxis", "orphan", "goeswith", "reparandum", "root", "dep"),
}

Tree = tuple[Sequence[int], Sequence[str]]  # Each word's head, and its relation.


@dataclasses.dataclass(frozen=True)
class AttachmentScores(Scores):
    examples: int  # Sentences.
    words: int  # Punctuation too.
    uas: float  # The share of words with the right head.
    las: float  # And the right relation, less any subtype: `nmod:poss` is `nmod`.
    clas: float  # The F1 of that, over the relations of content words.
    exact_match: float  # The share of sentences that are right throughout.
    classes: dict[str, ClassScores]  # Of labelled attachment, by relation.


def universal(relation: str) -> str:
    return relation.partition(":")[0]


def score_trees(
    true: Sequence[Tree], predicted: Sequence[Tree], digest: str = ""
) -> AttachmentScores:
    """Both are trees over the same words. `digest` names the examples, for a comparison."""
    require(len(true), "There are no sentences to measure. Give some data.")
    right, found, wanted = (collections.Counter[str]() for _ in range(3))
    rows = []
    for (heads, relations), (own_heads, own_relations) in zip(true, predicted, strict=True):
        gold, own = list(map(universal, relations)), list(map(universal, own_relations))
        attached = [a == b for a, b in zip(heads, own_heads, strict=True)]
        labelled = [a for a, b, same in zip(gold, own, attached, strict=True) if same and a == b]
        for counter, names in ((right, labelled), (found, own), (wanted, gold)):
            counter.update(names)
        content = [sum(name in CONTENT_RELATIONS for name in x) for x in (labelled, gold + own)]
        rows.append(
            [
                (sum(attached), len(gold)),
                (len(labelled), len(gold)),
                (2 * content[0], content[1]),
                (len(labelled) == len(gold), 1),
            ]
        )
    parts = dict(zip(("uas", "las", "clas", "exact_match"), np.swapaxes(rows, 0, 1), strict=True))
    return AttachmentScores(
        examples=len(true),
        words=wanted.total(),
        **{name: float(x[:, 0].sum() / max(x[:, 1].sum(), 1)) for name, x in parts.items()},
        classes={
            name: ClassScores.from_counts(right[name], found[name], wanted[name])
            for name in sorted(wanted | found)
        },
    ).with_examples(
        **{name: PerExample(x, digest=digest, unit="sentences") for name, x in parts.items()}
    )
