"""The likelihood of a text after a context, with the join tokenized as the whole text would be."""

import logging
from collections.abc import Iterable, Sequence

from lm.errors import UserError, require_choice
from lm.inference.choosing.endings import Ending, Likelihood, score_endings
from lm.inference.decoding.settings import LONG_PROMPT, Decoding
from lm.inference.text_model import TextModel

_log = logging.getLogger(__name__)


def score_continuations(
    model: TextModel, pairs: Iterable[tuple[str, str]], long_prompt: str = Decoding.long_prompt
) -> list[Likelihood]:
    """Each continuation's likelihood after its context. Nothing is put between or after them."""
    endings = [model.tokenizer.continuations(context, [text])[0] for context, text in pairs]
    places = [f"Pair {number:,}" for number in range(1, len(endings) + 1)]
    return score_endings(model.model, fit_context(model, endings, places, long_prompt), greedy=True)


def fit_context(
    model: TextModel, endings: Sequence[Ending], places: Sequence[str], long_prompt: str
) -> list[Ending]:
    """Cuts the start off each context that the model cannot hold, and says so. Or refuses it."""
    require_choice("long_prompt", long_prompt, LONG_PROMPT)
    size, fitted, cut = model.model.context, [], {}
    for place, (ids, given) in zip(places, endings, strict=True):
        excess = 0 if size is None or given == 1 else max(len(ids) - 1 - size, 0)
        if excess:
            cut[place] = len(ids) - 1
        # What does not fit even then is left whole, for a sliding window.
        drop = excess if excess < given else 0
        fitted.append(Ending(ids[drop:], given - drop))
    if cut:
        place, length = next(iter(cut.items()))
        problem = f"{place} has {length:,} tokens to read, and {model.name} holds {size:,}"
        if long_prompt == "refuse":
            raise UserError(f"{problem}. Shorten it, or set long_prompt=cut.")
        _log.warning("%s. Cut the start off it, and off %d more.", problem, len(cut) - 1)
    return fitted
