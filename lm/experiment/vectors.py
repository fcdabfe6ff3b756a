"""Word vectors from a file or from any model, and embedding tables that start from them."""

import logging

import numpy as np

from lm import storage
from lm.data.vector_files import read_vectors
from lm.errors import require
from lm.inference.word_vectors import WordVectors, token_words
from lm.text import Tokenizer

_log = logging.getLogger(__name__)


def load_word_vectors(source: storage.PathLike, trust_code: bool = False) -> WordVectors:
    """A word2vec or GloVe text file, or the embedding table of a model."""
    return WordVectors(*read_vectors(source), name=str(source))


def table_from_vectors(vectors: WordVectors, tokenizer: Tokenizer, table: np.ndarray) -> np.ndarray:
    """`table`, `[V, D]`, with the vector of each token that has one.

    The other rows are scaled to be as large as those (Kim, 2014).
    """
    table, width = np.array(table), vectors.vectors.shape[1]
    require(
        table.shape[1] == width,
        f"The vectors in {vectors.name} have {width} numbers each, and the model's embeddings "
        f"{table.shape[1]}. Set model.width={width}.",
    )
    rows = {id: vectors.find(word) for id, word in token_words(tokenizer).items()}
    found = {id: row for id, row in rows.items() if row is not None}
    require(
        found,
        f"{vectors.name} has a vector for none of the model's tokens. Give vectors for this "
        "language, or set tokenizer.kind=words.",
    )
    _log.info("%d of %d tokens start from the vectors in %s.", len(found), len(rows), vectors.name)
    known = vectors.vectors[list(found.values())]
    table *= known.std() / (table.std() or 1)
    table[list(found)] = known
    return table
