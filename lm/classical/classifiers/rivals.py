"""Fits thousands of labels at a cost that follows the data, and not n-grams times labels.

A label has weights only for the n-grams of its own texts, and each text is set against only a few
rival labels: the nearest, and a random sample of the rest. Each pair of a text and a label is
then one row of a single binary problem.
"""

import numpy as np
from scipy import sparse

from lm.classical.classifiers.features import Matrix
from lm.classical.classifiers.newton import LossFunction, minimise, scores_of

_CELLS = 1 << 21  # The most scores held at a time.
_BLOCK_ROWS = 20_000
_FIRST_COST = 0.5  # Of the rough fit whose mistakes give a third of the rivals.


class RivalsFitter:
    """Fits one set of examples at any cost, starting from the last solution."""

    def __init__(
        self,
        x: Matrix,
        targets: np.ndarray,
        example_weights: np.ndarray,
        loss: LossFunction,
        max_steps: int,
        rivals: int,
    ):
        self._x, self._example_weights = x, example_weights
        self._loss, self._max_steps = loss, max_steps
        members = _one_hot(targets).T.tocsr()
        sums = [members @ x.ngrams, (members @ x.words) @ x.spellings]
        self._own = [part.sorted_indices() for part in sums]  # [K, G] and [K, F - G]
        centroids = sparse.hstack([*sums, sparse.csr_array((members.shape[0], 1))], format="csr")
        lengths = np.sqrt((centroids**2).sum(1)).clip(1e-9)
        weights = (sparse.diags_array(1 / lengths) @ centroids).T.astype(np.float32).tocsr()

        # For word n-grams, each label's bias, for characters, and a bias that all labels share.
        size = sum(part.nnz for part in sums) + members.shape[0] + 1
        self._weights = np.zeros((size, 1), np.float32)
        third, rng = max(rivals // 3, 1), np.random.default_rng(0)
        near = self._with_nearest(targets[:, None], weights, third)
        self._pair(near, third, rng)
        self._pair(self._with_nearest(near, self.fit(_FIRST_COST), third), third, rng)

    def fit(self, cost: float) -> sparse.csr_array:
        """`[F + 1, K]`. The last row is the bias."""
        problem = self._pairs, self._truth, self._loss, cost * self._costs
        self._weights = minimise(*problem, np.float32(1), self._weights, self._max_steps)
        ngrams, characters = self._own
        ends = np.cumsum([ngrams.nnz, ngrams.shape[0], characters.nnz])
        of_ngrams, biases, of_characters, shared = np.split(self._weights[:, 0], ends)
        parts = [
            sparse.csr_array((values, own.indices, own.indptr), own.shape)
            for values, own in ((of_ngrams, ngrams), (of_characters, characters))
        ]
        return sparse.hstack([*parts, sparse.csr_array((biases + shared)[:, None])]).T.tocsr()

    def _with_nearest(self, known: np.ndarray, weights: sparse.csr_array, more: int) -> np.ndarray:
        """`known`, `[N, M]` labels, and then each row's `more` best-scoring others."""
        more = min(more, weights.shape[1] - known.shape[1])
        blocks = 1 + len(known) * weights.shape[1] // _CELLS
        found = []
        for rows in np.array_split(np.arange(len(known)), blocks):
            scores = scores_of(self._x[rows], weights)
            np.put_along_axis(scores, known[rows], -np.inf, 1)
            found.append(np.argpartition(-scores, max(more - 1, 0))[:, :more])
        return np.hstack([known, np.vstack(found)])

    def _pair(self, near: np.ndarray, samples: int, rng: np.random.Generator) -> None:
        """Sets up the binary problem. The first column of `near` is each row's true label."""
        x, (ngrams, characters) = self._x, self._own
        count, words = ngrams.shape[0], x.words.shape[1]
        sampled = rng.integers(count, size=(len(near), samples))
        # Without these, a label that is near no other text would lean on common n-grams. To weight
        # them up to stand for all other labels would be unbiased, but converges far more slowly.
        is_other = (sampled[:, :, None] != near[:, None]).all(2)
        costs = np.hstack([np.ones(near.shape), is_other]) * self._example_weights
        labels = np.hstack([near, sampled]).ravel()
        order = np.argsort(labels, kind="stable")
        labels, (rows, place) = labels[order], np.divmod(order, costs.shape[1])

        one_hot = _one_hot(labels)
        seen = _keys((one_hot.T.tocsr() @ x.words[rows]).sorted_indices())  # Of a label and a word.
        self._pairs = Matrix(
            sparse.hstack([_renumbered(x.ngrams, rows, labels, _keys(ngrams)), one_hot], "csr"),
            _renumbered(x.words, rows, labels, seen),
            _renumbered(x.spellings, seen % words, seen // words, _keys(characters)),
        )
        self._truth = (place == 0).astype(np.float32)[:, None]
        self._costs = costs.ravel()[order, None].astype(np.float32)


def _one_hot(labels: np.ndarray) -> sparse.csr_array:
    bounds = np.arange(len(labels) + 1, dtype=np.int32)
    return sparse.csr_array((np.ones(len(labels), np.float32), labels.astype(np.int32), bounds))


def _keys(matrix: sparse.csr_array, rows: np.ndarray | None = None) -> np.ndarray:
    """`row * columns + column` for each entry, with the rows numbered as in `rows`."""
    rows = np.arange(matrix.shape[0]) if rows is None else rows
    return np.repeat(rows * np.int64(matrix.shape[1]), np.diff(matrix.indptr)) + matrix.indices


def _renumbered(
    matrix: sparse.csr_array, rows: np.ndarray, labels: np.ndarray, keys: np.ndarray
) -> sparse.csr_array:
    """`matrix[rows]`, with a column for each of the `keys` of a label and a column, and no more."""
    blocks, padded = [], np.append(keys, -1)
    for first in range(0, max(len(rows), 1), _BLOCK_ROWS):
        block = matrix[rows[first : first + _BLOCK_ROWS]]
        wanted = _keys(block, labels[first : first + _BLOCK_ROWS])
        columns = keys.searchsorted(wanted).astype(np.int32)
        kept = np.flatnonzero(padded[columns] == wanted)
        parts = block.data[kept], columns[kept], kept.searchsorted(block.indptr).astype(np.int32)
        blocks.append(sparse.csr_array(parts, (block.shape[0], len(keys))))
    return sparse.vstack(blocks, "csr")
