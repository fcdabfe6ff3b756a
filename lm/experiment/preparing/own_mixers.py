"""Tries a user's own mixers before they train. One that looks ahead would score all too well."""

import logging

from ml_collections import ConfigDict

from lm.config import build
from lm.config.specs import CALL, foreign_calls
from lm.errors import UserError

_log = logging.getLogger(__name__)


def check_own_mixers(model: ConfigDict) -> None:
    """Refuses a language model's mixer that is not causal, and warns of any other broken law."""
    given = model.get("mixer") or {}
    for mixer in [given] if CALL in given else given.values():
        if not foreign_calls(mixer):
            continue
        from lm.testing import check_mixer  # Imports jax, which counting can skip.

        try:
            check_mixer(build(mixer), width=model.width)
        except Exception as error:  # Also one that only the check's own shapes cause.
            if 'law "causal"' in str(error):
                raise UserError(
                    f"{mixer[CALL]} sees the token that it is to predict, so its scores would mean "
                    f"nothing. {error} Mend it until lm.testing.check_mixer passes."
                ) from error
            _log.warning(
                "%s fails lm.testing.check_mixer, so its scores and samples may be wrong. %s",
                *(mixer[CALL], error),
            )
