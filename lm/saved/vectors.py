"""Word and sentence vectors from any model, and embedding tables that start from word vectors."""

import dataclasses
import logging
from typing import Any

import numpy as np

from lm import storage
from lm.config import build
from lm.data.batches.texts import TOO_LONG
from lm.data.formats.vector_files import read_vectors
from lm.errors import require, require_choice, require_finite
from lm.inference.vectors import Embedder, WordVectors, token_words
from lm.saved.loading import open_placed, open_stored
from lm.saved.placement import MeshLike, Placement
from lm.saved.stored import Stored, Tree
from lm.text import Tokenizer

_log = logging.getLogger(__name__)


def load_word_vectors(source: storage.PathLike, trust_code: bool = False) -> WordVectors:
    """A word2vec or GloVe text file, or the embedding table of any network."""
    if storage.is_file(source):
        return WordVectors(*read_vectors(source), name=str(source))
    return embedding_table(open_stored(source, trust_code))


def load_embedder(
    source: storage.PathLike,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
    too_long: str = "",
    layer: int | None = None,
) -> Embedder:
    """What gives a text its vector: a network, or else the mean of word vectors.

    A network can pool another `layer` than its last. The embeddings are layer 0.
    """
    require_choice("too_long", too_long or "split", TOO_LONG)
    model: Any
    if storage.is_file(source):
        model = load_word_vectors(source)
    else:
        stored = open_placed(source, trust_code, Placement.of(dtype, mesh))
        model = stored.problem().embedder(stored)
    if isinstance(model, WordVectors):  # They have no context to outgrow.
        require(layer is None, f"{source} has word vectors, and no layers. Leave out --layer.")
        return model
    settings = {"too_long": too_long or None, "layer": layer}
    return dataclasses.replace(model, **{k: v for k, v in settings.items() if v is not None})


def embedding_table(stored: Stored) -> WordVectors:
    from lm.layers.weights import full  # Imports jax, which a file of vectors does without.

    table = stored.body_params.get("decoder", stored.body_params).get("embedding")
    require(table is not None, f"{stored.name} has no embedding table. Give another model.")
    assert stored.tokenizer is not None, "a network has a tokenizer"
    table = require_finite(np.asarray(full(table)), f"embedding of {stored.name}")
    return WordVectors.of_tokens(stored.tokenizer, table, stored.name)


def text_reader(stored: Stored) -> Any:
    """The network without its head, if it turns a text's tokens into vectors."""
    body = stored.network() if stored.is_network and stored.tokenizer else None
    require(
        hasattr(body, "read"),
        f"{stored.name} is not an encoder or a decoder of whole texts, so it has no sentence "
        "vectors. Give another model.",
    )
    return body


def sentence_encoder(stored: Stored, body_params: Tree = None, own_head: bool = False) -> Any:
    """Without its `own_head`, a network gives the mean of its last layer.

    `body_params` spares loading them again.
    """
    from lm.inference.passages import SentenceEncoder
    from lm.models import Headed, SentenceHead

    body = text_reader(stored)
    if own_head:
        head, params, at_rest = build(stored.config["head"]), stored.device_params(), stored.params
    else:
        at_rest = stored.body_params
        stored = dataclasses.replace(stored, read_params=lambda: at_rest)
        head, params = SentenceHead(), {"body": body_params or stored.device_params()}
    assert stored.tokenizer is not None, "a network has a tokenizer"
    reading = stored.tokenizer, stored.config["data"]["context"]
    network = Headed(body, head)
    about = stored.parameters, stored.name, at_rest, stored.commit
    return SentenceEncoder(network, params, *reading, *about)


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
