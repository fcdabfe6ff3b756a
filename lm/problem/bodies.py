"""The network under a classifier's or a tagger's head, and the weights that it starts from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from lm.config import spec
from lm.config.names import resolve
from lm.config.specs import from_plain
from lm.errors import require
from lm.problem.corpora import new_tokenizer
from lm.problem.protocol import Setup, Start
from lm.saved.stored import Stored, Tree
from lm.saved.vectors import load_word_vectors, table_from_vectors
from lm.text import Tokenizer

EXTRA_WORDS = 20_000  # The commonest words of `config.vectors` join the vocabulary.


class Body(NamedTuple):
    tokenizer: Tokenizer
    network: Any
    params: Tree  # Any part of them, or None.


def start_body(setup: Setup, start: Start, texts: Sequence[str]) -> Body:
    """That of `init`, or else a new one for `texts`, whose table may start from `vectors`."""
    require(not (setup.init and setup.vectors), "Give init or vectors, but not both.")
    vectors = load_word_vectors(setup.vectors) if setup.vectors else None
    extra = list(vectors.words[:EXTRA_WORDS]) * setup.tokenizer.min_count if vectors else []
    tokenizer = start.tokenizer or new_tokenizer(setup, [*texts, *extra])
    network = setup.network(tokenizer.vocab_size)
    require(
        hasattr(network, "read"),
        "The model is not an encoder or a decoder alone. Set init to one of those.",
    )
    if vectors is None:
        return Body(tokenizer, network, start.origin and start.origin.body_params)
    shape = network.vocab_size, network.width
    noise = np.random.default_rng(setup.seed).standard_normal(shape, np.float32)
    return Body(tokenizer, network, {"embedding": table_from_vectors(vectors, tokenizer, noise)})


def head_for(origin: Stored, has_head: bool) -> ConfigDict:
    """The origin's own head if it `has_head` for the job, or else the usual one for its body."""
    from lm.models import SentenceHead  # Imports jax.

    model = origin.config["model"]
    require(
        hasattr(resolve(model["call"]), "read"),
        f"{origin.name} is not an encoder or a decoder alone. Set init to one of those.",
    )
    if has_head:
        return from_plain(origin.config["head"])
    if "context" not in model:
        return spec(SentenceHead, pooling="mean", dropout=0.1)
    if "segments" not in model:  # An imported decoder. Only its last token has seen all the text.
        return spec(SentenceHead, pooling="last")
    # As in Hugging Face's classifiers, so that it can be exported as one.
    if not model["post_norm"]:
        norm = {"hidden_norm": True} | {key: model[key] for key in ("norm_bias", "norm_epsilon")}
        return spec(SentenceHead, pooling="mean", activation="gelu", hidden_bias=False, **norm)
    activation = "tanh" if model["segments"] else "relu"
    return spec(SentenceHead, pooling="first", activation=activation, dropout=0.1)
