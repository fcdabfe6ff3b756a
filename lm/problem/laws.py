"""Refuses a decoder with parts of the user's own, if they would make its scores wrong."""

import logging
from typing import Any

from ml_collections import ConfigDict

from lm.config import build
from lm.config.specs import CALL, foreign_calls
from lm.errors import UserError

LONGEST, VOCABULARY = 1024, 256  # Of the copy that is checked, so that any size of model fits.

_HARM = {
    "causal": "sees the token that it is to predict, so its scores would mean nothing",
    "documents": "reads across the documents in a row, so its validation loss would be wrong",
}

_log = logging.getLogger(__name__)


def require_lawful(
    model: ConfigDict, decoder: Any, *, packed: bool, carry: bool = False, memory: bool = False
) -> None:
    """`decoder` is what the spec `model` built, or its causal part.

    Its rows may be `packed` with documents, it may `carry` a state, or read an encoder's `memory`.
    """
    if not (own := ", ".join(dict.fromkeys(foreign_calls(model)))):
        return
    import numpy as np

    from lm.testing import BrokenLaw, check_decoder, check_mixer  # Imports jax.

    def refusal(broken: BrokenLaw, check: str) -> UserError:
        harm = _HARM.get(broken.law, "would give wrong scores")
        return UserError(f"{own} {harm}. {broken} Mend it until lm.testing.{check} passes.")

    inputs: dict[str, Any] = {}
    if memory:
        vectors = np.random.default_rng(0).standard_normal((4, 8, decoder.width), np.float32)
        inputs = {"memory": vectors, "memory_mask": np.ones((4, 8), bool)}
    try:
        check_decoder(_small(decoder), packed=packed, **inputs)
    except BrokenLaw as broken:
        raise refusal(broken, "check_decoder") from broken

    # What is left is how a mixer keeps its state, which one pass over a row never reads.
    given = {} if memory else model.get("mixer") or {}
    for mixer in filter(foreign_calls, [given] if CALL in given else given.values()):
        try:
            check_mixer(build(mixer), width=decoder.width)
        except Exception as error:  # Also one that only the check's own shapes cause.
            if isinstance(error, BrokenLaw) and (carry or error.law == "causal"):
                raise refusal(error, "check_mixer") from error
            _log.warning(
                "%s fails lm.testing.check_mixer, so text that it generates may be wrong. %s",
                *(mixer[CALL], error),
            )


def _small(decoder: Any) -> Any:
    """In float32, and with one layer more than it takes to use each mixer."""
    from lm.models import Decoder

    if not isinstance(decoder, Decoder):
        return decoder
    alike = type(decoder) is Decoder  # A subclass's layers may differ in any way.
    return decoder.clone(
        vocab_size=min(decoder.vocab_size, VOCABULARY),
        context=min(decoder.context, LONGEST),
        layers=min(decoder.layers, decoder.pattern.count(",") + 2) if alike else decoder.layers,
        dtype="float32",
    )
