"""The biaffine dependency parser of Dozat and Manning (2017), and its decoding."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import linen as nn
from jax import Array

from lm.data.treebanks import word_in_cycle
from lm.errors import require
from lm.layers.pointwise import dense, drop, normalize
from lm.layers.weights import Matrix, accepts_weights, parameter
from lm.roles import Role

# An arc has a score for being the root's, and for reaching at least so far, to the left or right.
REACHES = np.array([1, 2, 3, 4, 6, 9, 14, 22])
_SPANS = 1 + 2 * len(REACHES)


class Words(NamedTuple):
    """What the head makes of each word, `[..., T, any]`. Arrays may be jax's or NumPy's.

    Only the methods look at pairs, so a sentence that was read in windows is still scored whole.
    """

    dependent: Any
    head: Any
    dependent_spans: Any
    head_spans: Any
    relation_dependent: Any
    relation_head: Any
    tags: Any  # Logits, as are the features.
    features: Any

    def arcs(self, numbers: Any) -> Any:
        """`[..., T, T]`: each word's score for each head. The root's is in the word's own place.

        `numbers`, `[..., T]`, count the words.
        """
        xp = self.head.__array_namespace__()
        offsets = (numbers[..., None, :] - numbers[..., :, None])[..., None]
        spans = xp.concatenate([offsets == 0, offsets >= REACHES, offsets <= -REACHES], -1)
        by_span = self.dependent_spans[..., :, None, :] + self.head_spans[..., None, :, :]
        by_span = xp.where(spans, by_span, 0).sum(-1, dtype=np.float32)
        biaffine = self.dependent @ self.head.mT * self.head.shape[-1] ** -0.5
        return xp.where(spans[..., 0], 0, biaffine) + by_span

    def relations(self, heads: Any, kernel: Any) -> Any:
        """`[..., T, relations]`: logits, given the index of each word's head, `[..., T]`.

        The bilinear term is diagonal (Dozat and Manning, 2018).
        """
        xp, places = self.head.__array_namespace__(), np.arange(heads.shape[-1])
        own, head = self.relation_dependent, (heads[..., None] == places) @ self.relation_head
        side = xp.sign(heads - places).astype(own.dtype)[..., None]
        return xp.concatenate([own, head, own * head, side * own], -1) @ kernel.astype(own.dtype)


@accepts_weights
class BiaffineHead(nn.Module):
    """`[B, T, D]` -> `Words`, and the kernel for their relations."""

    SUPPLIED: ClassVar = ("relations", "tags", "features")  # How many of each the treebank has.

    relations: int = 0
    tags: int = 0
    features: int = 0
    arc_width: int = 128
    relation_width: int = 64
    dropout: float = 0.0

    @property
    def widths(self) -> list[int]:
        """Of the parts of `Words`."""
        pairs = [self.arc_width] * 2 + [_SPANS] * 2 + [self.relation_width] * 2
        return [*pairs, max(self.tags, 1), max(self.features, 1)]

    @nn.compact
    def __call__(
        self, x: Array, real: Array, train: bool, table: Matrix | None
    ) -> tuple[Words, Array]:
        require(min(self.widths) > 0, "head.arc_width and head.relation_width must be above 0.")
        x = drop(normalize("layer", x, "norm"), self.dropout, train)

        def hidden(width: int, name: str) -> Array:
            return drop(nn.leaky_relu(dense(x, width, name), 0.1), self.dropout, train)

        dependent, head = hidden(self.arc_width, "dependent"), hidden(self.arc_width, "head")
        words = Words(
            dense(dependent, self.arc_width, "biaffine"),  # Its bias gives each head a prior.
            head,
            dense(dependent, _SPANS, "dependent_spans", zero_init=True),
            dense(head, _SPANS, "head_spans", bias=False, zero_init=True),
            hidden(self.relation_width, "relation_dependent"),
            hidden(self.relation_width, "relation_head"),
            dense(x, self.widths[-2], "tags"),
            dense(x, self.widths[-1], "features"),
        )
        shape = 4 * self.relation_width, self.relations
        init = nn.initializers.normal(shape[0] ** -0.5)
        return words, parameter(self, "relations", init, shape, Role.OTHER)


def best_tree(scores: np.ndarray) -> np.ndarray:
    """`[N, N]`, as `Words.arcs` gives -> the index of each word's head. The root's is its own.

    It is the maximum spanning tree with one root, by Chu-Liu and Edmonds' contractions, in O(N^2).
    The root's arcs wait until all the words are one group, so just one of them is taken.
    """
    count, scores = len(scores), np.nan_to_num(scores.astype(np.float32))
    places, heads = np.arange(count), scores.argmax(1)
    from_one = np.where(heads == places, 0, heads + 1).tolist()
    if from_one.count(0) == 1 and not word_in_cycle(from_one):
        return heads

    # By group, its best arc to each other group or, last, to the root, and which arc that is.
    weights = np.column_stack([scores, scores.diagonal()]).astype(np.float64)
    arcs = np.column_stack([places[:, None] * count + places, places * (count + 1)])
    weights[places, places] = -np.inf
    members, path, cycles = [[word] for word in range(count)], [0], []
    while len(members[path[-1]]) < count:
        group = int(weights[path[-1], :count].argmax())
        if group not in path:
            path.append(group)
            continue
        cycle = path[path.index(group) :]
        del path[path.index(group) + 1 :]
        following = [*cycle[1:], group]
        cycles.append([(members[a], arcs[a, b]) for a, b in zip(cycle, following, strict=True)])
        gains = weights[cycle] - weights[cycle, following][:, None]  # Of breaking the cycle there.
        weights[group], arcs[group] = gains.max(0), arcs[cycle][gains.argmax(0), range(count + 1)]
        best = np.array(cycle)[weights[:, cycle].argmax(1)]
        weights[:, group], arcs[:, group] = weights[places, best], arcs[places, best]
        weights[:, cycle[1:]] = weights[group, group] = -np.inf
        members[group] = [word for one in cycle for word in members[one]]

    # From the outside in: each group keeps its arc in the cycle, but for the one already attached.
    heads = np.full(count, -1)
    for groups in [[(members[path[-1]], arcs[path[-1], count])], *reversed(cycles)]:
        for words, arc in groups:
            if heads[words].max() < 0:
                heads[arc // count] = arc % count
    return heads
