"""Whether two tokenizers cut every text into the same tokens, whatever numbers they give them."""

import numpy as np

from lm.text import Tokenizer


def vocabulary_difference(first: Tokenizer, second: Tokenizer) -> str:
    """How the two differ, in a few words, or "" if at most their numbering does."""
    if first.digest == second.digest:
        return ""
    if first.kind != second.kind:
        return f"{first.kind} against {second.kind}"
    if first.lowercase != second.lowercase:
        return "only one lowercases its text"
    if unshared := set(pieces(first)) ^ set(pieces(second)):
        return (
            f"{first.vocab_size:,} tokens against {second.vocab_size:,}, and only one has "
            f"{min(unshared)!r}"
        )
    # Subwords are cut by their scores, so the list of them does not settle it.
    return "" if first.kind in ("words", "chars") else "the same tokens, cut by other rules"


def renumbering(source: Tokenizer, target: Tokenizer) -> np.ndarray:
    """`[V]`: the id in `target` of each token of `source`. They must share a vocabulary."""
    ids = {piece: id for id, piece in enumerate(pieces(target))}
    return np.array([ids[piece] for piece in pieces(source)], np.int32)


def pieces(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.piece(id) for id in range(tokenizer.vocab_size)]
